"""A window's products, one row at a time, and its factor by a fresh decomposition."""

from collections.abc import Iterator

import torch

from cuda_tools.formats import BlockSparseRows
from cuda_tools.reference.rounding import random_key, round_bfloat16_stochastically
from cuda_tools.reference.rule_step import LARGEST_GRADIENT
from cuda_tools.reference.sparse_rows import block_topk
from cuda_tools.window_format import Move, Piece, Window


def _entries(rows: Window) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each row's positions and float64 values."""
    if isinstance(rows, BlockSparseRows):
        positions = rows.positions()
    else:
        positions = torch.arange(rows.length, device=rows.values.device).expand(rows.count, -1)
    return zip(positions, map(torch.Tensor.double, rows.row_values()), strict=True)


def push_row(
    rows: Window,
    row: int,
    gradients: list[Piece],
    error: torch.Tensor | None,
    non_finite: torch.Tensor,
    dots: torch.Tensor,
) -> None:
    g = rows.values.new_zeros(rows.length, dtype=torch.float32)
    for start, gradient in gradients:
        g[start : start + gradient.numel()] = gradient.reshape(-1)
    non_finite += g.isfinite().logical_not().sum()
    g = g.nan_to_num(nan=0, posinf=0, neginf=0).clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)
    new = g.to(rows.values.dtype)
    if isinstance(rows, BlockSparseRows):
        if error is None:
            raise TypeError("error must be a tensor, not NoneType")
        block_topk(error.add_(new), rows, row)
        chosen = rows.positions()[row]
        new = torch.zeros_like(error).index_copy_(0, chosen, error[chosen])
        error[chosen] = 0
    else:
        for start, size, blocks in rows.by_block(rows.values):
            blocks[:, row] = new[start : start + size * len(blocks)].view(-1, size)
    row_dots(rows, new.double(), dots)


def row_dots(rows: Window, x: torch.Tensor, dots: torch.Tensor) -> None:
    for dot, (positions, values) in zip(dots, _entries(rows), strict=False):
        dot += values @ x.view(-1)[positions]


def add_rows(rows: Window, coefficients: torch.Tensor, out: torch.Tensor) -> None:
    for coefficient, (positions, values) in zip(coefficients, _entries(rows), strict=False):
        out.view(-1).index_add_(0, positions, values * coefficient)


def descend_rows(rows: Window, coefficients: torch.Tensor, moves: list[Move]) -> None:
    total = coefficients.new_zeros(rows.length)
    add_rows(rows, coefficients, total)
    for start, settings, (weight, _, state, stream) in moves:
        direction = total[start : start + weight.numel()].float()
        if settings.momentum:
            momentum = torch.tensor(settings.momentum, dtype=torch.float32)
            direction = state["momentum_buffer"].mul_(momentum).add_(direction * (1 - momentum))
        new = weight.reshape(-1).float() * settings.decay - direction * settings.lr
        if settings.stochastic_rounding and weight.dtype == torch.bfloat16:
            key = random_key(settings.seed, stream, state["step"] + 1)
            new = round_bfloat16_stochastically(new, key)
        weight.copy_(new.view(weight.shape))


def refactor(
    gram: torch.Tensor, factor: torch.Tensor, oldest: int, damp: float, relative_damp: float = 0
) -> None:
    """Compute afresh, in O(m^3), the factor that `slide_factor` keeps for m x m matrices."""
    damping = len(gram) * (relative_damp * gram.diagonal()).clamp(min=damp)
    by_age = (gram + damping.diag()).roll((-oldest, -oldest), (0, 1))
    factor.copy_(torch.linalg.cholesky_ex(by_age, upper=True).L.roll((oldest, oldest), (0, 1)))


def solve_factored(factor: torch.Tensor, oldest: int, b: torch.Tensor) -> torch.Tensor:
    """Return the inverse of factor^T factor times a vector, for a factor from `slide_factor`."""
    by_age = factor.roll((-oldest, -oldest), (0, 1))
    return torch.cholesky_solve(b.roll(-oldest)[:, None], by_age, upper=True)[:, 0].roll(oldest)


def slide_factor(
    gram: torch.Tensor,
    factor: torch.Tensor,
    dots: torch.Tensor,
    row: int,
    damp: float,
    relative_damp: float,
    out: torch.Tensor,
) -> None:
    size = len(dots)
    gram, factor = gram.view(size, size), factor.view(size, size)
    gram[row] = gram[:, row] = dots
    refactor(gram, factor, row + 1, damp, relative_damp)
    unit = torch.zeros_like(dots)
    unit[row] = size
    out.copy_(solve_factored(factor, row + 1, unit))
