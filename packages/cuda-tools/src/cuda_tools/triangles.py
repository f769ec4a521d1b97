"""Between symmetric float32 or float64 matrices and their lower triangles, row after row."""

import math

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch
from cuda_tools.packed_format import triangle_length
from cuda_tools.reference import triangles as reference


def pack_triangle(
    matrices: torch.Tensor, *, add_to: torch.Tensor | None = None, weight: float = 1
) -> torch.Tensor:
    """Return `weight` times the triangles of [..., n, n] matrices, or add that to `add_to`.

    Examples:
        >>> pack_triangle(torch.tensor([[1.0, 2.0], [2.0, 3.0]]))
        tensor([1., 2., 3.])
    """
    checks.float_tensor("matrices", matrices, checks.WIDE_FLOAT_DTYPES)
    if add_to is None:
        add_to = matrices.new_zeros(*matrices.shape[:-2], triangle_length(matrices.shape[-1]))
    arguments = matrices.contiguous(), add_to, True, weight
    dispatch(matrices.device, _core.copy_triangles, reference.copy_triangles, *arguments)
    return add_to


def unpack_triangle(triangles: torch.Tensor) -> torch.Tensor:
    """Return the symmetric matrices of triangles that lie along the last dimension."""
    checks.float_tensor("triangles", triangles, checks.WIDE_FLOAT_DTYPES)
    size = math.isqrt(2 * triangles.shape[-1])
    matrices = triangles.new_empty(*triangles.shape[:-1], size, size)
    arguments = matrices, triangles.contiguous(), False, 1
    dispatch(matrices.device, _core.copy_triangles, reference.copy_triangles, *arguments)
    return matrices
