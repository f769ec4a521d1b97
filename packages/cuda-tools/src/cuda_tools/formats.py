"""The compressed formats: block-sparse and dense rows, and 4-bit and 8-bit codes."""

import contextlib
import dataclasses
import math
from typing import ClassVar

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch

_VALIDATED_ENTRIES = 1 << 24  # at a time, as rows may fill most of the memory


def entries_per_row(length: int, density: float, block_size: int) -> int:
    """Return how many of `length` elements are kept: ceil(n * density) in each block of n."""
    whole, rest = divmod(length, block_size)
    return whole * math.ceil(block_size * density) + math.ceil(rest * density)


def _checked_sizes(
    length: int, count: int, density: float, block_size: int
) -> tuple[int, int, float, int]:
    return (
        checks.integer("length", length, 0, 1 << 62),
        checks.integer("count", count, 1, 1 << 30),
        checks.density("density", density),
        checks.integer("block_size", block_size, 1, checks.MAX_BLOCK_SIZE),
    )


class _BlockedRows:
    values: torch.Tensor
    length: int
    count: int
    density: float
    block_size: int

    def __post_init__(self) -> None:
        _checked_sizes(self.length, self.count, self.density, self.block_size)

    def by_block(self, entries: torch.Tensor) -> list[tuple[int, int, torch.Tensor]]:
        """View `offsets` or `values` as [block, row, entry]: the whole blocks, then a short one.

        Each view comes with its first element's position and the length of its blocks.
        """
        whole, rest = divmod(self.length, self.block_size)
        expected = self.count * entries_per_row(self.length, self.density, self.block_size)
        if entries.shape != (expected,):
            raise ValueError(f"the rows must have {expected} entries, not {list(entries.shape)}")
        cut = expected - self.count * math.ceil(rest * self.density)
        views = []
        if whole:
            views.append((0, self.block_size, entries[:cut].view(whole, self.count, -1)))
        if rest:
            views.append((self.length - rest, rest, entries[cut:].view(1, self.count, -1)))
        return views

    def row_values(self) -> torch.Tensor:
        """Return the values as a [row, entry] matrix."""
        return self._by_row(self.values)

    def _by_row(self, entries: torch.Tensor) -> torch.Tensor:
        parts = [view.transpose(0, 1).flatten(1) for _, _, view in self.by_block(entries)]
        return torch.cat([entries.new_empty(self.count, 0), *parts], dim=1)


@dataclasses.dataclass(frozen=True, eq=False)
class BlockSparseRows(_BlockedRows):
    """`count` sparse vectors of `length` elements, each with ceil(n * density) per block of n.

    `offsets` (within the block) and `values` are flat and ordered by block, then row, then
    ascending offset. A row that has not been written is all zeros in both. Offsets are unsigned
    16-bit numbers in an int16 tensor, because PyTorch cannot unpickle a uint16 one.
    """

    offsets: torch.Tensor
    values: torch.Tensor
    length: int
    count: int
    density: float
    block_size: int

    @classmethod
    def zeros(
        cls,
        length: int,
        count: int,
        density: float,
        block_size: int = 4096,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "BlockSparseRows":
        """Return rows that have not been written."""
        length, count, density, block_size = _checked_sizes(length, count, density, block_size)
        entries = count * entries_per_row(length, density, block_size)
        offsets = torch.zeros(entries, dtype=torch.int16, device=device)
        return cls(
            offsets, torch.zeros_like(offsets, dtype=dtype), length, count, density, block_size
        )

    def positions(self) -> torch.Tensor:
        """Return the entries' flat positions as an int64 [row, entry] matrix."""
        flat = self.offsets.long() & 0xFFFF
        for begin, size, offsets in self.by_block(flat):
            offsets += begin + size * torch.arange(len(offsets), device=flat.device)[:, None, None]
        return self._by_row(flat)

    def validate(self) -> None:
        """Raise unless the offsets ascend within their blocks. This waits for the device."""
        checks.has_values("offsets", self.offsets)
        checks.has_values("values", self.values)
        # What the kernel cannot read, or finds at fault, is judged and named below.
        with contextlib.suppress(TypeError, ValueError):
            if dispatch(self.offsets.device, _core.rows_are_sound, lambda _: False, self):
                return
        views = zip(self.by_block(self.offsets), self.by_block(self.values), strict=True)
        for (_, size, offsets), (_, _, values) in views:
            blocks = -(-_VALIDATED_ENTRIES // offsets[0].numel())
            for some in zip(offsets.split(blocks), values.split(blocks), strict=True):
                _validate_blocks(*some, size)


def _validate_blocks(stored: torch.Tensor, values: torch.Tensor, size: int) -> None:
    offsets = stored.int().bitwise_and_(0xFFFF)
    if (largest := int(offsets.max())) >= size:
        raise IndexError(f"offset {largest} is out of range for a block of {size} elements")
    disordered = (offsets[..., 1:] <= offsets[..., :-1]).any(-1)
    if disordered.any() and (offsets[disordered].any() or values[disordered].any()):
        raise IndexError("the offsets of a row must be distinct and ascend in each block")


@dataclasses.dataclass(frozen=True, eq=False)
class DenseRows(_BlockedRows):
    """`count` vectors of `length` elements. `values` is flat, and ordered by block, then row."""

    block_size: ClassVar[int] = 1024  # type: ignore[misc]
    density: ClassVar[float] = 1.0  # type: ignore[misc]

    values: torch.Tensor
    length: int
    count: int


@dataclasses.dataclass(frozen=True, eq=False)
class Coded4:
    """A tensor as one of sixteen levels per element, between bfloat16 bounds for each block.

    Element 2i, in row-major order, is the high nibble of byte i of `codes`.
    """

    codes: torch.Tensor
    lo: torch.Tensor
    hi: torch.Tensor
    shape: torch.Size
    block_size: int

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.lo.nbytes + self.hi.nbytes


@dataclasses.dataclass(frozen=True, eq=False)
class Coded8:
    """A tensor as one byte per element, with a float32 scale a for each block of 256.

    An int8 code q stands for a * q|q| / 127**2, and a uint8 one for a * (q / 255)**4.
    """

    BLOCK_SIZE: ClassVar[int] = 256

    codes: torch.Tensor
    scales: torch.Tensor

    @property
    def signed(self) -> bool:
        return self.codes.dtype == torch.int8

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes
