"""The fastest symmetric eigendecomposition that there is for a device."""

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch, runs_cpu_kernels

# Below, a batch is quicker in LAPACK. Above, one thread would take many seconds.
_SIZES = range(24, 5000)


def _by_lapack(matrix: torch.Tensor, values: torch.Tensor, vectors: torch.Tensor) -> None:
    torch.linalg.eigh(matrix, out=(values, vectors))


@torch.no_grad()
def eigh(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `torch.linalg.eigh(matrices)`, outside autograd and with contiguous vectors.

    Float32 matrices on a CPU have a kernel of their own. It uses one thread, so give several
    matrices to `map_on_threads`. A matrix that is not finite gives NaN there.

    >>> eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))[0]
    tensor([1., 3.])
    """
    square = matrices.ndim >= 2 and matrices.shape[-2] == matrices.shape[-1] in _SIZES
    if not (square and runs_cpu_kernels(matrices) and matrices.dtype == torch.float32):
        values, vectors = torch.linalg.eigh(matrices)
        return values, vectors.contiguous()
    size = matrices.shape[-1]
    flat = matrices.contiguous().view(-1, size, size)
    values, vectors = flat.new_empty(len(flat), size), torch.empty_like(flat)
    for arguments in zip(flat, values, vectors, strict=True):
        dispatch(flat.device, _core.eigh, _by_lapack, *arguments)
    return values.view(matrices.shape[:-1]), vectors.view(matrices.shape)
