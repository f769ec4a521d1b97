"""The optimizers, where they go beyond the shared contract."""

import functools
import math

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from sparse_mfac import DenseMFAC, InverseFisher, SparseMFAC
from support import mfac_cases
from support.data import assert_same, distance, through_a_file
from support.optimizers import (
    assert_refused,
    assert_same_snapshot,
    make_model,
    random_gradients,
    snapshot,
    train,
)
from support.ranks import run_ranks

SHAPES = [(70, 61), (3,), (), (0,), (9, 500)]


@pytest.fixture(params=[DenseMFAC, SparseMFAC])
def make(request):
    return functools.partial(request.param, lr=0.5, m=5, damp=1e-6)


def zeros(shapes=SHAPES, **options):
    return [torch.nn.Parameter(torch.zeros(shape, **options)) for shape in shapes]


def fisher_like(optimizer, weights):
    group, flat = optimizer.param_groups[0], parameters_to_vector(weights)
    options = {"k_init": group.get("k_init"), "device": flat.device}
    return InverseFisher(len(flat), group["m"], group["damp"], **options)


def flat_gradient(weights):
    return parameters_to_vector(torch.zeros_like(w) if w.grad is None else w.grad for w in weights)


def test_groups_form_one_vector_and_follow_their_own_rules(make, real_device):
    weights = zeros(device=real_device)
    own = {"lr": 0.25, "weight_decay": 0.5, "momentum": 0.75}
    optimizer = make([{"params": weights[:2]}, {"params": weights[2:], **own}])
    fisher, cut = fisher_like(optimizer, weights), 70 * 61 + 3
    expected = parameters_to_vector(weights).detach().double()
    velocity = torch.zeros_like(expected[cut:])
    for step in range(12):
        random_gradients(weights, step)
        for group in optimizer.param_groups:
            group["damp"] = fisher.damp = 1e-6 if step < 8 else 1e3
        optimizer.step()
        update = fisher.precondition(flat_gradient(weights)).double()
        expected[:cut] -= 0.5 * update[:cut]
        expected[cut:] = 0.875 * expected[cut:] - 0.25 * velocity.lerp_(update[cut:], 0.25)
    assert distance(parameters_to_vector(weights), expected) < 1e-6


def test_a_missing_gradient_is_zeros_in_its_place_and_its_weight_stays(make, real_device):
    weights, twins = zeros(device=real_device), zeros(device=real_device)
    optimizer, twin = make(weights, weight_decay=0.1), make(twins, weight_decay=0.1)
    for step in range(8):
        random_gradients(weights, step)
        random_gradients(twins, step)
        if step >= 3:
            weights[0].grad = None
            twins[0].grad.zero_()
        optimizer.step()
        twin.step()
        if step == 2:
            stopped = weights[0].detach().clone()
    assert_same(weights, [stopped, *twins[1:]])


def test_a_step_without_any_gradient_changes_nothing(make):
    weights = zeros()
    optimizer = make(weights)
    random_gradients(weights)
    optimizer.step()
    optimizer.zero_grad()
    before = snapshot(optimizer)
    optimizer.step()
    assert_same_snapshot(snapshot(optimizer), before)


@pytest.mark.parametrize("joins_by", ["add_param_group", "unfreezing"])
def test_a_late_parameter_joins_the_same_matrix(make, joins_by):
    """The first tensor is one whole block, so that the selection is that of one vector."""
    shapes = [(4096,), (50, 7)]
    weights, twins = zeros(shapes), zeros(shapes)
    weights[1].requires_grad_(False)
    optimizer, twin = make(weights if joins_by == "unfreezing" else weights[:1]), make(twins)
    for step in range(10):
        if step == 4:
            assert optimizer.memory_usage()["window"] < twin.memory_usage()["window"]
            weights[1].requires_grad_()
            if joins_by == "add_param_group":
                optimizer.add_param_group({"params": weights[1]})
        if step == 7:
            saved = through_a_file(optimizer.state_dict())
            optimizer = make([{"params": group["params"]} for group in optimizer.param_groups])
            optimizer.load_state_dict(saved)
        for some, stepper in (weights, optimizer), (twins, twin):
            random_gradients(some[: 1 + (step >= 4)], step)
            stepper.step()
    assert distance(parameters_to_vector(weights), parameters_to_vector(twins)) < 1e-6


def test_groups_share_the_options_of_the_matrix(make):
    first, second, third = zeros(SHAPES[:3])
    with pytest.raises(ValueError, match="m must be the same in each, not 5 and 6"):
        make([{"params": first}, {"params": second, "m": 6}])
    optimizer = make([first])
    optimizer.param_groups[0]["damp"] = 0.5
    optimizer.add_param_group({"params": third})
    random_gradients([first, third])
    optimizer.step()
    optimizer.param_groups[1]["damp"] = 0.25
    with pytest.raises(ValueError, match=r"damp must be the same in each, not 0\.5 and 0\.25"):
        optimizer.step()
    for group in optimizer.param_groups:
        group.update(damp=0.5, m=6)
    with pytest.raises(ValueError, match="cannot change"):
        optimizer.step()


@pytest.mark.parametrize(
    "option",
    [{"damp": 0}, {"m": 0}, {"m": 2.5}, {"k_init": 0}, {"topk_block_size": 65537}, {"momentum": 1}],
)
def test_bad_options(option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name} must be .* not {value}"):
        SparseMFAC(zeros(), **option)


def test_a_window_that_cannot_fit_is_refused_with_its_size():
    weight = torch.nn.Parameter(torch.ones(1).expand(10**10))
    needed = 4 * 1024 * 10**10 + 2 * 8 * 1024**2
    with pytest.raises(ValueError, match=f"would need {needed:,} bytes.*lower m"):
        DenseMFAC([weight], m=1024)


@pytest.mark.parametrize(
    ("use_bf16", "per_parameter"), [(False, 0.06 * 256 + 4), (True, 0.04 * 256 + 2)]
)
def test_the_size_of_the_sparse_state(use_bf16, per_parameter):
    weights = zeros([(100 + n,) for n in range(500)])
    optimizer = SparseMFAC(weights, m=256, use_bf16=use_bf16)
    random_gradients(weights)
    optimizer.step()
    usage = optimizer.memory_usage()
    assert usage.pop("matrices") == 2 * 8 * 256**2
    assert 1 <= sum(usage.values()) / sum(map(len, weights)) / per_parameter < 1.03


def test_offsets_above_32767_reach_their_own_weights(device):
    [weight] = zeros([(70_000,)], device=device)
    weight.grad = torch.zeros_like(weight)
    weight.grad[[40_000, 65_535, 69_999]] = 1
    SparseMFAC([weight], m=3, k_init=1e-4, topk_block_size=65536).step()
    assert weight.nonzero().flatten().tolist() == [40_000, 65_535, 69_999]


def test_updates_below_a_bfloat16_step_count_on_average(real_device):
    def moved(dtype, **options):
        weight = torch.nn.Parameter(torch.ones(100_000, dtype=dtype, device=real_device))
        weight.grad = torch.full_like(weight, 2**-10)
        optimizer = DenseMFAC([weight], lr=0.02, m=2, **options)
        for _ in range(50):
            optimizer.step()
        return 1 - weight.double().mean().item()

    assert moved(torch.bfloat16) == pytest.approx(moved(torch.float32), rel=0.05)
    assert moved(torch.float32) > 0.005
    assert moved(torch.bfloat16, stochastic_rounding=False) == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("window_offsets", 5000, "out of range"),
        ("window_values", math.nan, "window_values holds a NaN"),
        ("error", math.inf, "error holds"),
        ("gram", math.nan, "gram holds"),
        ("factor", 0, "singular"),
        ("momentum_buffer", math.nan, "momentum_buffer holds"),
    ],
)
def test_impossible_values_in_a_checkpoint_are_refused(name, value, message):
    weights = zeros()
    optimizer = SparseMFAC(weights, m=3, momentum=0.5)
    random_gradients(weights)
    optimizer.step()
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0][name][0] = value
    assert_refused(optimizer, saved, message)
    assert_refused(DenseMFAC(weights, m=3), through_a_file(optimizer.state_dict()), "k_init")


def test_fsdp2_on_two_ranks(tmp_path):
    run_ranks(2, tmp_path, mfac_cases.sharded_cases)


@pytest.mark.parametrize("which", ["0.weight", "2.weight", "2.bias"])
def test_state_can_be_dropped_only_as_a_whole(which):
    model = make_model()
    train(model, optimizer := SparseMFAC(model.parameters(), m=4), range(2))
    del optimizer.state[model.get_parameter(which)]
    with pytest.raises(ValueError, match="all share one window"):
        optimizer.step()
    optimizer.state.clear()
    optimizer.step()
