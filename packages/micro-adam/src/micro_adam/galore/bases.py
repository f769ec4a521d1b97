"""The leading singular vectors of a gradient, exactly or by subspace iteration."""

import torch

from cuda_tools import matmul
from micro_adam.galore.rows import Rows

_OVERSAMPLING, _PASSES = 8, 2
_LONGEST_WHOLE_SIDE = 256  # up to here, all of a side is quicker to search than half of it to find
_LARGEST_USABLE = 2.0**60

Bases = dict[str, torch.Tensor]
"""Orthonormal columns: P under "left", Q under "right", or both."""


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    # Householder's method, unlike Cholesky's, also copes with gradients of low rank.
    q: torch.Tensor = torch.linalg.qr(columns).Q
    return q


def _with_fixed_signs(basis: torch.Tensor) -> torch.Tensor:
    """Make each column's largest entry positive, whatever sign the solver gave it."""
    return basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()


def _exact(gradient: torch.Tensor, rows: Rows, rank: int) -> Bases:
    left, _, right = torch.linalg.svd(rows.gathered(gradient), full_matrices=False)
    return {"left": left[:, :rank], "right": right[:rank].T}


def _randomized(
    gradient: torch.Tensor, rows: Rows, rank: int, sides: tuple[str, ...], seed: int
) -> Bases:
    """Subspace iteration (Halko et al., 2011). Ranks exchange only thin matrices."""

    def times(thin: torch.Tensor) -> torch.Tensor:
        return rows.gathered(matmul(gradient, thin))

    def transposed_times(thin: torch.Tensor) -> torch.Tensor:
        return rows.summed(matmul(gradient.T, thin[rows.local]))

    shape = rows.total, gradient.shape[1]
    right = "right" in sides
    there, back = (times, transposed_times) if right else (transposed_times, times)
    width = min(rank + _OVERSAMPLING, *shape)
    if shape[right] <= min(2 * width, _LONGEST_WHOLE_SIDE):
        span = torch.eye(shape[right], dtype=torch.float32, device=gradient.device)
    else:
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(
            shape[right], width, generator=generator, dtype=torch.float32, device="cpu"
        )
        span = start.to(gradient.device)
        for _ in range(_PASSES):
            span = _orthonormal(back(_orthonormal(there(span))))
    image = there(span).double()
    leading = torch.linalg.eigh(image.T @ image).eigenvectors[:, -rank:].flip(1)
    bases = {sides[-1]: matmul(span, leading.float())}
    if len(sides) == 2:
        bases["left"] = _orthonormal(image @ leading).float()
    return bases


def find_bases(
    gradient: torch.Tensor, rows: Rows, rank: int, sides: tuple[str, ...], *, exact: bool, seed: int
) -> Bases | None:
    """Return the bases for `sides`, or None if the gradient is zero or not finite on any rank."""
    # In one memory order, as the solvers' round-off depends on it.
    matrix = gradient.flatten(1).float().contiguous()
    extremes = torch.stack(matrix.aminmax()) if matrix.numel() else matrix.new_zeros(2)
    if not 0 < rows.summed(extremes.abs().sum()).item() < _LARGEST_USABLE:
        return None
    bases = _exact(matrix, rows, rank) if exact else _randomized(matrix, rows, rank, sides, seed)
    return {side: _with_fixed_signs(bases[side]) for side in sides}
