"""The fastest float32 matrix product that PyTorch has for a device."""

import functools

import torch

# Below this many multiplications, setting up oneDNN costs more than it saves.
_LEAST_WORK = 1 << 22
_ONEDNN_PAYS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    """Return whether a device multiplies both kinds of 16-bit matrices into float32 ones."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def mm_is_fastest(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether `matmul` is `torch.mm` for these, so that `addmm_` is as fast."""
    plain = a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2
    return not (
        _ONEDNN_PAYS and plain and a.shape[1] == len(b) and a.numel() * b.shape[1] >= _LEAST_WORK
    )


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `torch.mm(a, b)`, outside autograd and autocast.

    Large float32 products go to oneDNN if the processor has AVX-512, which the default, MKL, leaves
    unused on AMD's. No global setting changes.
    """
    if torch.is_grad_enabled() or torch.is_autocast_enabled(a.device.type):
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            return matmul(a, b)
    if mm_is_fastest(a, b):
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
