"""Stepping inside the backward pass."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from micro_adam import AdamW8bit, step_in_backward
from support.data import through_a_file
from support.optimizers import (
    PER_PARAMETER,
    assert_same_snapshot,
    loss_of,
    make_model,
    snapshot,
    train,
)


def grouped(name, model):
    return PER_PARAMETER[name](
        [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    )


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("name", PER_PARAMETER)
def test_it_equals_ordinary_steps_with_one_scheduler_and_one_checkpoint(real_device, name):
    results = []
    for inside in (False, True):
        model = make_model(torch.bfloat16, real_device)
        optimizer = grouped(name, model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if inside:
            step_in_backward(optimizer)
        for step in range(6):
            loss_of(model, step).backward()
            if not inside:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(snapshot(optimizer))
    assert_same_snapshot(*results)


def test_a_gradient_is_freed_before_the_earlier_layers_run():
    model, seen = make_model(), []
    step_in_backward(AdamW8bit(model.parameters()))
    model[0].weight.register_hook(lambda _: seen.append(model[2].weight.grad))
    loss_of(model, 0).backward()
    assert seen == [None]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_accumulation_and_weights_that_are_used_twice():
    model, twin = make_model(), make_model()
    optimizer, ordinary = grouped("GaLoreAdamW", model), grouped("GaLoreAdamW", twin)
    stepping = step_in_backward(optimizer)
    for step in range(5):
        with stepping.accumulate():
            loss_of(model, step).backward()
        (loss_of(model, 10) + loss_of(model, 11)).backward()
        loss_of(twin, step).backward()
        (loss_of(twin, 10) + loss_of(twin, 11)).backward()
        ordinary.step()
        ordinary.zero_grad()
    assert_same_snapshot(snapshot(optimizer), snapshot(ordinary))


def test_an_unchanged_loop_steps_once_before_and_after_removal():
    model, twin = make_model(), make_model()
    optimizer, ordinary = AdamW8bit(model.parameters()), AdamW8bit(twin.parameters())
    with step_in_backward(optimizer):
        train(model, optimizer, range(3))
    train(model, optimizer, range(3, 5))
    train(twin, ordinary, range(5))
    assert model[0].weight.grad is not None
    assert_same_snapshot(snapshot(optimizer), snapshot(ordinary))


def test_a_sum_is_applied_though_the_last_pass_skips_its_weight():
    first, last = (torch.nn.Parameter(torch.zeros(3)) for _ in range(2))
    stepping = step_in_backward(AdamW8bit([first, last]))
    with stepping.accumulate():
        first.sum().backward()
    last.sum().backward()
    assert first.grad is None
    assert first.equal(last)


def test_reentrant_checkpointing_steps_once_or_says_why_not(real_device):
    layer = torch.nn.Linear(3, 3, device=real_device)
    step_in_backward(optimizer := AdamW8bit(layer.parameters()))

    def backward(uses):
        x = torch.ones(3, device=real_device, requires_grad=True)
        for _ in range(uses):
            x = checkpoint(layer, x, use_reentrant=True)
        x.sum().backward()

    backward(1), backward(1)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        backward(2)
    backward(1)
    assert optimizer.state[layer.bias]["step"] == 4


def test_the_optimizer_lives_as_long_as_the_model_and_stays_out_of_its_pickle():
    model = make_model()
    step_in_backward(optimizer := AdamW8bit(model.parameters()))
    loss_of(model, 0).backward()
    step_in_backward(AdamW8bit(through_a_file([*model.parameters()])))
    reference = weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert reference() is None


def test_what_cannot_work_is_refused():
    optimizer = AdamW8bit(make_model().parameters())
    with pytest.raises(ValueError, match="global norm"):
        step_in_backward(optimizer, max_grad_norm=1.0)
    with pytest.raises(TypeError, match="not AdamW"):
        step_in_backward(torch.optim.AdamW(make_model().parameters()))
    with step_in_backward(optimizer), pytest.raises(ValueError, match="already"):
        step_in_backward(AdamW8bit(optimizer.param_groups[0]["params"]))
    step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(optimizer.param_groups[0]["params"][0], torch.zeros(1))
