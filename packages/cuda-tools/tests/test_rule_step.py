import random

import pytest
import torch

import cuda_tools as ct
from cuda_tools import rules
from support.data import DTYPES, LAYOUTS, PATTERNS, assert_same, reference, with_non_finite

RULES = [
    rules.Descent(),
    rules.Adam(),
    rules.Adam((0.5, 0.9), eps=0, amsgrad=True, eps_first=True),
    rules.Momentum(0.9, dampening=0.1),
    rules.Momentum(0.8, nesterov=True),
    rules.RMSprop(),
    rules.RMSprop(centered=True, eps=0),
    rules.RMSprop(momentum=0.5),
    rules.RMSprop(centered=True, momentum=0.5),
    rules.Adagrad(lr_decay=0.1, initial_accumulator_value=0.3),
    rules.Lion(),
]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.kernel)
each_storage = pytest.mark.parametrize("coded", [True, False], ids=["8bit", "32bit"])


def run(jobs, device, layouts=("contiguous",) * 2):
    """Each job is (settings, coded, weight, a gradient for each step). All share each call."""
    weights = [LAYOUTS[layouts[0]](job[2].to(device)) for job in jobs]
    specs = [ct.rule_state_specs(s.rule, len(w), coded=coded) for s, coded, w, _ in jobs]
    states = [ct.allocate_state(spec, device) for spec in specs]
    non_finite = torch.zeros((), dtype=torch.int64, device=device)
    for step in range(len(jobs[0][3])):
        groups = []
        for stream, (job, weight, state) in enumerate(zip(jobs, weights, states, strict=True)):
            gradient = LAYOUTS[layouts[1]](job[3][step].to(device)).reshape(weight.shape)
            groups.append((job[0], [(weight, gradient, state, stream)]))
        ct.rule_step(groups, non_finite)
    return weights, states, non_finite


def assert_matches_reference(jobs, device, *layouts):
    with reference():
        expected = run(jobs, "cpu", *layouts)
    assert_same(run(jobs, device, *layouts), expected)
    return expected


@each_rule
@each_storage
def test_each_rule_on_awkward_gradients(device, rule, coded):
    settings = ct.RuleSettings(rule, lr=0.01, decay=0.99)
    jobs = [
        (settings, coded, torch.randn(600), torch.stack([pattern(600) for _ in range(3)]))
        for pattern in PATTERNS.values()
    ]
    assert_matches_reference(jobs, device)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(device, seed):
    draw = random.Random(seed)

    def job():
        settings = ct.RuleSettings(
            draw.choice(RULES),
            lr=0.01,
            decay=draw.choice([1, 0.9]),
            penalty=draw.choice([0, 0.1]),
            overwrite=draw.random() < 0.2,
            stochastic_rounding=draw.random() < 0.6,
            seed=draw.getrandbits(64),
        )
        length = draw.choice([1, 256, 8192, draw.randint(1, 20000)])
        gradients = PATTERNS["heavy_tailed"](3 * length).view(3, length).to(draw.choice(DTYPES))
        weight = torch.randn(length).to(draw.choice(DTYPES))
        if draw.random() < 0.3:
            weight, gradients = with_non_finite(weight), with_non_finite(gradients)
        return settings, draw.random() < 0.7, weight, gradients

    layouts = [draw.choice(["contiguous", "contiguous", *LAYOUTS]) for _ in range(2)]
    assert_matches_reference([job() for _ in range(4)], device, layouts)


def test_more_tensors_than_one_launch_holds(device):
    settings = ct.RuleSettings(rules.Adam(), lr=0.01)
    jobs = [(settings, n % 5 > 0, torch.randn(n), torch.randn(2, n)) for n in range(200)]
    assert_matches_reference(jobs, device)


@each_rule
@each_storage
def test_huge_gradients_leave_everything_finite(device, rule, coded):
    job = ct.RuleSettings(rule, lr=0.01), coded, torch.randn(300), torch.randn(3, 300).sign() * 3e38
    [weight], [state], non_finite = assert_matches_reference([job], device)
    assert non_finite == 0
    assert all(torch.as_tensor(value).isfinite().all() for value in (weight, *state.values()))


@pytest.mark.parametrize("rule", [rules.Adam(), rules.Momentum()], ids=lambda rule: rule.kernel)
@pytest.mark.parametrize("bits", [0x5D800000, 0x5D800001, 0x7F800001, -1, -0x800000], ids=hex)
def test_one_gradient_at_the_limit_or_beyond(device, rule, bits):
    gradients = torch.randn(2, 8192 + 300)
    gradients.view(torch.int32)[:, [8191, -1]] = bits
    job = ct.RuleSettings(rule, lr=0.01), True, torch.randn(8192 + 300), gradients
    assert_matches_reference([job], device)


@each_storage
def test_the_change_can_replace_the_gradient(device, coded):
    settings = ct.RuleSettings(rules.Adam(), lr=0.5, overwrite=True)
    gradient = torch.randn(5000)
    gradient[3000] = torch.inf
    [expected], *_ = run([(settings, coded, gradient * torch.nan, gradient[None])], device)
    both, non_finite = gradient.to(device), torch.tensor(0, device=device)
    state = ct.allocate_state(ct.rule_state_specs(settings.rule, 5000, coded=coded), device)
    ct.rule_step([(settings, [(both, both, state, 0)])], non_finite)
    assert_same(both, expected)
    assert both.isfinite().all()
    assert non_finite == 1


@pytest.mark.parametrize("part", ["exp_avg", "exp_avg_sq", "exp_avg_scales"])
@pytest.mark.parametrize("damage", [lambda t: t[:-1], lambda t: t.short(), lambda t: t.tolist()])
def test_damaged_state_changes_nothing(real_device, part, damage):
    settings = ct.RuleSettings(rules.Adam(), lr=0.5)
    weights, gradient = torch.zeros(2, 600, device=real_device), torch.ones(600, device=real_device)
    specs = ct.rule_state_specs(settings.rule, 600, coded=True)
    states = [ct.allocate_state(specs, real_device) for _ in weights]
    states[1][part] = damage(states[1][part])
    items = [(weight, gradient, state, 0) for weight, state in zip(weights, states, strict=True)]
    with pytest.raises((TypeError, ValueError), match=f"{part} must"):
        ct.rule_step([(settings, items)], gradient.new_zeros((), dtype=torch.int64))
    assert not weights.any()


@pytest.mark.gpu
def test_a_full_gpu_gives_the_cpus_bits(dtype):
    length = 6_000_001
    gradients = PATTERNS["heavy_tailed"](8 * length).view(8, length).to(dtype)
    jobs = [
        (ct.RuleSettings(rules.Adam(), lr=0.01), True, torch.randn(length).to(dtype), gradients)
    ]
    assert_same(run(jobs, "cuda"), run(jobs, "cpu"))


@pytest.mark.parametrize(("clamp", "expected"), [(True, 2.0**60), (False, 2.0**100)])
def test_clamping_is_optional(device, clamp, expected):
    weight, counter = torch.zeros(3, device=device), torch.tensor(0, device=device)
    gradient = weight.new_tensor([-(2.0**100), 2.0**100, torch.inf])
    settings = ct.RuleSettings(ct.rules.Descent(), lr=1, clamp=clamp)
    ct.rule_step([(settings, [(weight, gradient, {"step": 0}, 0)])], counter)
    assert (weight.tolist(), counter) == ([expected, -expected, 0], 1)
