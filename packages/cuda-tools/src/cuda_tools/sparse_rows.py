"""Block-wise top-k, and moving values between its sparse rows and dense tensors.

Dense tensors may have any shape and strides; they are read in row-major order.
"""

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch
from cuda_tools.formats import BlockSparseRows
from cuda_tools.reference import sparse_rows as reference


def block_topk(
    x: torch.Tensor,
    density: float | None = None,
    block_size: int = 4096,
    *,
    out: BlockSparseRows | None = None,
    row: int = 0,
) -> BlockSparseRows:
    """Keep the ceil(n * density) elements of greatest magnitude in each block of n.

    Equal magnitudes go to the lower position, and NaN ranks above infinity. The result is one new
    row in the dtype of `x`. Given `out` in place of `density`, its row `row` is overwritten.

    Examples:
        >>> block_topk(torch.tensor([1.0, -5, 2, 0, 3, 3]), 0.25, block_size=4).positions()
        tensor([[1, 4]])
    """
    checks.plain_tensor("x", x)
    if out is None:
        density = checks.density("density", density)
        out = BlockSparseRows.zeros(
            x.numel(), 1, density, block_size, dtype=x.dtype, device=x.device
        )
    elif density is not None:
        raise ValueError("give either density or out, which has a density of its own")
    dispatch(x.device, _core.block_topk, reference.block_topk, x, out, row)
    torch.autograd.graph.increment_version((out.offsets, out.values))
    return out


def gather_rows(
    x: torch.Tensor, rows: BlockSparseRows, *, validate: bool = True
) -> BlockSparseRows:
    """Return rows with the same positions that hold the values of `x` there.

    Validating the offsets waits for the device. Rows from `block_topk` do not need it.
    """
    checks.plain_tensor("x", x)
    if validate:
        rows.validate()
    values = torch.empty_like(rows.offsets, dtype=x.dtype)
    dispatch(x.device, _core.gather_rows, reference.gather_rows, x, rows, values)
    return BlockSparseRows(
        rows.offsets, values, rows.length, rows.count, rows.density, rows.block_size
    )


def scatter_rows(
    rows: BlockSparseRows,
    out: torch.Tensor,
    coefficients: torch.Tensor | None = None,
    *,
    validate: bool = True,
) -> torch.Tensor:
    """Add each row, times its float32 coefficient or 1, to `out`, and return `out`.

    Sums are float32, in the order of the rows, and rounded once. `validate` is as in `gather_rows`.
    """
    checks.plain_tensor("out", out)
    if validate:
        rows.validate()
    if coefficients is None:
        coefficients = torch.ones(rows.count, dtype=torch.float32, device=out.device)
    dispatch(out.device, _core.scatter_rows, reference.scatter_rows, rows, coefficients, out)
    torch.autograd.graph.increment_version(out)
    return out
