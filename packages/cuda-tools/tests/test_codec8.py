import random

import pytest
import torch

import cuda_tools as ct
from support.data import DTYPES, LAYOUTS, PATTERNS, assert_same, reference, with_non_finite

signs = pytest.mark.parametrize("signed", [True, False], ids=["signed", "unsigned"])


def round_trip(x, signed, dtype):
    coded = ct.encode8(x, signed=signed, seed=7)
    return coded.codes.flatten(), coded.scales, ct.decode8(coded, dtype).flatten()


@pytest.mark.parametrize("seed", range(40))
def test_kernels_match_the_reference(device, seed):
    draw = random.Random(seed)
    signed, dtype = draw.random() < 0.5, draw.choice(DTYPES)
    length = draw.choice([1, 255, 256, 4096, draw.randint(1, 10000)])
    x = list(PATTERNS.values())[seed % len(PATTERNS)](length).to(draw.choice(DTYPES))
    x = x if signed or seed % 7 == 0 else x.abs()
    x = with_non_finite(x) if seed % 3 == 0 else x
    with reference():
        expected = round_trip(x, signed, dtype)
    arranged = LAYOUTS[draw.choice(list(LAYOUTS))](x.to(device))
    assert_same(round_trip(arranged, signed, dtype), expected)


def test_signed_codes_follow_the_formula(device):
    x = torch.randn(40, 256, device=device)
    coded = ct.encode8(x)
    scales = x.abs().amax(1, keepdim=True)
    assert_same(coded.scales, scales.flatten())
    q = coded.codes.double()
    exact = x.sign() * 127 * (x.double().abs() / scales).sqrt()
    assert (q - exact)[exact.abs() > 32.001].abs().max() <= 0.5001
    dithered = (q.abs() - exact.abs())[exact.abs() < 32]
    assert 0.9 < dithered.abs().max() < 1
    assert dithered.mean().abs() < 0.03
    torch.testing.assert_close(ct.decode8(coded), (scales * q * q.abs() / 127**2).float())


def test_unsigned_codes_are_right_on_average(device):
    x = torch.full((400, 256), (100.3 / 255) ** 4, device=device)
    x[:, 0] = 1
    codes = ct.encode8(x, signed=False).codes[:, 1:].float()
    assert codes.unique().tolist() == [100, 101]
    assert codes.mean().item() == pytest.approx(100.3, abs=0.005)


@signs
def test_zero_is_exact(device, signed):
    x = torch.rand(600, device=device) * (torch.arange(600, device=device) < 100)
    assert not ct.decode8(ct.encode8(x, signed=signed))[100:].any()


def test_a_positive_value_stays_positive(device):
    x = torch.tensor([1, 1e-30], device=device)
    assert ct.decode8(ct.encode8(x, signed=False))[1] > 0


@signs
def test_a_non_finite_value_spoils_its_block_alone(device, signed):
    x = torch.rand(512, device=device)
    x[300] = torch.inf
    assert ct.decode8(ct.encode8(x, signed=signed)).isnan().tolist() == [False] * 256 + [True] * 256


def test_damaged_codes_are_refused(real_device):
    coded = ct.encode8(torch.randn(600, device=real_device))
    with pytest.raises(ValueError, match="scales must have 3 elements"):
        ct.decode8(ct.Coded8(coded.codes, coded.scales[:2]))
    with pytest.raises(TypeError, match="codes must be"):
        ct.decode8(ct.Coded8(coded.codes.short(), coded.scales))
