"""Symmetric matrices as their lower triangles, row after row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


def triangle_length(size: int) -> int:
    return size * (size + 1) // 2


def _lower(size: int, device: torch.device) -> torch.Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_()


def pack_triangle(matrix: torch.Tensor) -> torch.Tensor:
    """Return the lower triangle of a square matrix as a flat tensor."""
    return matrix.masked_select(_lower(len(matrix), matrix.device))


def unpack_triangle(triangle: torch.Tensor) -> torch.Tensor:
    """Return the symmetric matrix of a flat triangle."""
    size = math.isqrt(2 * len(triangle))
    lower = _lower(size, triangle.device)
    matrix = triangle.new_zeros(size, size).masked_scatter_(lower, triangle)
    return matrix.where(lower, matrix.T)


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
