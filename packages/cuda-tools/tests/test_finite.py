"""Finding NaNs and infinities, by the kernel and without it."""

import math

import pytest
import torch

from cuda_tools import checks
from support.data import LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_anywhere(device, dtype, layout, bad):
    largest = torch.full((9024,), -torch.finfo(dtype).max, dtype=dtype, device=device)
    others = largest[:0], largest[:3].float(), largest[0]
    assert checks.all_finite(*others, LAYOUTS[layout](largest))
    for position in 0, 4095, 4096, 9023:
        spoiled = largest.clone()
        spoiled[position] = bad
        spoiled = LAYOUTS[layout](spoiled)
        assert not checks.all_finite(*others, spoiled, largest)
        assert checks.is_not_finite(spoiled)


@pytest.mark.parametrize("kind", [torch.Tensor.double, torch.Tensor.to_sparse])
def test_kinds_without_a_kernel(real_device, kind):
    x = torch.ones(5, device=real_device)
    assert checks.all_finite()
    assert checks.all_finite(x, kind(x))
    assert not checks.all_finite(x, kind(x / 0))
    assert not checks.all_finite(x / 0, kind(x))
