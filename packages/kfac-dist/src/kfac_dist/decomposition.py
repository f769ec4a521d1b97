"""Decomposing factors without ever raising, and solving with the results."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

import cuda_tools
from cuda_tools.checks import all_finite

_JITTER = 1e-6
_SMALL_PRODUCT = 1 << 18  # multiplications, which take less time than the views around them


class DecompositionWarning(RuntimeWarning):
    """A factor could not be decomposed, so its previous decomposition, or the identity, stays."""


class Decomposition(NamedTuple):
    """`blocks` are the [group, n, n] diagonal blocks of the eigenvectors or the damped inverse.

    `values` [group, size] are the eigenvalues. A diagonal factor has no blocks, and its inverse is
    in `values`.
    """

    blocks: list[torch.Tensor]
    values: torch.Tensor | None

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.blocks if self.values is None else [*self.blocks, self.values]

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)

    def to(self, target: torch.device | torch.dtype, *, copy: bool = False) -> "Decomposition":
        if not copy and all(target in (each.device, each.dtype) for each in self.tensors):
            return self
        values = None if self.values is None else self.values.to(target, copy=copy)
        return Decomposition([block.to(target, copy=copy) for block in self.blocks], values)


def joined(parts: list[Decomposition]) -> Decomposition:
    """Return a factor's decomposition, from those of its diagonal blocks."""
    if len(parts) == 1:
        return parts[0]
    values = [part.values for part in parts if part.values is not None]
    blocks = [block for part in parts for block in part.blocks]
    return Decomposition(blocks, torch.cat(values, 1) if values else None)


def stacked(parts: Sequence[Decomposition]) -> Decomposition:
    """Return decompositions of one form as the groups of one."""
    tensors = [*map(torch.cat, zip(*(part.tensors for part in parts), strict=True))]
    values = None if parts[0].values is None else tensors.pop()
    return Decomposition(tensors, values)


def unstacked(whole: Decomposition, count: int) -> list[Decomposition]:
    """Undo `stacked` by copying, so that each part is aligned as a restored one will be."""
    parts = zip(*(map(torch.clone, tensor.chunk(count)) for tensor in whole.tensors), strict=True)
    if whole.values is None:
        return [Decomposition([*tensors], None) for tensors in parts]
    return [Decomposition(blocks, values) for *blocks, values in parts]


def _shifted(matrices: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    shifted = matrices.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(shift)
    return shifted


def _jitter(matrices: torch.Tensor) -> torch.Tensor:
    return _JITTER * matrices.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)


def _eigen_attempts(matrices: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    yield matrices, None
    yield _shifted(matrices, _jitter(matrices)), _jitter(matrices)
    yield matrices.double(), None


def eigen(matrices: torch.Tensor, *, retries: bool) -> Decomposition | None:
    """LAPACK's float32 solver fails on some factors with dead units, which the retries cure."""
    for attempt, shift in itertools.islice(_eigen_attempts(matrices), None if retries else 1):
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            values, vectors = cuda_tools.eigh(attempt)
            if all_finite(values, vectors):
                unshifted = values if shift is None else values - shift
                return Decomposition([vectors], unshifted.clamp_min_(0))
    return None


def inverse(
    matrices: torch.Tensor, damping: torch.Tensor, *, retries: bool
) -> Decomposition | None:
    """Rounding can leave a factor indefinite by more than its damping, so retries add to that."""
    for extra in (0, 1, 1e2, 1e4) if retries else (0,):
        shift = damping + extra * _jitter(matrices) if extra else damping
        if all_finite(result := cuda_tools.spd_inverse(_shifted(matrices, shift))):
            return Decomposition([result], None)
    return None


def of_diagonal(diagonal: torch.Tensor, damping: torch.Tensor | None) -> Decomposition:
    return Decomposition(
        [], diagonal.clone() if damping is None else (diagonal + damping).reciprocal_()
    )


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.shape[0] == 1 and a.numel() * b.shape[2] > _SMALL_PRODUCT:
        return cuda_tools.matmul(a[0], b[0])[None]
    return torch.bmm(a, b)


def _by_blocks(
    x: torch.Tensor, dim: int, blocks: list[torch.Tensor], apply: Callable[..., torch.Tensor]
) -> torch.Tensor:
    if not blocks:
        return x
    if len(blocks) == 1:
        return apply(x, blocks[0])
    return torch.cat([*map(apply, x.split([block.shape[1] for block in blocks], dim), blocks)], dim)


def _between(left: list[torch.Tensor], x: torch.Tensor, right: list[torch.Tensor]) -> torch.Tensor:
    x = _by_blocks(x, 1, left, lambda part, block: _product(block, part))
    return _by_blocks(x, 2, right, _product)


def solve(
    gradient: torch.Tensor, a: Decomposition, g: Decomposition, eigen_damping: float | None
) -> torch.Tensor:
    """Return a new, preconditioned [group, output, input]. Inverses take no damping here."""
    scales = [
        side.values.unsqueeze(dim) for side, dim in ((g, 2), (a, 1)) if side.values is not None
    ]
    if eigen_damping is None:
        return functools.reduce(torch.mul, scales, _between(g.blocks, gradient, a.blocks))
    rotated = _between([block.mT for block in g.blocks], gradient, a.blocks)
    divisors = torch.mul(*scales).add_(eigen_damping)
    rotated = torch.div(rotated, divisors, out=divisors)
    return _between(g.blocks, rotated, [block.mT for block in a.blocks])
