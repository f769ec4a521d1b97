import random
from fractions import Fraction

import pytest
import torch

import cuda_tools as ct
from support.data import DTYPES, LAYOUTS, PATTERNS, assert_same, reference, with_non_finite


def round_trip(x, block_size, dtype=torch.float32):
    coded = ct.encode4(x, block_size)
    return coded.codes, coded.lo, coded.hi, ct.decode4(coded, dtype).flatten()


def assert_codec_matches(x, device, block_size, layout="contiguous", dtype=torch.float32):
    with reference():
        expected = round_trip(x, block_size, dtype)
    assert_same(round_trip(LAYOUTS[layout](x.to(device)), block_size, dtype), expected)


def test_nibble_order_halves_and_odd_tail(device):
    coded = ct.encode4(torch.tensor([0, 15, 0.5, 7.49, 2.5], device=device))
    assert coded.codes.tolist() == [0x0F, 0x17, 0x30]
    assert coded.nbytes == 7


@pytest.mark.parametrize("pattern", PATTERNS)
def test_awkward_values(device, dtype, pattern):
    assert_codec_matches(PATTERNS[pattern](4096 + 333).to(dtype), device, 64, dtype=dtype)


@pytest.mark.parametrize("seed", range(40))
def test_random_formats(device, seed):
    draw = random.Random(seed)
    block_size = draw.choice([2, 6, 16, 32, 64, 96, 100, 256, 4096, 4098, 5024, 70000, 1 << 40])
    length = draw.randint(1, min(40 * block_size, 80000 if block_size == 70000 else 15000))
    x = draw.choice(list(PATTERNS.values()))(length).to(draw.choice(DTYPES))
    assert_codec_matches(x, device, block_size, draw.choice(list(LAYOUTS)), draw.choice(DTYPES))


def test_values_next_to_the_boundaries_between_codes(device):
    """Here a product with the inverse step gives other codes than the division."""
    hi = (torch.rand(512, 1) + 1).bfloat16().float() * 2.0 ** torch.randint(-110, 110, (512, 1))
    boundaries = (torch.arange(15) + 0.5) * (hi / 15)
    nearby = [(boundaries.view(torch.int32) + ulps).view(torch.float32) for ulps in (-2, -1, 0, 1)]
    assert_codec_matches(torch.cat([0 * hi, hi, hi, hi, *nearby], 1).flatten(), device, 64)


def test_levels_are_rounded_once(device):
    """A tiny lower bound breaks ties that a float64 sum would miss."""
    hi = (torch.rand(64) + 1).bfloat16()
    lo = torch.tensor([1e-30, -1e-30]).repeat(32).bfloat16()
    codes = (torch.arange(8, dtype=torch.uint8) * 0x22 + 1).repeat(64)
    coded = ct.Coded4(*(t.to(device) for t in (codes, lo, hi)), torch.Size([64, 16]), 16)
    levels = ct.decode4(coded).cpu()
    neighbours = [levels.nextafter(levels + side).tolist() for side in (-1, 1)]
    for block, step in enumerate((hi.float() / 15).tolist()):
        for code in range(1, 16):
            exact = code * Fraction(step) + Fraction(lo[block].item())
            error = abs(Fraction(levels[block, code].item()) - exact)
            assert all(error < abs(Fraction(other[block][code]) - exact) for other in neighbours)
    with reference():
        assert_same(levels, ct.decode4(ct.Coded4(codes, lo, hi, coded.shape, 16)))


def test_the_error_is_at_most_half_a_step(device):
    x = torch.randn(100, 64, device=device)
    coded = ct.encode4(x)
    step = (coded.hi.float() - coded.lo.float())[:, None] / 15
    assert ((ct.decode4(coded) - x).abs() <= step * 0.50001).all()


def test_a_constant_block_has_code_zero_and_decodes_exactly(device):
    x = torch.full((64,), -0.3, dtype=torch.bfloat16, device=device)
    coded = ct.encode4(x)
    assert not coded.codes.any()
    assert_same(ct.decode4(coded, x.dtype), x)


def test_huge_values_stay_finite(device):
    x = torch.tensor([3.4e38, -3.4e38, 0, 1]).repeat(16)
    assert_codec_matches(x, device, 64)
    assert ct.decode4(ct.encode4(x.to(device))).isfinite().all()


def test_the_ends_of_float16_come_back(device):
    x = torch.tensor([65504, -65504], dtype=torch.float16).repeat(32)
    assert_codec_matches(x, device, 64, dtype=x.dtype)
    assert_same(ct.decode4(ct.encode4(x.to(device)), x.dtype), x)


def test_non_finite_values_spoil_their_block_alone(device, dtype):
    x = with_non_finite(torch.randn(4096)).to(dtype)
    x[:64] = torch.inf
    assert_codec_matches(x, device, 64, dtype=dtype)
    decoded = ct.decode4(ct.encode4(x.to(device))).view(-1, 64)
    assert_same(decoded.isnan(), ~x.view(-1, 64).isfinite().all(1, keepdim=True).expand(-1, 64))


def test_every_float16_value_is_read_and_written_exactly(device):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).to(device)
    assert_same(ct.scatter_rows(ct.block_topk(x, 1), torch.zeros_like(x)), x)
    between = torch.stack([x.float(), x.roll(1).float()]).mean(0)
    assert_same(ct.scatter_rows(ct.block_topk(between, 1), torch.zeros_like(x)), between.half())


def test_an_empty_tensor(device):
    assert ct.decode4(ct.encode4(torch.empty(0, 3, device=device))).shape == (0, 3)
