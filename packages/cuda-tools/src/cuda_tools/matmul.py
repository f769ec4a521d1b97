"""The fastest float32 matrix product that PyTorch has for a device."""

import platform

import torch

# Below this many multiplications, setting up oneDNN costs more than it saves.
_LEAST_WORK = 1 << 22
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `torch.mm(a, b)`, outside autograd and autocast.

    Large float32 products on x86 go to oneDNN, which on AMD processors is twice as fast as the
    default, MKL. No global setting changes.
    """
    plain = a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2
    with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
        if not (
            _HAS_ONEDNN and plain and a.shape[1] == len(b) and a.numel() * b.shape[1] >= _LEAST_WORK
        ):
            return torch.mm(a, b)
        # oneDNN's linear layer copies a transposed input, but reads a transposed weight in place.
        if not a.is_contiguous() and a.numel() > b.numel():
            return _linear(b.T, a).T.contiguous()
        return _linear(a, b.T)


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # other strides would get a very slow generic kernel
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product
