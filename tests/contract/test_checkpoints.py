"""Checkpoints resume bit for bit, or are refused whole."""

import copy

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp_state

from support.data import assert_same, through_a_file
from support.optimizers import assert_refused, assert_same_snapshot, make_model, snapshot, train


def trained(make, steps, dtype=torch.float32, device="cpu"):
    model = make_model(dtype, device)
    optimizer = make(model.parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize("stop", [1, 6])
def test_a_resumed_run_is_bit_identical(make, real_device, dtype, stop):
    model, optimizer = trained(make, stop, dtype, real_device)
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    resumed_model = make_model(dtype, real_device)
    resumed_model.load_state_dict(weights)
    resumed = make(resumed_model.parameters(), lr=123.0)
    with torch.inference_mode(stop == 1):
        resumed.load_state_dict(saved)
    train(model, optimizer, range(stop, 12))
    train(resumed_model, resumed, range(stop, 12))
    assert_same_snapshot(snapshot(resumed), snapshot(optimizer))


def test_a_checkpoint_from_before_the_first_step_resets_the_state(make):
    _, optimizer = trained(make, 2)
    optimizer.load_state_dict(through_a_file(make(make_model().parameters()).state_dict()))
    assert not optimizer.state


def test_loading_copies(make):
    model, optimizer = trained(make, 2)
    saved = through_a_file(optimizer.state_dict())
    before = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(2))
    assert_same(saved["state"], before["state"])


def test_hooks_see_the_whole_state(make):
    _, optimizer = trained(make, 2)
    saved, seen = optimizer.state_dict(), []
    optimizer.register_load_state_dict_pre_hook(lambda _, loaded: seen.append(len(loaded["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loader: seen.append(len(loader.state)))
    optimizer.load_state_dict(saved)
    assert seen == [4, 4]


@pytest.mark.parametrize("flatten", [False, True])
def test_pytorchs_state_dict_helpers(make, flatten):
    model, optimizer = trained(make, 3)
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved = through_a_file(dcp_state.get_optimizer_state_dict(model, optimizer, options=options))
    model.zero_grad()
    resumed = make(model.parameters())
    dcp_state.set_optimizer_state_dict(model, resumed, saved, options=options)
    assert_same_snapshot(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(format_version=99), "version 99.*upgrade"),
        (lambda saved: saved["param_groups"][0].update(lr=float("nan")), "lr must be"),
        (
            lambda saved: saved["param_groups"][0]["params"].pop(),
            r"hold \[3\] parameters, not \[4\]",
        ),
        (lambda saved: saved["state"][3].update(step=-1), "step must be"),
        (lambda saved: saved["state"][3].update(extra=1), "would drop.*extra"),
        (lambda saved: saved["state"].update({9: {}}), "in no group"),
        (lambda saved: saved.pop("state"), "lacks 'state'"),
    ],
)
def test_a_damaged_checkpoint_is_refused(make, damage, message):
    saved = through_a_file(trained(make, 5)[1].state_dict())
    damage(saved)
    assert_refused(trained(make, 2)[1], saved, message)


@pytest.mark.parametrize("damage", [lambda t: t[:-1], lambda t: t.long(), lambda t: None])
def test_each_damaged_tensor_is_named(make, real_device, damage):
    _, optimizer = trained(make, 2, device=real_device)
    names = [name for name, v in optimizer.state_dict()["state"][0].items() if torch.is_tensor(v)]
    assert names
    for name in names:
        saved = through_a_file(optimizer.state_dict())
        saved["state"][0][name] = damage(saved["state"][0][name])
        assert_refused(optimizer, saved, f"parameter 0: {name} does not fit")


def test_a_checkpoint_of_another_shape_with_as_many_elements_is_refused(make):
    model, optimizer = trained(make, 2)
    others = [torch.nn.Parameter(weight.detach().t()) for weight in model.parameters()]
    assert_refused(make(others), optimizer.state_dict(), "size0 is 131 there and 67 here")


def test_another_optimizers_checkpoint_is_refused(make):
    saved = trained(torch.optim.Adadelta, 1)[1].state_dict()
    assert_refused(trained(make, 1)[1], saved, "another kind of optimizer")
