"""A window of recent gradients: one pass to add a row and take dot products, one to combine rows.

Products and sums are float64. Only the first `filled` rows, or as many as have coefficients, are
read. Offsets are not validated, but a damaged one cannot reach beyond its block.
"""

from collections.abc import Sequence

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch
from cuda_tools.reference import window as reference
from cuda_tools.state import finish_step
from cuda_tools.window_format import Move, Piece, Window


def _zero_dots(rows: Window, filled: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    dots = torch.zeros(rows.count, dtype=torch.float64, device=rows.values.device)
    return dots, dots if filled is None else dots.narrow(0, 0, filled)


def push_row(
    rows: Window,
    row: int,
    gradients: Sequence[Piece],
    non_finite: torch.Tensor,
    *,
    error: torch.Tensor | None = None,
    filled: int | None = None,
) -> torch.Tensor:
    """Overwrite a row with a gradient, and return its dot products with all rows.

    The pieces ascend, and gaps between them are zeros. For sparse rows the gradient is added to the
    flat `error`, which has their dtype, and the largest elements move from there to the row.
    Gradient elements that are NaN or infinite count as zero, and their number is added to the int64
    scalar `non_finite`; others are clamped to 2**60.
    """
    dots, used = _zero_dots(rows, filled)
    arguments = rows, row, list(gradients), error, non_finite, used
    dispatch(dots.device, _core.push_row, reference.push_row, *arguments)
    return dots


def row_dots(rows: Window, x: torch.Tensor, *, filled: int | None = None) -> torch.Tensor:
    """Return the dot products of all rows with a contiguous float64 tensor."""
    dots, used = _zero_dots(rows, filled)
    dispatch(dots.device, _core.row_dots, reference.row_dots, rows, x, used)
    return dots


def add_rows(rows: Window, coefficients: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Add each row, times its float64 coefficient, to a contiguous float64 `out`."""
    dispatch(rows.values.device, _core.add_rows, reference.add_rows, rows, coefficients, out)
    torch.autograd.graph.increment_version(out)
    return out


def descend_rows(rows: Window, coefficients: torch.Tensor, moves: Sequence[Move]) -> None:
    """Move weights against the sum that `add_rows` forms, and advance their step counts.

    The moves ascend. The sum is rounded to float32, and is never stored.
    """
    arguments = rows, coefficients, list(moves)
    dispatch(rows.values.device, _core.descend_rows, reference.descend_rows, *arguments)
    finish_step([item for _, _, item in moves])


def slide_factor(
    gram: torch.Tensor,
    factor: torch.Tensor,
    dots: torch.Tensor,
    row: int,
    damp: float,
    relative_damp: float = 0,
) -> torch.Tensor:
    """Replace the oldest of m rows in a Gram matrix and its Cholesky factor, in O(m^2).

    Both are contiguous float64, and `dots` becomes row and column `row` of `gram`. They keep

        factor^T factor = A = gram + m * diag(max(damp, relative_damp * diagonal of gram))

    where `factor` is upper triangular with the rows taken from the oldest, `row`, on, cyclically.
    The result is m times column `row` of the inverse of A.
    """
    out = torch.empty_like(dots)
    arguments = gram, factor, dots, row, damp, relative_damp, out
    dispatch(dots.device, _core.slide_factor, reference.slide_factor, *arguments)
    return out
