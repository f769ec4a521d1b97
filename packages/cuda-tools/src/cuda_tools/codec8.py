"""The 8-bit root code."""

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch
from cuda_tools.formats import Coded8
from cuda_tools.reference import codec8 as reference
from cuda_tools.reference.rounding import random_key


def encode8(x: torch.Tensor, *, signed: bool = True, seed: int = 0) -> Coded8:
    """Encode the square root of each element's share of its block's greatest magnitude.

    Codes below 32 round stochastically, by `seed`. With `signed=False` it is the fourth root, all
    codes round so, and a positive element stays positive. Zero is exact, and a block whose
    magnitudes are all below 2**-100 becomes zeros. One with a NaN, an infinity or, if unsigned, a
    negative number decodes to NaN throughout.

    Examples:
        >>> encode8(torch.tensor([4.0, -1.0, 0.0])).codes
        tensor([127, -64,   0], dtype=torch.int8)
    """
    checks.plain_tensor("x", x)
    key = random_key(checks.seed(seed), 0, 0)
    codes = torch.empty(x.shape, dtype=torch.int8 if signed else torch.uint8, device=x.device)
    scales = torch.empty(-(-x.numel() // Coded8.BLOCK_SIZE), dtype=torch.float32, device=x.device)
    coded = Coded8(codes, scales)
    dispatch(x.device, _core.encode8, reference.encode8, x, coded, key)
    return coded


def decode8(coded: Coded8, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return what the codes stand for, rounded to `dtype`."""
    out = torch.empty(coded.codes.shape, dtype=dtype, device=coded.codes.device)
    checks.float_tensor("dtype", out)
    dispatch(out.device, _core.decode8, reference.decode8, coded, out)
    return out
