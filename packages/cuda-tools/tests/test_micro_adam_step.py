import random

import pytest
import torch

import cuda_tools as ct
from support.data import DTYPES, LAYOUTS, PATTERNS, assert_same, reference, threads, with_non_finite


def run(settings, weights, gradients, device, layouts=("contiguous",) * 2, statistics=False):
    """Take a step for each row of the gradients. Return weights, states, the count and the sums."""
    weights = [LAYOUTS[layouts[0]](weight.to(device)) for weight in weights]
    states = [ct.allocate_state(settings.state_specs(w.numel()), device) for w in weights]
    non_finite = torch.zeros((), dtype=torch.int64, device=device)
    for step in zip(*gradients, strict=True):
        items = []
        for stream, (weight, gradient) in enumerate(zip(weights, step, strict=True)):
            arranged = LAYOUTS[layouts[1]](gradient.to(device))
            if arranged.shape != weight.shape:
                arranged = arranged.reshape(weight.shape)
            items.append((weight, arranged, states[stream], stream))
        sums = ct.micro_adam_step([(settings, items)], non_finite, statistics=statistics)
    return [weight.flatten() for weight in weights], states, non_finite, sums


def assert_matches_reference(settings, weights, gradients, device, *options):
    with reference():
        expected = run(settings, weights, gradients, "cpu", *options)
    actual = run(settings, weights, gradients, device, *options)
    assert_same(actual[:3], expected[:3])
    torch.testing.assert_close(actual[3], expected[3], rtol=1e-4, atol=1e-30, check_device=False)


def problem(lengths, steps, dtype, pattern="normal", weight_dtype=None):
    weights = [(0.1 * torch.randn(n)).to(weight_dtype or dtype) for n in lengths]
    gradients = [
        torch.stack([PATTERNS[pattern](n) for _ in range(steps)]).to(dtype) for n in lengths
    ]
    return weights, gradients


@pytest.mark.parametrize("pattern", PATTERNS)
def test_awkward_gradients(device, dtype, pattern):
    settings = ct.MicroAdamSettings(lr=0.01, m=3)
    assert_matches_reference(settings, *problem([4096 + 77], 5, dtype, pattern), device)


@pytest.mark.parametrize("seed", range(80))
def test_random_settings(device, seed):
    draw = random.Random(seed)
    block_size = draw.choice([1, 33, 64, 100, 192, 1001, 4096, 4096, 4096, 8192])
    settings = ct.MicroAdamSettings(
        lr=0.01,
        m=draw.choice([1, 2, 3, 10]),
        quant_block_size=draw.choice([2, 6, 16, 32, 64, 64, 96, 100, 4096, 5024, 100000]),
        k_init=draw.choice([0.001, 0.01, 0.05, 0.5, 1]),
        alpha=draw.choice([0, 0, 0.25, -2]),
        betas=draw.choice([(0.9, 0.999), (0.0, 0.5)]),
        weight_decay=draw.choice([0, 0.5]),
        eps=draw.choice([1e-8, 0, 1e-2]),
        topk_block_size=block_size,
        stochastic_rounding=draw.random() < 0.5,
        seed=draw.getrandbits(64),
    )
    lengths = [draw.randint(1, 4 * block_size), 2 * block_size, draw.randint(1, 20)]
    pattern = draw.choice(["normal", "heavy_tailed", "ties", "mostly_zero", "one_loud_run"])
    weights, gradients = problem(lengths, 4, draw.choice(DTYPES), pattern, draw.choice(DTYPES))
    if settings.alpha:  # these modes add gradient units, which float16 weights must have room for
        gradients = [0.01 * gradient for gradient in gradients]
    if draw.random() < 0.3:
        gradients = [with_non_finite(gradient) for gradient in gradients]
    layouts = [draw.choice(["contiguous", "contiguous", *LAYOUTS]) for _ in range(2)]
    assert_matches_reference(settings, weights, gradients, device, layouts, draw.random() < 0.4)


@pytest.mark.parametrize("quant_block_size", [64, 100000])
def test_the_largest_blocks(device, quant_block_size):
    settings = ct.MicroAdamSettings(m=2, topk_block_size=65536, quant_block_size=quant_block_size)
    assert_matches_reference(settings, *problem([4 * 65536 + 10], 3, torch.float32), device)


def test_more_tensors_than_one_launch_holds(device):
    settings = ct.MicroAdamSettings(m=2)
    assert_matches_reference(settings, *problem(range(150), 2, torch.float32), device)


def test_groups_with_different_settings_share_a_call(device):
    groups = [
        ct.MicroAdamSettings(),
        ct.MicroAdamSettings(alpha=0.5, topk_block_size=101, k_init=0.2),
        ct.MicroAdamSettings(quant_block_size=6000, m=1),
    ]
    weights, gradients = problem([9000, 700, 13000], 1, torch.float32)
    work = []
    for settings, weight, gradient in zip(groups, weights, gradients, strict=True):
        state = ct.allocate_state(settings.state_specs(len(weight)), device)
        work.append((settings, [(weight.to(device, copy=True), gradient[0].to(device), state, 0)]))
    ct.micro_adam_step(work, torch.zeros((), dtype=torch.int64, device=device))
    for (settings, [item]), weight, gradient in zip(work, weights, gradients, strict=True):
        [alone], [state], *_ = run(settings, [weight], [gradient], device)
        assert_same((item[0], item[2]), (alone, state))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_gradients_leave_everything_finite(device, dtype):
    weights, gradients = problem([4096], 4, dtype)
    gradients = [gradients[0].sign() * torch.finfo(dtype).max]
    settings = ct.MicroAdamSettings(m=2)
    assert_matches_reference(settings, weights, gradients, device)
    [weight], [state], non_finite, _ = run(settings, weights, gradients, device)
    assert non_finite == 0
    for tensor in weight, state["window_values"], state["error_lo"], state["error_hi"]:
        assert tensor.isfinite().all()


@pytest.mark.parametrize("decay", [0, 0.1])
def test_non_finite_weights_stay_so(device, dtype, decay):
    weights, gradients = problem([4096, 33], 2, dtype)
    weights = [with_non_finite(weight) for weight in weights]
    after, *_ = run(ct.MicroAdamSettings(weight_decay=decay), weights, gradients, device)
    for got, start in zip(after, weights, strict=True):
        assert_same((got.isnan(), got.isinf()), (start.isnan(), start.isinf()))


@pytest.mark.parametrize("alpha", [0, 0.25])
def test_all_back_ends_and_thread_counts_give_the_same_bits(device, dtype, alpha):
    settings = ct.MicroAdamSettings(lr=0.01, m=3, weight_decay=0.1, alpha=alpha)
    weights, gradients = problem([9 * 4096 + 5, 4096], 4, dtype, "heavy_tailed")
    with threads(1), ct.use_cpu_backend("baseline"):
        expected = run(settings, weights, gradients, "cpu")
    with threads(3):
        assert_same(run(settings, weights, gradients, device), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("quant_block_size", [64, 100000])
def test_a_full_gpu_gives_the_cpus_bits(dtype, quant_block_size):
    settings = ct.MicroAdamSettings(lr=0.01, quant_block_size=quant_block_size)
    weights, gradients = problem([6_000_001], 12, dtype, "heavy_tailed")
    assert_same(run(settings, weights, gradients, "cuda"), run(settings, weights, gradients, "cpu"))
