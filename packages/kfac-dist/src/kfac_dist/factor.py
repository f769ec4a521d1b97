"""One Kronecker factor, and the sums of outer products that feed it."""

import dataclasses
import math
from typing import NamedTuple

import torch

import cuda_tools
from cuda_tools import Patches

_FEW = 1 << 15  # inputs, which are quicker to extend by ones than to sum apart


class Rows(NamedTuple):
    """The patches of [image, channel, row, column], or token numbers without `patches`."""

    images: torch.Tensor
    patches: Patches | None = Patches()


@dataclasses.dataclass(frozen=True)
class FactorForm:
    """A factor is [group, length]: for each group a packed triangle, or just the diagonal."""

    size: int
    groups: int
    biased: bool
    """Whether each row ends in a 1."""
    diagonal: bool
    dtype: torch.dtype

    @property
    def length(self) -> int:
        return self.size if self.diagonal else cuda_tools.triangle_length(self.size)

    @property
    def nbytes(self) -> int:
        return self.groups * self.length * self.dtype.itemsize

    def zeros(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.groups, self.length, dtype=self.dtype, device=device)

    def identity(self, device: torch.device) -> torch.Tensor:
        return self.zeros(device).index_fill_(1, self._diagonal_positions(device), 1)

    def mean_diagonal(self, factor: torch.Tensor) -> torch.Tensor:
        return factor[:, self._diagonal_positions(factor.device)].double().mean(1)

    def _diagonal_positions(self, device: torch.device) -> torch.Tensor:
        rows = torch.arange(self.size, device=device)
        return rows if self.diagonal else rows * (rows + 3) // 2

    def blocks(self, count: int) -> list[range]:
        """Cut the rows into equal blocks, of which the last takes the remainder."""
        count = 1 if self.diagonal else min(count, self.size)
        starts = [block * (self.size // count) for block in range(count)]
        return [*map(range, starts, [*starts[1:], self.size])]

    def block(self, factor: torch.Tensor, rows: range) -> torch.Tensor:
        if len(rows) == self.size:
            return factor
        part = slice(rows.start, rows.stop)
        return cuda_tools.pack_triangle(cuda_tools.unpack_triangle(factor)[:, part, part])

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return (self.groups,) * (self.groups > 1) + (self.size,) * (2 - self.diagonal)

    def to_dense(self, factor: torch.Tensor) -> torch.Tensor:
        dense = factor.clone() if self.diagonal else cuda_tools.unpack_triangle(factor)
        return dense.view(self.dense_shape)

    def from_dense(self, dense: torch.Tensor) -> torch.Tensor:
        wide = dense.to(self.dtype, copy=self.diagonal)
        return (wide if self.diagonal else cuda_tools.pack_triangle(wide)).reshape(self.groups, -1)

    def outer_sum(self, rows: Rows, weight: float, scale: float | torch.Tensor = 1) -> torch.Tensor:
        """Return `weight` times the sum of the outer products of `scale` times each row."""
        images, patches = rows
        if patches is None:
            tokens, counts = images.flatten(), self.zeros(images.device)
            return counts.index_add_(1, tokens, counts.new_ones(1, len(tokens))).mul_(weight)
        if self.diagonal:
            squares = (images.to(self.dtype) * scale).square_()
            return self._column_sums(squares, patches).mul_(weight)
        small = self.groups == 1 and patches == Patches() and images.numel() < _FEW
        sums_apart = self.biased and not small
        if self.biased and small:
            images = torch.nn.functional.pad(images, (0, 0, 0, 0, 0, 1), value=1)
        length = cuda_tools.triangle_length(self.size - sums_apart)
        gram = images.new_zeros(self.groups, length, dtype=self.dtype)
        cuda_tools.add_patch_gram(images, patches, gram, scale=scale, weight=weight)
        if not sums_apart:
            return gram
        return torch.cat([gram, self._column_sums(images, patches).mul_(weight)], 1)

    def _column_sums(self, images: torch.Tensor, patches: Patches) -> torch.Tensor:
        if patches == Patches():
            sums, count = images.sum((0, 2, 3), dtype=self.dtype), images.numel() // images.shape[1]
        else:
            summed = patches.of(images.sum(0, keepdim=True, dtype=self.dtype))
            sums, count = summed.sum((0, 1, 2)), len(images) * math.prod(summed.shape[1:3])
        return torch.nn.functional.pad(
            sums.reshape(self.groups, -1), (0, int(self.biased)), value=count
        )


@dataclasses.dataclass(eq=False)
class Factor:
    """The mean of `average` over the ranks that pool their rows is the running average."""

    form: FactorForm
    average: torch.Tensor | None = None
    observed: torch.Tensor | None = None
    """This step's sum. Layers that read one tensor share it, so it is never changed in place."""

    def on(self, device: torch.device) -> torch.Tensor:
        """Return `average`, which starts as the identity and follows the layer's device."""
        self.average = (
            self.form.identity(device) if self.average is None else self.average.to(device)
        )
        return self.average

    def observe(self, outer_sum: torch.Tensor) -> None:
        self.observed = outer_sum if self.observed is None else self.observed + outer_sum

    def take_observed(self) -> torch.Tensor | None:
        observed, self.observed = self.observed, None
        return observed
