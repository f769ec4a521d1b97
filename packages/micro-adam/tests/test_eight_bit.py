"""What is particular to the 8-bit optimizers."""

import copy

import pytest
import torch

import cuda_tools
import micro_adam as ma
from support.data import assert_same
from support.optimizers import PER_PARAMETER, make_model, random_gradients, step_all, train

TWINS = [
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.6), "eps": 1e-2, "weight_decay": 0.3, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.3}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.3}),
    ("SGD", {"momentum": 0.9, "dampening": 0.4}),
    ("SGD", {"momentum": 0.7, "nesterov": True}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-2, "weight_decay": 0.3}),
    ("RMSprop", {"momentum": 0.8}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.8}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 3, "eps": 0.1, "weight_decay": 0.3}),
]
each_twin = pytest.mark.parametrize(("name", "options"), TWINS, ids=str)
RETURNING = [name for name in PER_PARAMETER if name != "MicroAdam"]


def pair(name, options, device, **own):
    weights = [torch.nn.Parameter(torch.linspace(-1, 1, 5001, device=device)) for _ in range(2)]
    ours = getattr(ma, f"{name}8bit")(weights[:1], lr=0.01, **options, **own)
    return weights, ours, getattr(torch.optim, name)(weights[1:], lr=0.01, **options)


@each_twin
def test_float32_state_equals_the_twin_in_pytorch(real_device, name, options):
    weights, *optimizers = pair(name, options, real_device, state_bits=32)
    step_all(optimizers, range(20))
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-6)


@each_twin
def test_eight_bit_state_stays_within_three_percent_of_the_twin(real_device, name, options):
    weights, *optimizers = pair(name, options, real_device)
    start = weights[0].detach().clone()
    step_all(optimizers, range(20))
    assert 0 < (weights[0] - weights[1]).norm() < 0.03 * (weights[1] - start).norm()


@each_twin
def test_a_run_of_the_twin_can_be_taken_over(real_device, name, options):
    weights, ours, theirs = pair(name, options, real_device, state_bits=32)
    theirs.param_groups[0]["lr"] = 0.02
    step_all([theirs], range(5))
    weights[0].data.copy_(weights[1])
    ours.load_state_dict(theirs.state_dict())
    step_all([ours, theirs], range(5, 10))
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-6)


def test_imported_state_is_coded(real_device):
    weights, ours, theirs = pair("AdamW", {}, real_device)
    step_all([theirs], range(5))
    ours.load_state_dict(theirs.state_dict())
    state = ours.state[weights[0]]
    assert (state["step"], state["exp_avg"].dtype) == (5, torch.int8)
    for name in ("exp_avg", "exp_avg_sq"):
        expected = theirs.state[weights[1]][name]
        assert (cuda_tools.read_rule_state(state, name) - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda w: torch.optim.AdamW([w], maximize=True), "maximize"),
        (lambda w: torch.optim.Adam([w], weight_decay=0.1), "load it into Adam8bit"),
        (lambda w: torch.optim.RMSprop([w]), "another kind of optimizer"),
        (lambda w: torch.optim.AdamW([torch.nn.Parameter(w.detach().view(3, -1))]), "shape"),
    ],
)
def test_foreign_state_that_does_not_fit_is_refused(source, message):
    weights, ours, _ = pair("AdamW", {}, "cpu")
    theirs = source(weights[1])
    step_all([theirs], [0])
    with pytest.raises(cuda_tools.CheckpointError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert not ours.state


@pytest.mark.parametrize(("make", "limit"), [(ma.AdamW8bit, 2.04), (ma.Lion8bit, 1.02)])
def test_state_size_with_a_tail(make, limit):
    weight = torch.nn.Parameter(torch.zeros(1001, 999))
    optimizer = make([weight])
    step_all([optimizer], [0])
    assert sum(optimizer.memory_usage().values()) <= limit * weight.numel()


def test_small_tensors_and_chosen_groups_keep_float32_state():
    weights = [torch.nn.Parameter(torch.zeros(n)) for n in (4095, 4096, 4096)]
    optimizer = ma.Lion8bit([{"params": weights[:2]}, {"params": weights[2:], "state_bits": 32}])
    random_gradients(weights)
    optimizer.step()
    dtypes = [optimizer.state[weight]["exp_avg"].dtype for weight in weights]
    assert dtypes == [torch.float32, torch.int8, torch.float32]


@pytest.mark.parametrize("make", [ma.Lion8bit, ma.Adam8bit, ma.RMSprop8bit])
def test_elements_without_a_gradient_stay(device, make):
    weight = torch.nn.Parameter(torch.ones(4096, 2, device=device))
    optimizer = make([weight])
    for step in range(5):
        random_gradients([weight], step)
        weight.grad[:, 1] = 0
        optimizer.step()
    assert (weight[:, 1] == 1).all()
    assert (weight[:, 0] != 1).all()


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.99, 0.999)])
def test_a_weight_comes_to_rest_when_its_gradient_stops(betas):
    """Its neighbours keep the block's scale up, so its momentum must decay through small codes."""
    weight = torch.nn.Parameter(torch.zeros(16, 256))
    optimizer = ma.Adam8bit([weight], betas=betas)
    for step in range(2500):
        weight.grad = torch.randn_like(weight)
        weight.grad[:, :64] *= step < 100
        before = weight[:, :64].clone()
        optimizer.step()
    assert_same(weight[:, :64], before)


def test_the_second_moment_follows_small_changes():
    """Each step moves it by a tenth of a code's spacing, which nearest rounding would discard."""
    weight = torch.nn.Parameter(torch.zeros(64, 256))
    optimizer = ma.Adam8bit([weight])
    weight.grad = torch.full_like(weight, 0.5)
    weight.grad[:, 0] = 1
    for step in range(1500):
        weight.grad[:, 1:] *= step < 500
        optimizer.step()
    second = cuda_tools.read_rule_state(optimizer.state[weight], "exp_avg_sq").view(64, 256)
    assert second[:, 1:].mean().item() == pytest.approx(
        0.25 * (1 - 0.999**500) * 0.999**1000, rel=0.02
    )


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (ma.SGD8bit, {}, "momentum must be positive"),
        (ma.SGD8bit, {"momentum": 0.9, "nesterov": True, "dampening": 0.1}, "dampening must be 0"),
        (ma.RMSprop8bit, {"alpha": 1}, "alpha must be"),
        (ma.AdamW8bit, {"state_bits": 4}, "state_bits must be 8 or 32, not 4"),
        (ma.Lion8bit, {"betas": (0.9, 2)}, "betas"),
    ],
)
def test_bad_options(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(make_model().parameters(), **options)


@pytest.mark.parametrize("option", ["optim_bits", "is_paged", "percentile_clipping"])
def test_options_that_do_not_exist_are_not_swallowed(option):
    for make in ma.AdamW8bit, ma.GaLoreAdamW8bit:
        with pytest.raises(TypeError, match=option):
            make(make_model().parameters(), **{option: 1})


def test_a_checkpoint_of_another_storage_or_with_impossible_values_is_refused():
    model = make_model()
    optimizer = ma.AdamW8bit(model.parameters())
    train(model, optimizer, [0])
    with pytest.raises(cuda_tools.CheckpointError, match="state_bits is 8 there and 32 here"):
        ma.AdamW8bit(model.parameters(), state_bits=32).load_state_dict(optimizer.state_dict())
    for key, name, value in (
        (0, "exp_avg_scales", torch.nan),
        (0, "exp_avg_scales", -1),
        (1, "exp_avg_sq", -1),
    ):
        saved = copy.deepcopy(optimizer.state_dict())
        saved["state"][key][name][0] = value
        with pytest.raises(cuda_tools.CheckpointError, match="holds a"):
            optimizer.load_state_dict(saved)


class TestReturnedUpdates:
    @pytest.mark.parametrize("name", RETURNING)
    def test_the_change_is_written_and_not_applied(self, real_device, name):
        weights = list(make_model(device=real_device).parameters())
        start = copy.deepcopy(weights)
        zeros = [torch.nn.Parameter(torch.zeros_like(weight)) for weight in weights]
        returning = PER_PARAMETER[name](weights, weight_decay=0.5)
        applying = PER_PARAMETER[name](zeros, weight_decay=0)
        buffers = {weight: torch.full_like(weight, torch.nan) for weight in weights}
        for step in range(3):
            for parameters in weights, zeros:
                random_gradients(parameters, step)
            for zero in zeros:
                zero.data.zero_()
            returning.step(return_updates=buffers)
            applying.step()
            assert_same(list(buffers.values()), zeros)
        assert_same(weights, start)
        assert_same(returning.state_dict()["state"], applying.state_dict()["state"])

    def test_other_parameters_step_and_one_without_a_gradient_gets_zeros(self):
        returned, idle, stepped = weights = [torch.nn.Parameter(torch.ones(5)) for _ in range(3)]
        random_gradients([returned, stepped])
        buffers = {returned: returned.grad, idle: torch.ones(5, dtype=torch.bfloat16)}
        expected = -0.5 * returned.grad.sign()
        ma.Lion8bit(weights, lr=0.5).step(return_updates=buffers)
        assert_same(returned.grad, expected)
        assert not buffers[idle].any()
        assert [bool((weight == 1).all()) for weight in weights] == [True, True, False]

    def test_bad_buffers_change_nothing(self):
        weight, stranger = torch.nn.Parameter(torch.ones(5)), torch.nn.Parameter(torch.ones(5))
        optimizer = ma.AdamW8bit([weight])
        random_gradients([weight])
        with pytest.raises(ValueError, match="not a parameter of this optimizer"):
            optimizer.step(return_updates={stranger: torch.ones(5)})
        with pytest.raises(ValueError, match=r"shape \[4\] on cpu"):
            optimizer.step(return_updates={weight: torch.ones(4)})
        assert not optimizer.state
