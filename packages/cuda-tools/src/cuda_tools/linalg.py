"""The fastest symmetric eigendecomposition and inverse that there are for a device.

Float32 matrices on a CPU have kernels of their own. Those use one thread, so give several matrices
to `map_on_threads`.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch, runs_cpu_kernels
from cuda_tools.packed_format import triangle_length
from cuda_tools.triangles import pack_triangle, unpack_triangle

# Below, a batch is quicker in LAPACK. Above, one thread would take many seconds.
_SIZES = range(24, 5000)
# On a GPU, PyTorch 2.11 decomposes a batch one by one, unless its matrices are tiny.
_GPU_SOLVES_IN_TURN, _GPU_THREADS = torch.__version__ < "2.12", 6


def _require_square(matrices: torch.Tensor) -> None:
    checks.float_tensor("matrices", matrices, checks.WIDE_FLOAT_DTYPES)
    if matrices.ndim < 2 or matrices.shape[-2] != matrices.shape[-1]:
        raise ValueError(f"matrices must be square, not of shape {list(matrices.shape)}")


def _has_kernel(matrices: torch.Tensor) -> bool:
    narrow = matrices.dtype == torch.float32
    return narrow and matrices.shape[-1] in _SIZES and runs_cpu_kernels(matrices)


@functools.cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_GPU_THREADS)]


def _side_by_side(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One solver leaves most of a GPU idle, and keeps its thread waiting."""
    size, main = matrices.shape[-1], torch.cuda.current_stream(matrices.device)
    # Up to this size, float32 would get Jacobi's method, which is slower than float64's.
    wide = (matrices.double() if size <= 512 else matrices).reshape(-1, size, size)
    values, vectors = wide.new_empty(wide.shape[:-1]), wide.new_empty(wide.shape)
    streams = _side_streams(matrices.device)[: len(wide)]

    def solve(first: int) -> None:
        streams[first].wait_stream(main)
        with torch.cuda.stream(streams[first]), torch.inference_mode():
            try:
                for i in range(first, len(wide), len(streams)):
                    values[i], vectors[i] = torch.linalg.eigh(wide[i])
            finally:
                streams[first].synchronize()

    with ThreadPoolExecutor(len(streams)) as pool:
        list(pool.map(solve, range(len(streams))))
    return values.to(matrices).view(matrices.shape[:-1]), vectors.to(matrices).view(matrices.shape)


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
    if matrices.is_cuda and _GPU_SOLVES_IN_TURN and matrices.shape[-1] > 32 and matrices.numel():
        return _side_by_side(matrices.detach())
    if not _has_kernel(matrices):
        values, vectors = torch.linalg.eigh(matrices.detach())
        return values, vectors.contiguous()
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
