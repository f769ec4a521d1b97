"""The compressors and the topologies."""

import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import comm_compressors as cc
from comm_compressors.codes import WHOLE
from comm_compressors.compressor import Key
from comm_compressors.parts import Layout, Part
from support.data import PATTERNS, assert_same, distance
from support.optimizers import make_model

with safe_open(Path(__file__).parent / "vectors/primitives.safetensors", "pt") as file:
    CASES, DATA = json.loads(file.metadata()["config"]), file.get_tensors()

# Each with the share of energy that it must keep, for a vector v of d = 40 x 50 elements.
CONTRACTIONS = [
    (cc.TopK(0.1), lambda v: 0.1),
    (cc.RandomK(0.1, unbiased=False), lambda v: 0.1),
    (cc.Sign(), lambda v: v.abs().sum() ** 2 / (2000 * v.square().sum())),
    (cc.QSGD(3, unbiased=False), lambda v: 1 / (1 + 2000**0.5 / 7)),
    (cc.LowRank(4), lambda v: 0.1),
    (cc.Half(), lambda v: 0.9999),
]


def through(compressor, tensor):
    return compressor.decompress(compressor.compress(tensor))


@pytest.mark.parametrize("case", CASES)
def test_recorded_codes(device, case):
    v, u = (DATA[f"{case}.{key}"].to(device) for key in "vu")

    class Recorded(cc.QSGD):
        def noise(self, key, ranks):
            return u

    kept = torch.zeros_like(v, dtype=torch.bool).index_fill_(
        0, DATA[f"{case}.topk"].long().to(device), True
    )
    assert_same(through(cc.TopK(1 - CASES[case]["drop_ratio"]), v), v * kept)
    assert_same(through(cc.Sign(), v).sign(), DATA[f"{case}.sign"].float())
    for name, unbiased in ("qsgd", None), ("qsgd_biased", False):
        actual = through(Recorded(CASES[case]["bits"], unbiased), v).cpu()
        torch.testing.assert_close(actual, DATA[f"{case}.{name}"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("pattern", ["normal", "ties", "constant", "sorted", "one_loud_run"])
@pytest.mark.parametrize(("compressor", "kept"), CONTRACTIONS, ids=lambda c: type(c).__name__)
def test_contraction(real_device, compressor, kept, pattern):
    v = PATTERNS[pattern](2000).view(40, 50).to(real_device)
    lost = sum(distance(through(compressor, v), v) ** 2 for _ in range(100)) / 100
    assert lost <= (1 - kept(v)) * 1.01 + 1e-6


@pytest.mark.parametrize("length", [3, 33, 200])
@pytest.mark.parametrize("compressor", [cc.RandomK(0.3), cc.QSGD(1), cc.QSGD(4)], ids=str)
def test_unbiased_forms(real_device, compressor, length):
    v, state = torch.randn(length, device=real_device), torch.get_rng_state()
    draws = torch.stack([through(compressor, v) for _ in range(2000)]).double()
    assert ((draws.mean(0) - v).abs() <= 4.5 * draws.std(0) / 2000**0.5 + 5e-3 * v.norm()).all()
    assert_same(torch.get_rng_state(), state)


def test_random_positions_are_distinct_uniform_and_keyed():
    compressor, ones = cc.RandomK(0.25, unbiased=False), torch.ones(40)
    draws = torch.stack([through(compressor, ones) for _ in range(4000)])
    assert draws.sum(1).eq(10).all()
    together = (draws.T @ draws / 4000).fill_diagonal_(10 * 9 / (40 * 39))
    assert (together - 10 * 9 / (40 * 39)).abs().max() < 0.02
    keys = [cc.Key(*row) for row in torch.eye(4, dtype=torch.int64).tolist()]
    masks = [compressor.decompress(compressor.compress(ones, key)) for key in [*keys, keys[0]]]
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("compressor", "nbytes"),
    [
        (cc.TopK(0.01), 8 * 32),
        (cc.TopK(k=5), 40),
        (cc.RandomK(0.01), 4 * 32),
        (cc.Sign(), 4 + 400),
        (cc.QSGD(3), 4 + 1600),
        (cc.QSGD(32), 12800),
        (cc.LowRank(2), 960),
        (cc.Half(torch.float16), 6400),
    ],
    ids=str,
)
def test_sizes_forms_and_zeros(real_device, compressor, nbytes, dtype):
    zeros = torch.zeros(80, 40, dtype=dtype, device=real_device).T
    assert compressor.compress(zeros).nbytes == compressor.nbytes(zeros.shape) == nbytes
    assert_same(through(compressor, zeros), zeros)
    assert through(compressor, zeros[:0]).shape == (0, 80)
    assert through(compressor, zeros[0, 0] + 2) == 2
    message = compressor.compress(zeros)
    with pytest.raises(ValueError, match=f"in {nbytes} bytes"):
        compressor.decompress(dataclasses.replace(message, payload=message.payload[1:]))


@pytest.mark.parametrize("pattern", ["normal", "zeros"])
def test_top_k_beyond_the_integers_of_float32(real_device, pattern):
    v = PATTERNS[pattern](2**24 + 1001).to(real_device)
    v[-1::2], v[-999::2] = 0, 100
    result = through(cc.TopK(k=600), v)
    assert_same(result[-1000:].eq(100), v[-1000:].eq(100))
    assert_same(result.abs().topk(601).values[:600], v.abs().topk(600).values)
    assert result.count_nonzero() <= 600


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cc.TopK(0), "density must be"),
        (lambda: cc.TopK(), "either density"),
        (lambda: cc.RandomK(k=0), "k must be"),
        (lambda: cc.QSGD(17), "from 1 to 16, not 17"),
        (lambda: cc.QSGD(4, "yes"), "unbiased must be"),
        (lambda: cc.LowRank(0), "rank must be"),
        (lambda: cc.Half(torch.float32), "dtype must be"),
        (lambda: cc.compress_ddp(make_model(), cc.Sign()), "needs a DistributedDataParallel"),
        (lambda: cc.compress_fsdp(make_model(), cc.Sign()), "fully_shard"),
        (lambda: cc.DGC(make_model().parameters(), 1, compressor=cc.Sign), "an object such as"),
        (
            lambda: cc.DGC(make_model().parameters(), 1, compressor=cc.Sign(), mask_momentum=True),
            "need TopK",
        ),
        (lambda: cc.EFSignSGD(make_model().parameters(), -1), "lr must be"),
        (lambda: cc.DPSGD(make_model().parameters(), topology="ring"), "wraps an optimizer"),
        (lambda: cc.mixing_matrices("star", 4), "topology must be one of"),
        (lambda: cc.mixing_matrices("one-peer-exp", 4, symmetric=True), "constant topology"),
        (lambda: cc.mixing_matrices(torch.eye(3), 4), "must be 4 x 4"),
        (lambda: cc.mixing_matrices(torch.eye(4), 4), "not connected"),
        (lambda: cc.mixing_matrices([[0, 1], [1, 0]], 2), "oscillates"),
        (lambda: cc.mixing_matrices([[2, -1], [-1, 2]], 2), "negative"),
        (lambda: cc.mixing_matrices([[0.4, 0.4], [0.4, 0.4]], 2), "sums to 0.8"),
        (
            lambda: cc.mixing_matrices(cc.mixing_matrices("exponential", 8)[0], 8, symmetric=True),
            "symmetric",
        ),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_named_topologies():
    for name, n in ("ring", 3), ("ring", 8), ("torus", 9), ("torus", 12):
        assert distance(cc.mixing_matrices(name, n)[0], DATA[f"{name}.{n}"]) < 1e-6
    for n in range(1, 18):
        for name in "complete", "ring", "torus", "exponential":
            for symmetric in False, True:
                [matrix] = cc.mixing_matrices(name, n, symmetric=symmetric)
                assert_same(cc.mixing_matrices(matrix, n, symmetric=symmetric), [matrix])
    [ring] = cc.mixing_matrices("ring", 8)
    assert cc.spectral_gap(ring) == pytest.approx(2 / 3 * (1 - math.cos(math.pi / 4)))
    assert torch.linalg.multi_dot(cc.mixing_matrices("one-peer-exp", 8)).eq(1 / 8).all()


@pytest.mark.parametrize("code", [WHOLE, cc.Half(), cc.Sign(), cc.QSGD(3), cc.TopK(0.5)], ids=repr)
def test_a_used_buffer_leaves_nothing_in_the_next_message(real_device, code):
    values = [torch.randn(length, device=real_device) for length in (3, 40_001, 40_000, 5, 33_333)]
    layout = Layout([Part(code, each.shape, each, Key()) for each in values])
    used = torch.full((layout.nbytes,), 255, dtype=torch.uint8, device=real_device)
    assert_same(layout.encode(layout.blank(used), 0), layout.encode(torch.zeros_like(used), 0))


def test_a_method_that_exchanges_would_ignore_is_refused():
    class Clipped(cc.TopK):
        def encode(self, tensor, key):
            return super().encode(tensor.clamp(-1, 1), key)

    with pytest.raises(TypeError, match="would ignore this encode"):
        cc.DGC(make_model().parameters(), 0.1, compressor=Clipped(0.1))


def test_half_takes_one_strided_element():
    x = torch.ones(4)[::2][:1]
    assert_same(cc.Half().decompress(cc.Half().compress(x)), x)
