"""The preconditioner in a training loop: options, scaling, clipping and precision."""

import functools
import math

import pytest
import torch
from torch import nn

import cuda_tools
from kfac_dist import KFACParamScheduler, KFACPreconditioner
from support.data import assert_same, distance, through_a_file
from support.kfac_cases import gradients_of
from support.kfac_loop import EVERY_STEP, factors, preconditioned, stepped
from support.optimizers import loss_of, make_model


@pytest.mark.parametrize("method", ["eigen", "inverse", "inverse_pi"])
def test_it_trains(real_device, dtype, method):
    model = make_model(dtype, real_device)
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    kfac, first = (
        KFACPreconditioner(model, optimizer=optimizer, compute_method=method, damping=0.1),
        loss_of(model, 0),
    )
    for step in range(200):
        stepped(model, kfac, [step])
        optimizer.step()
    assert loss_of(model, 200) < 0.1 * first
    assert factors(kfac).dtype == torch.float32


def test_a_forgotten_scaler_and_missing_gradients_are_errors():
    model, kfac = preconditioned()
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
    with torch.autocast("cpu"):
        scaler.scale(loss_of(model, 0)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(ValueError, match="pass it as grad_scaler"):
        kfac.step()
    scaler.update()
    model.zero_grad()
    with pytest.raises(RuntimeError, match="no layer has a gradient"):
        kfac.step()


@pytest.mark.parametrize(
    ("reduction", "scale"), [("mean", 1 / 12), ("undivided_mean", 1 / 4), ("sum", 1)]
)
def test_each_reduction_gives_its_own_objectives_fisher(reduction, scale):
    layer, x = nn.Linear(3, 2), torch.randn(12, 3)
    kfac = KFACPreconditioner(layer, loss_reduction=reduction, accumulation_steps=3, factor_decay=0)
    for part in x.chunk(3):
        (scale * layer(part).square().sum()).backward()
    kfac.step()
    g = 2 * layer(x).detach()
    assert distance(kfac.state_dict()["layers"][""]["G"], scale * g.T @ g) < 1e-6


@pytest.mark.parametrize("given", [None, 5, torch.tensor(5), lambda step: 5])
def test_loss_terms_are_the_last_layers_rows_even_if_it_is_skipped(given):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Flatten(), nn.Linear(8, 1)), torch.randn(7, 4, 3)
    kfac = KFACPreconditioner(model, skip_layers=["2"], factor_decay=0, loss_terms=given)
    model(x).sum().backward()
    kfac.step()
    g = model[2].weight.detach().view(4, 2)
    assert distance(kfac.state_dict()["layers"]["0"]["G"], (5 if given else 7) * 7 * g.T @ g) < 1e-6


def test_grad_scaler_with_autocast_and_an_overflow(real_device):
    scaler = torch.amp.GradScaler(real_device.type, init_scale=256)
    model, kfac = preconditioned(device=real_device, grad_scaler=scaler, damping=0.1)
    twin, plain = preconditioned(device=real_device, damping=0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for step, factor in (0, 1), (9, 1e30), (1, 1):
        optimizer.zero_grad()
        with torch.autocast(real_device.type, torch.float16):
            loss = loss_of(model, step) * factor
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        kfac.step()
        assert gradients_of(model).isfinite().all() == (factor == 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128
    assert distance(gradients_of(model), stepped(twin, plain, range(2))) < 1e-2
    assert distance(factors(kfac), factors(plain)) < 1e-3


def test_the_loss_scale_is_divided_out_before_squaring(real_device):
    (model, kfac), (twin, plain) = (
        preconditioned(device=real_device, grad_scaler=s) for s in (lambda: 2.0**90, None)
    )
    (loss_of(model, 0) * 2.0**90).backward()
    kfac.step()
    stepped(twin, plain, [0])
    assert_same(factors(kfac), factors(plain))


def test_without_a_scaler_an_overflow_is_reported():
    model, kfac = preconditioned()
    stepped(model, kfac, [0])
    before = factors(kfac)
    (loss_of(model, 1) * math.inf).backward()
    with pytest.warns(cuda_tools.NonFiniteGradientWarning, match="^1 observations"):
        kfac.step()
    assert_same(factors(kfac), before)


def test_a_rate_may_be_a_tensor(real_device):
    def clipped(lr):
        model = make_model(device=real_device)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        return stepped(model, KFACPreconditioner(model, optimizer=optimizer), [0])

    assert_same(clipped(torch.tensor([0.5], device=real_device)), clipped(0.5))


def test_clipping_follows_each_groups_rate():
    (twin, unclipped), model = preconditioned(kl_clip=None), make_model()
    optimizer = torch.optim.SGD(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 2}], 1
    )
    kfac = KFACPreconditioner(model, optimizer=optimizer, **EVERY_STEP)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    raw = make_model()
    loss_of(raw, 0).backward()
    free = stepped(twin, unclipped, [0])
    q = sum(lr**2 * gradients_of(twin[i]) @ gradients_of(raw[i]) for i, lr in ((0, 0.5), (2, 1)))
    assert distance(stepped(model, kfac, [0]), free * (1e-3 / q).sqrt()) < 1e-5


def test_the_scheduler():
    _, kfac = preconditioned(damping=1, factor_update_steps=3, inv_update_steps=30)
    make = functools.partial(KFACParamScheduler, kfac, 0.5, [1, 3], 0.25, [2])
    scheduler, seen = make(), []
    for _ in range(4):
        seen.append(
            [
                kfac.param_groups[0][key]
                for key in ("damping", "factor_update_steps", "inv_update_steps")
            ]
        )
        scheduler.step()
    assert seen == [[1, 3, 30], [0.5, 3, 30], [0.5, 1, 7], [0.25, 1, 7]]
    make(start_epoch=9).load_state_dict(through_a_file(scheduler.state_dict()))
    assert kfac.param_groups[0]["damping"] == 0.25
    with pytest.raises(ValueError, match="damping is a function"):
        KFACParamScheduler(preconditioned(damping=lambda step: 1)[1], 0.5, [1])


@pytest.mark.parametrize(
    "option",
    [
        {"damping": 0},
        {"inv_update_steps": 0},
        {"factor_decay": 1.5},
        {"convention": "x"},
        {"inv_dtype": torch.half},
        {"diag_blocks": 0},
    ],
)
def test_bad_options(option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name} must be .* not '?{value}"):
        preconditioned(**option)


def test_models_that_cannot_work_are_refused():
    vast = nn.Linear(1, 1, bias=False)
    vast.weight = nn.Parameter(torch.ones(1, 1).expand(10**6, 10**6))
    assert "(diagonal)" in KFACPreconditioner(vast).summary()
    for model, message in [
        (vast, r"would need [\d,]+ bytes.*max_factor_size"),
        (nn.LayerNorm(3), "no layer to precondition"),
        (nn.LazyLinear(3), "no shape yet"),
    ]:
        with pytest.raises(ValueError, match=message):
            KFACPreconditioner(model, max_factor_size=10**6)


@pytest.mark.gpu
def test_only_decompositions_wait_for_the_device():
    model, kfac = preconditioned(device="cuda", inv_update_steps=9)
    stepped(model, kfac, range(2))
    x = torch.randn(32, 67, device="cuda")
    torch.cuda._sleep(10**9)
    still_running = torch.cuda.current_stream().record_event()
    model(x).sum().backward()
    kfac.step()
    assert not still_running.query()


def test_factors_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(cuda_tools.checks, "device_memory", lambda device: 100_000)
    with pytest.raises(ValueError, match=r"bytes of state on cpu.*lower max_factor_size"):
        preconditioned()
    assert preconditioned(max_factor_size=16)
