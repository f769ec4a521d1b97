"""Symmetric matrices as their lower triangles, row after row."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch


def triangle_length(size: int) -> int:
    return size * (size + 1) // 2


@dataclasses.dataclass(frozen=True, eq=False)
class PackedSymmetric:
    """A block-diagonal symmetric float64 matrix of `length` rows.

    `blocks` holds each block's first row and size, ascending. Rows in no block are zero. `values`
    is the blocks' triangles, end to end.
    """

    values: torch.Tensor
    blocks: Sequence[tuple[int, int]]
    length: int

    @classmethod
    def identity(
        cls,
        blocks: Sequence[tuple[int, int]],
        length: int,
        scale: float = 1,
        *,
        device: torch.device | str | None = None,
    ) -> "PackedSymmetric":
        """Return blocks that are `scale` times the identity."""
        entries = sum(triangle_length(size) for _, size in blocks)
        packed = cls(torch.zeros(entries, dtype=torch.float64, device=device), blocks, length)
        packed.values.index_fill_(0, packed.diagonal_positions(), scale)
        return packed

    def triangles(self) -> tuple[torch.Tensor, ...]:
        """Return each block's part of `values`."""
        return self.values.split_with_sizes([triangle_length(size) for _, size in self.blocks])

    def diagonal_positions(self) -> torch.Tensor:
        """Return where in `values` the blocks' diagonals lie."""
        row_lengths = [length for _, size in self.blocks for length in range(1, size + 1)]
        return torch.tensor(row_lengths, dtype=torch.int64, device=self.values.device).cumsum(0) - 1


class KalmanSettings(NamedTuple):
    """The number of blocks, how slowly forgetting fades, and the cap on the growth."""

    blocks: int
    nue: float
    most_growth: float
