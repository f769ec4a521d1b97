"""The 4-bit block codec."""

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch
from cuda_tools.formats import Coded4
from cuda_tools.reference import codec4 as reference


def encode4(x: torch.Tensor, block_size: int = 64) -> Coded4:
    """Encode each element as the nearest of sixteen levels that span its block.

    The bounds are the block's extremes, rounded outwards to bfloat16. Magnitudes are clamped to
    2**126. A block with a NaN or an infinity decodes to NaN throughout.

    Examples:
        >>> decode4(encode4(torch.tensor([0.0, 1.2, 7.5, 15.0])))
        tensor([ 0.,  1.,  8., 15.])
    """
    checks.plain_tensor("x", x)
    block_size = checks.even_block_size("block_size", block_size)
    length = x.numel()
    codes = torch.empty((length + 1) // 2, dtype=torch.uint8, device=x.device)
    if length % 2:
        codes[-1:].zero_()
    lo = torch.empty(-(-length // block_size), dtype=torch.bfloat16, device=x.device)
    coded = Coded4(codes, lo, torch.empty_like(lo), x.shape, block_size)
    dispatch(x.device, _core.encode4, reference.encode4, x, coded)
    return coded


def decode4(coded: Coded4, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return each element's level, rounded to `dtype`."""
    if not isinstance(coded.codes, torch.Tensor):
        raise TypeError(f"codes must be a tensor, not {type(coded.codes).__name__}")
    out = torch.empty(coded.shape, dtype=dtype, device=coded.codes.device)
    checks.float_tensor("dtype", out)
    dispatch(out.device, _core.decode4, reference.decode4, coded, out)
    return out
