"""The interface that every compressor has, and that your own can implement."""

import abc
import copy
import dataclasses
from typing import Any, ClassVar, NamedTuple

import torch

import cuda_tools
from cuda_tools import checks


class Key(NamedTuple):
    """What sets one message's randomness apart. Its receivers know it too."""

    seed: int = 0
    step: int = 0
    tensor: int = 0
    rank: int = 0

    @property
    def shared_bits(self) -> int:
        """Sixty-four bits from all but the rank."""
        return _mixed(_mixed(_mixed(0, self.seed), self.step), self.tensor)

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(_mixed(self.shared_bits, self.rank))


def _mixed(bits: int, number: int) -> int:
    return cuda_tools.mix64(bits ^ number)


@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    """Only the uint8 `payload` has to travel."""

    payload: torch.Tensor
    shape: torch.Size
    dtype: torch.dtype
    key: Key

    @property
    def nbytes(self) -> int:
        return self.payload.nbytes


class Compressor(abc.ABC):
    """Implement `nbytes`, `encode` and `decode`. Error feedback and exchanges need no more.

    Public attributes are the settings: ranks compare them, and checkpoints record them.
    """

    splits_well: ClassVar[bool] = False
    """Whether flat chunks compress as well as whole tensors, which the two-stage exchange needs."""

    @abc.abstractmethod
    def nbytes(self, shape: torch.Size) -> int:
        """Return the size of the payload of any tensor of this shape."""

    @abc.abstractmethod
    def encode(self, tensor: torch.Tensor, key: Key) -> torch.Tensor:
        """Return the flat uint8 payload of a contiguous float32 tensor, which must not change."""

    @abc.abstractmethod
    def decode(self, payload: torch.Tensor, shape: torch.Size, key: Key) -> torch.Tensor:
        """Return the float32 values. The payload is aligned to 16 bytes."""

    def consensus_stepsize(self, shape: torch.Size) -> float:
        """Return a step size at which gossip converges, which is about the share of energy kept."""
        raise ValueError(f"{type(self).__name__} has no default consensus_stepsize; give one")

    def pays_for(self, shape: torch.Size) -> bool:
        """Exchanges send other tensors whole."""
        return True

    def resolved(self, *, contractive: bool) -> "Compressor":
        """Return a copy. If its `unbiased` is None, that becomes the form that a method needs."""
        twin: Any = copy.copy(self)
        if getattr(self, "unbiased", False) is None:
            twin.unbiased = not contractive
        twin.check()
        return twin  # type: ignore[no-any-return]

    def check(self) -> None:  # noqa: B027
        """Raise if a setting is invalid. They may have been assigned since construction."""

    def settings(self) -> dict[str, Any]:
        plain = type(None), bool, int, float, str, torch.dtype
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        described = {name: v for name, v in public.items() if isinstance(v, plain)}
        return {"compressor": type(self).__name__, **described}

    @torch.no_grad()
    def compress(self, tensor: torch.Tensor, key: Key | None = None) -> Message:
        """Return a tensor's message. Without a key, each call on this object takes the next one."""
        checks.plain_tensor("the tensor", tensor, checks.ALL_FLOAT_DTYPES)
        if key is None:
            self._calls = getattr(self, "_calls", 0) + 1
            key = Key(step=self._calls)
        values, coder = tensor.float().contiguous(), self.resolved(contractive=False)
        payload = (
            coder.encode(values, key) if tensor.numel() else values.new_empty(0, dtype=torch.uint8)
        )
        return Message(payload, tensor.shape, tensor.dtype, key)

    @torch.no_grad()
    def decompress(self, message: Message) -> torch.Tensor:
        payload, shape = message.payload, message.shape
        expected = self.nbytes(shape) if shape.numel() else 0
        if payload.dtype != torch.uint8 or payload.shape != (expected,):
            raise ValueError(
                f"{self.settings()} codes the shape {list(shape)} in {expected} bytes, "
                f"not in {payload.dtype} of shape {list(payload.shape)}"
            )
        if not expected:
            return payload.new_empty(shape, dtype=message.dtype)
        aligned = (
            payload if payload.data_ptr() % 16 == 0 and payload.is_contiguous() else payload.clone()
        )
        return self.decode(aligned, shape, message.key).view(shape).to(message.dtype)
