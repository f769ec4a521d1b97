"""The compressors that have fused kernels."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import torch

import cuda_tools
from comm_compressors.compressor import Compressor, Key
from cuda_tools import Codec, Sender, Slot, checks

RANDOM_CODECS = frozenset([Codec.LEVELS, Codec.RANDOM_K])


class Fused(Compressor):
    def __post_init__(self) -> None:
        self.check()

    @abc.abstractmethod
    def code(self, length: int) -> Slot: ...

    def noise(self, key: Key, ranks: Sequence[int]) -> torch.Tensor | None:
        """Tests may return the randomness that `cuda_tools.Slot` takes, for these senders."""
        return None

    def slot(self, length: int, offset: int, key: Key, ranks: Sequence[int]) -> Slot:
        codec, size, factor, *_ = self.code(length)
        if codec not in RANDOM_CODECS:
            return Slot(codec, size, factor, offset)
        return Slot(codec, size, factor, offset, key.shared_bits, self.noise(key, ranks))

    def nbytes(self, shape: torch.Size) -> int:
        return self.code(shape.numel()).nbytes(shape.numel())

    def encode(self, tensor: torch.Tensor, key: Key) -> torch.Tensor:
        payload = tensor.new_empty(self.nbytes(tensor.shape), dtype=torch.uint8)
        job = self.slot(tensor.numel(), 0, key, [key.rank]), tensor, None, None
        cuda_tools.encode_messages(
            [job], payload, key.rank, tensor.new_zeros((), dtype=torch.int32)
        )
        return payload

    def decode(self, payload: torch.Tensor, shape: torch.Size, key: Key) -> torch.Tensor:
        target = payload.new_empty(shape, dtype=torch.float32)
        job = self.slot(shape.numel(), 0, key, [key.rank]), target
        cuda_tools.decode_messages([job], [Sender(payload, 1, key.rank)])
        return target


def _check_unbiased(unbiased: bool | None) -> None:
    checks.flag("unbiased", False if unbiased is None else unbiased)


class Sparsifier(Fused):
    density: float | None
    k: int | None

    def check(self) -> None:
        if (self.density is None) == (self.k is None):
            raise ValueError("give either density, the fraction that is kept, or k, and not both")
        if self.k is None:
            checks.density("density", self.density)
        else:
            checks.integer("k", self.k, 1, 1 << 62)

    def kept(self, length: int) -> int:
        return min(self.k, length) if self.k else max(1, int(length * (self.density or 0)))

    def consensus_stepsize(self, shape: torch.Size) -> float:
        return self.kept(shape.numel()) / shape.numel()


@dataclasses.dataclass
class TopK(Sparsifier):
    """Keeps exactly the k = max(1, trunc(d * density)) largest magnitudes, in 8 bytes each.

    Ties go to the lower position.

    Examples:
        >>> top = TopK(0.5)
        >>> top.decompress(top.compress(torch.tensor([1.0, -3.0, 2.0, 2.0])))
        tensor([ 0., -3.,  2.,  0.])
    """

    density: float | None = None
    k: int | None = dataclasses.field(default=None, kw_only=True)

    def code(self, length: int) -> Slot:
        return Slot(Codec.TOP_K, self.kept(length))


@dataclasses.dataclass
class RandomK(Sparsifier):
    """Keeps k distinct random positions, in 4 bytes each. The unbiased form multiplies by d / k."""

    density: float | None = None
    unbiased: bool | None = None
    k: int | None = dataclasses.field(default=None, kw_only=True)

    def check(self) -> None:
        super().check()
        _check_unbiased(self.unbiased)

    def code(self, length: int) -> Slot:
        kept = self.kept(length)
        return Slot(Codec.RANDOM_K, kept, length / kept if self.unbiased else 1)

    def consensus_stepsize(self, shape: torch.Size) -> float:
        """At k / d, gossip on a complete graph is at the edge of stability."""
        return super().consensus_stepsize(shape) / 2


@dataclasses.dataclass
class Sign(Fused):
    """One bit for each element, times the mean magnitude (Karimireddy et al., 2019). Zero is +1."""

    splits_well = True

    def code(self, length: int) -> Slot:
        return Slot(Codec.SIGN)

    def consensus_stepsize(self, shape: torch.Size) -> float:
        return 0.45


class BareSign(Sign):
    def code(self, length: int) -> Slot:
        return Slot(Codec.SIGN, factor=0)


@dataclasses.dataclass
class QSGD(Fused):
    """Rounds |v| / norm(v) at random to one of 2**bits levels (Alistarh et al., 2017).

    An element takes `bits` + 1 bits, and 32 means no compression. The biased form is shrunk so that
    it is a contraction.
    """

    splits_well = True

    bits: int
    unbiased: bool | None = None

    def check(self) -> None:
        if self.bits != 32:
            checks.integer("bits, unless it is 32,", self.bits, 1, 16)
        _check_unbiased(self.unbiased)

    def _shrinkage(self, length: int) -> float:
        levels = 2.0**self.bits - 1
        return 1 / (1 + min(length / levels**2, math.sqrt(length) / levels))

    def code(self, length: int) -> Slot:
        if self.bits == 32:
            return Slot(Codec.WHOLE)
        return Slot(Codec.LEVELS, self.bits, 1 if self.unbiased else self._shrinkage(length))

    def consensus_stepsize(self, shape: torch.Size) -> float:
        return self._shrinkage(shape.numel())


@dataclasses.dataclass
class Half(Fused):
    """Sends float16 or bfloat16. Ranks divide by their number first, so that no sum overflows."""

    dtype: torch.dtype = torch.bfloat16

    def check(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {self.dtype}")

    def code(self, length: int) -> Slot:
        return Slot(Codec.FLOAT16 if self.dtype == torch.float16 else Codec.BFLOAT16)

    # On its own, a message is not padded to whole words.
    def nbytes(self, shape: torch.Size) -> int:
        return 2 * shape.numel()

    def encode(self, tensor: torch.Tensor, key: Key) -> torch.Tensor:
        copy = tensor.view(-1).to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return copy.view(torch.uint8)

    def decode(self, payload: torch.Tensor, shape: torch.Size, key: Key) -> torch.Tensor:
        return payload.view(self.dtype).float()

    def consensus_stepsize(self, shape: torch.Size) -> float:
        return 1


@dataclasses.dataclass
class HalfShare(Half):
    """One rank's term of a mean."""

    ranks: int = 1

    def code(self, length: int) -> Slot:
        return Slot(super().code(length).codec, factor=1 / self.ranks)


@dataclasses.dataclass
class Whole(Fused):
    def code(self, length: int) -> Slot:
        return Slot(Codec.WHOLE)

    def consensus_stepsize(self, shape: torch.Size) -> float:
        return 1


WHOLE = Whole()


def compressor_for(compressor: Compressor, shape: torch.Size, min_size: int) -> Compressor:
    return compressor if shape.numel() >= min_size and compressor.pays_for(shape) else WHOLE


def checked_compressor(value: object) -> Compressor:
    if not isinstance(value, Compressor):
        raise TypeError(f"compressor must be an object such as Sign() or TopK(0.01), not {value!r}")
    kinds = type(value).__mro__
    built_in = next(kind for kind in kinds if kind.__module__.startswith(f"{__package__}."))
    for method in ("encode", "decode", "nbytes") if built_in is not Compressor else ():
        if getattr(type(value), method) is not getattr(built_in, method):
            raise TypeError(
                f"exchanges run {built_in.__name__} by their own code, and would ignore this "
                f"{method}(); subclass Compressor, and call a {built_in.__name__} from there"
            )
    value.check()
    return value
