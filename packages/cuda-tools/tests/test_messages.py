"""The message kernels against their references."""

import math

import pytest
import torch

import cuda_tools as ct
from cuda_tools import Codec, Sender, Slot
from support.data import PATTERNS, assert_same, reference, threads

CODES = {
    "whole": lambda n: Slot(Codec.WHOLE),
    "sign": lambda n: Slot(Codec.SIGN),
    "bare_sign": lambda n: Slot(Codec.SIGN, factor=0),
    "one_bit": lambda n: Slot(Codec.LEVELS, 1, 0.25),
    "sixteen_bits": lambda n: Slot(Codec.LEVELS, 16),
    "top_1": lambda n: Slot(Codec.TOP_K, 1),
    "top_1%": lambda n: Slot(Codec.TOP_K, -(-n // 100)),
    "top_60%": lambda n: Slot(Codec.TOP_K, -(-n * 6 // 10)),
    "random_10%": lambda n: Slot(Codec.RANDOM_K, -(-n // 10), 3),
    "random_all": lambda n: Slot(Codec.RANDOM_K, n),
    "bfloat16": lambda n: Slot(Codec.BFLOAT16),
    "float16_thirds": lambda n: Slot(Codec.FLOAT16, factor=1 / 3),
}


def run(device, codes, sources, *, feedback=True):
    """Encode the sources, and then their negatives as another rank. Decode both."""
    slots, end = [], 4
    for number, (code, source) in enumerate(zip(codes, sources, strict=True)):
        slots.append(CODES[code](len(source))._replace(offset=end, key=2**63 + number))
        end += slots[-1].nbytes(len(source))
    sources = [source.to(device) for source in sources]
    old = [s.new_zeros(len(s) + 1) if feedback else None for s in sources]
    new = [s.new_full((len(s) + 1,), math.nan) if feedback else None for s in sources]
    buffers = torch.zeros(2, end + 4, dtype=torch.uint8, device=device)
    overflow = torch.zeros((), dtype=torch.int32, device=device)
    ct.encode_messages([*zip(slots, sources, old, new, strict=True)], buffers[0], 0, overflow)
    negatives = [-source.flip(0) for source in sources]
    ct.encode_messages([*zip(slots, negatives, new, new, strict=True)], buffers[1], 7, overflow)
    targets = [torch.full_like(source, math.nan) for source in sources]
    senders = [Sender(buffers[0], 0.3, 0), Sender(buffers[1], 1, 7)]
    for keep in 0, 1, -0.5:
        ct.decode_messages([*zip(slots, targets, strict=True)], senders, keep)
    return targets, new, overflow, buffers[:, [0, 3, -4, -1]]


def compare(device, *arguments, **options):
    actual = run(device, *arguments, **options)
    with reference():
        assert_same(actual, run("cpu", *arguments, **options))


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("length", [1, 2, 31, 33, 1000, 4096, 9001])
def test_all_codes_in_one_call(device, length, feedback):
    compare(device, CODES, [torch.randn(length) for _ in CODES], feedback=feedback)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(device, pattern):
    codes = ["sign", "one_bit", "top_1", "top_1%", "top_60%"]
    compare(device, codes, [PATTERNS[pattern](20_000) for _ in codes])


@pytest.mark.parametrize("sampled", [100, 1e-3])
def test_top_k_is_exact_when_the_sample_misleads(device, sampled):
    x = torch.randn(40_000)
    x[[(ct.mix64(j) >> 32) * len(x) >> 32 for j in range(300)]] *= sampled
    compare(device, ["top_1%"], [x], feedback=False)


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", ["heavy_tailed", "ties"])
def test_a_full_gpu_gives_the_cpus_bits(pattern):
    sources = [PATTERNS[pattern](9_000_001)] * len(CODES)
    assert_same(run("cuda", CODES, sources), run("cpu", CODES, sources))


def test_the_thread_count_does_not_matter():
    sources, results = [torch.randn(300_001) for _ in CODES], []
    for count in 1, 3:
        with threads(count):
            results.append(run("cpu", CODES, sources))
    assert_same(*results)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("code", CODES)
def test_a_non_finite_value_sets_the_flag(device, code, bad):
    x = torch.randn(5000)
    x[4321] = bad
    assert run(device, [code], [x])[2] == 1


def test_only_a_norm_and_float16_overflow_by_themselves(device):
    x = torch.full((100,), 1e38)
    overflowing = [code for code in CODES if run(device, [code], [x], feedback=False)[2]]
    assert overflowing == ["one_bit", "sixteen_bits", "float16_thirds"]


@pytest.mark.parametrize("code", CODES)
def test_any_bytes_decode_within_the_target(device, code):
    slot, padded = CODES[code](1000), torch.zeros(3000, device=device)
    buffer = torch.randint(256, (slot.nbytes(1000),), dtype=torch.uint8, device=device)
    ct.decode_messages([(slot, padded[1000:2000])], [Sender(buffer, 1, 0)])
    assert not padded[:1000].any()
    assert not padded[2000:].any()


def test_bad_arguments(device):
    x, buffer = torch.ones(10, device=device), torch.zeros(41, dtype=torch.uint8, device=device)
    overflow = torch.zeros((), dtype=torch.int32, device=device)
    for job, out, message in [
        ((Slot(9), x, None, None), buffer, "no codec 9"),
        ((Slot(Codec.TOP_K, 11), x, None, None), buffer, "from 1 to 10, not 11"),
        ((Slot(Codec.LEVELS, 17), x, None, None), buffer, "from 1 to 16"),
        ((Slot(Codec.WHOLE, offset=4), x, None, None), buffer, "no aligned room for 40 at 4"),
        ((Slot(Codec.WHOLE), x, None, None), buffer[1:], "aligned to four"),
        ((Slot(Codec.SIGN), x, x, x), buffer, "must have 11 elements"),
        ((Slot(Codec.SIGN), x[:0], None, None), buffer, "elements, not 0"),
        ((Slot(Codec.LEVELS, 2, noise=x[1:]), x, None, None), buffer, "noise must have 10"),
    ]:
        with pytest.raises(ValueError, match=message):
            ct.encode_messages([job], out, 0, overflow)
    assert not buffer.any()
    with pytest.raises(ValueError, match="no aligned room"):
        ct.decode_messages(
            [(Slot(Codec.WHOLE), x)], [Sender(buffer, 1, 0), Sender(buffer[:39], 1, 1)]
        )
