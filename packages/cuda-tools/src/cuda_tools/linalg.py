"""The fastest symmetric eigendecomposition and inverse that there are for a device.

Float32 matrices on a CPU have kernels of their own. Those use one thread, so give several matrices
to `map_on_threads`.
"""

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch, runs_cpu_kernels
from cuda_tools.packed_format import triangle_length
from cuda_tools.triangles import pack_triangle, unpack_triangle

# Below, a batch is quicker in LAPACK. Above, one thread would take many seconds.
_SIZES = range(24, 5000)
# On a GPU, older PyTorch takes Jacobi's method for these in float32, which can err by 2e-4.
_SIZES_OF_JACOBI = range(33, 513) if torch.__version__ < "2.13" else range(0)


def _require_square(matrices: torch.Tensor) -> None:
    checks.float_tensor("matrices", matrices, checks.WIDE_FLOAT_DTYPES)
    if matrices.ndim < 2 or matrices.shape[-2] != matrices.shape[-1]:
        raise ValueError(f"matrices must be square, not of shape {list(matrices.shape)}")


def _has_kernel(matrices: torch.Tensor) -> bool:
    narrow = matrices.dtype == torch.float32
    return narrow and matrices.shape[-1] in _SIZES and runs_cpu_kernels(matrices)


def _by_lapack(matrix: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor) -> None:
    torch.linalg.eigh(matrix, out=(values, vectors))


def eigh(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `torch.linalg.eigh(matrices)`, outside autograd and with contiguous vectors.

    A matrix that is not finite gives NaN, or PyTorch's LinAlgError.

    Examples:
        >>> eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))[0]
        tensor([1., 3.])
    """
    _require_square(matrices)
    if not _has_kernel(matrices):
        widens = matrices.is_cuda and matrices.shape[-1] in _SIZES_OF_JACOBI
        values, vectors = torch.linalg.eigh((matrices.double() if widens else matrices).detach())
        return values.to(matrices.dtype), vectors.contiguous().to(matrices.dtype)
    values, vectors = matrices.new_empty(matrices.shape[:-1]), matrices.new_empty(matrices.shape)
    dispatch(matrices.device, _core.eigh, _by_lapack, matrices.contiguous(), values, vectors)
    return values, vectors


def _by_cholesky(matrices: torch.Tensor) -> torch.Tensor:
    factors, failed = torch.linalg.cholesky_ex(matrices)
    factors.masked_fill_((failed != 0)[..., None, None], torch.nan)
    # On a GPU, cholesky_inverse takes twice as long for a batch, but TF32 would round the product.
    if factors.is_cuda and torch.backends.cuda.matmul.fp32_precision != "tf32":
        identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
        inverses = torch.linalg.solve_triangular(factors, identity, upper=False)
        return torch.matmul(inverses.mT, inverses, out=matrices.new_empty(matrices.shape))
    return torch.cholesky_inverse(factors).mT.contiguous()


def _invert_packed(matrix: torch.Tensor, triangle: torch.Tensor) -> None:
    triangle.copy_(pack_triangle(_by_cholesky(matrix)))


def spd_inverse(matrices: torch.Tensor) -> torch.Tensor:
    """Return the inverses of symmetric matrices, or NaN in those that are not positive definite.

    Examples:
        >>> spd_inverse(torch.tensor([[4.0]]))
        tensor([[0.2500]])
    """
    _require_square(matrices)
    if not _has_kernel(matrices):
        return _by_cholesky(matrices.detach())
    triangles = matrices.new_empty((*matrices.shape[:-2], triangle_length(matrices.shape[-1])))
    dispatch(matrices.device, _core.invert, _invert_packed, matrices.contiguous(), triangles)
    return unpack_triangle(triangles)
