"""The preconditioner in a training loop: scaling, precision, failures and checkpoints."""

import copy
import functools
import math
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import cuda_tools
from kfac_dist import DecompositionWarning, KFACParamScheduler, KFACPreconditioner, batching
from support.data import assert_same, distance, through_a_file
from support.kfac_cases import METHODS, Training, gradients_of
from support.optimizers import loss_of, make_model

EVERY_STEP = {"factor_update_steps": 1, "inv_update_steps": 1, "factor_decay": 0.5}


def preconditioned(dtype=torch.float32, device="cpu", **options):
    model = make_model(dtype, device)
    return model, KFACPreconditioner(model, **EVERY_STEP | options)


def factors(kfac):
    layers = kfac.state_dict()["layers"].values()
    return torch.cat([layer[name].flatten() for layer in layers for name in "AG"])


def stepped(model, kfac, steps):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        kfac.step()
    return gradients_of(model)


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


def test_heads_that_take_turns_are_all_observed_also_after_a_restart():
    def run(steps, saved=None):
        torch.manual_seed(0)
        heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))
        kfac = KFACPreconditioner(heads, factor_update_steps=2, inv_update_steps=6)
        if saved:
            kfac.load_state_dict(through_a_file(saved))
        for step in steps:
            heads.zero_grad()
            heads[step % 2](torch.arange(4.0) * step / 9).square().sum().backward()
            kfac.step()
        return kfac.state_dict()

    early, late = run(range(41)), run(range(90))
    assert_same(run(range(41, 90), early)["layers"], late["layers"])
    for name in "01":
        assert early["layers"][name]["seen"]
        assert not early["layers"][name]["A"].equal(late["layers"][name]["A"])


def test_a_graph_that_was_compiled_without_hooks_is_not_reused():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x).sin()

    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        for model in Wrapper(), Wrapper():
            compiled = torch.compile(model, backend="eager")
            compiled(torch.ones(4))
            kfac = KFACPreconditioner(compiled)
            compiled(torch.ones(4)).sum().backward()
            kfac.step()
            assert kfac.state_dict()["layers"]["layer"]["seen"]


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


def test_pruned_and_parametrized_layers_are_left_as_they_are():
    model = nn.Sequential(*(nn.Linear(30, 30) for _ in range(3)))
    prune.l1_unstructured(model[0], "bias", 0.5)
    nn.utils.parametrizations.spectral_norm(model[1])
    before = copy.deepcopy(model.state_dict())
    assert KFACPreconditioner(model).state_dict()["layers"].keys() == {"2"}
    assert_same(model.state_dict(), before)


def test_a_frozen_bias_inference_inputs_and_functorch_do_no_harm():
    layer = nn.Linear(4, 4)
    kfac = KFACPreconditioner(layer)
    layer.bias.requires_grad_(False)
    torch.func.vmap(torch.func.jacrev(layer))(torch.ones(3, 4))
    with torch.inference_mode():
        x = torch.randn(8, 4)
    with torch.autocast("cpu"):
        layer(x).square().mean().backward()
    raw = layer.weight.grad.clone()
    kfac.step()
    assert torch.cosine_similarity(layer.weight.grad.flatten(), raw.flatten(), 0) > 0
    assert distance(layer.weight.grad, raw) > 0.01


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


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_rows_that_get_a_gradient_count(real_device, reentrant):
    (model, kfac), (twin, plain) = (preconditioned(device=real_device) for _ in range(2))
    x = torch.randn(300, 67, device=real_device, requires_grad=True)
    model(x + 5).sum().backward()
    model.zero_grad()
    kfac.reset_batch()
    with torch.no_grad():
        model(x + 1)
    model(x + 2)
    checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
    twin(x).square().mean().backward()
    kfac.step()
    plain.step()
    assert_same(factors(kfac), factors(plain))
    assert_same(gradients_of(model), gradients_of(twin))


def test_checkpointed_activations_are_not_held():
    model, _kfac = preconditioned()
    hidden = []
    model[1].register_forward_hook(
        lambda *call: hidden.append(weakref.ref(call[2].untyped_storage()))
    )
    loss = checkpoint(model, torch.randn(300, 67), use_reentrant=False).sum()
    assert loss.requires_grad
    assert hidden[0]() is None


def test_an_input_that_changes_after_its_use_under_autocast():
    layer, x = nn.Linear(30, 30, bias=False), torch.randn(2, 30)
    kfac, before = KFACPreconditioner(layer, factor_decay=0), x.clone()
    with torch.autocast("cpu"):
        x += layer(x)
        x.sum().backward()
        kfac.step()
    assert distance(kfac.state_dict()["layers"][""]["A"], before.T @ before / 2) < 1e-6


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


@pytest.mark.parametrize(("convention", "at_once"), [("fisher", True), ("kfac-pytorch", False)])
def test_a_change_of_damping(convention, at_once):
    options = {"convention": convention, "inv_update_steps": 5, "kl_clip": None}
    changed = stepped(*preconditioned(damping=lambda step: 1 + step, **options), range(2))
    assert_same(changed, stepped(*preconditioned(damping=2 if at_once else 1, **options), range(2)))


def test_a_shared_input_is_summed_and_decomposed_once():
    run = Training(micro=1)
    with (
        mock.patch.object(cuda_tools, "add_patch_gram", wraps=cuda_tools.add_patch_gram) as summed,
        mock.patch.object(cuda_tools, "eigh", wraps=cuda_tools.eigh) as decomposed,
    ):
        run.run([0])
    # Six layers run, one has two groups, and the embedding's A is diagonal.
    assert summed.call_count == 2 * 6 - 2
    assert sum(len(call.args[0]) for call in decomposed.call_args_list) == 2 * 7 - 2
    assert "9 (as gate)" in run.kfac.summary()
    x = torch.randn(4, 8).double()
    run.model.zero_grad()
    (run.model.gate(x) + run.model.up(2 * x)).sum().backward()
    run.kfac.param_groups[0]["inv_update_steps"] = 1
    run.kfac.step()
    assert "(as gate)" not in run.kfac.summary()


@pytest.mark.parametrize("method", ["eigen", "inverse", "inverse_pi"])
@pytest.mark.parametrize("options", [{}, {"max_factor_size": 8}, {"diag_blocks": 2}], ids=str)
def test_layers_of_one_form_get_what_each_would_alone(real_device, method, options):
    def run():
        torch.manual_seed(0)
        layers = [nn.Conv1d(6, 6, 3, padding=1, groups=1 + n % 2) for n in range(6)]
        model = nn.Sequential(*layers).to(real_device, torch.float64)
        kfac = KFACPreconditioner(model, compute_method=method, inv_dtype=torch.float64, **options)
        model(torch.randn(9, 6, 5).to(real_device, torch.float64)).square().mean().backward()
        kfac.step()
        return gradients_of(model)

    with mock.patch.object(batching, "is_small", return_value=False):
        alone = run()
    assert distance(run(), alone) < 1e-12


def test_a_factor_that_needs_more_damping_does_not_pass_that_on(real_device):
    def last_gradient(first_factor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(real_device)
        kfac = KFACPreconditioner(model, compute_method="inverse", damping=1e-4, kl_clip=None)
        saved = kfac.state_dict() | {"steps": 1}
        saved["layers"]["0"] |= {"A": first_factor, "seen": True}
        saved["layers"]["1"]["seen"] = True
        kfac.load_state_dict(saved)
        model(torch.randn(9, 4).to(real_device)).sum().backward()
        kfac.step()
        return gradients_of(model[1])

    indefinite = torch.diag(torch.tensor([1, 1, 1, 1, -1e-3]))
    assert distance(last_gradient(indefinite), last_gradient(torch.eye(5))) < 1e-5


def test_dead_units_and_a_singular_factor():
    for method in "eigen", "inverse":
        layer = nn.Linear(200, 3)
        kfac = KFACPreconditioner(layer, compute_method=method, factor_decay=0, damping=1e-12)
        layer(
            1e3 * torch.randn(20, 200).relu() * (torch.rand(200) < 0.5)
        ).square().mean().backward()
        kfac.step()
        assert gradients_of(layer).isfinite().all()


@pytest.mark.parametrize("failures", [1, 2])
def test_eigh_is_retried_with_a_shift_and_then_in_float64(failures):
    eigh, attempts = cuda_tools.eigh, {}

    def flaky(matrices):
        tried = attempts.setdefault(matrices.shape, [])
        tried.append(matrices.dtype)
        if len(tried) == 1:
            raise torch.linalg.LinAlgError
        return [result * (math.nan if len(tried) <= failures else 1) for result in eigh(matrices)]

    with mock.patch.object(cuda_tools, "eigh", flaky):
        retried = stepped(*preconditioned(), [0])
    assert distance(retried, stepped(*preconditioned(), [0])) < 1e-4
    assert [*attempts.values()] == [
        [torch.float32, torch.float32, torch.float64][: failures + 1]
    ] * 4


def test_a_failed_decomposition_keeps_the_last_one_or_the_identity():
    failing = mock.patch.object(cuda_tools, "eigh", side_effect=torch.linalg.LinAlgError)
    (model, kfac), raw = preconditioned(kl_clip=None, damping=1), make_model()
    loss_of(raw, 0).backward()
    with failing, pytest.warns(DecompositionWarning, match="A of '0' .* the identity stays"):
        assert_same(stepped(model, kfac, [0]), gradients_of(raw) / 2)
    kfac.load_state_dict(through_a_file(kfac.state_dict()))
    model, kfac = preconditioned()
    stepped(model, kfac, [0])
    with failing, pytest.warns(DecompositionWarning, match="previous decomposition"):
        kept = stepped(model, kfac, [1])
    assert_same(kept, stepped(*preconditioned(inv_update_steps=9), range(2)))


def test_a_warm_up_without_an_epoch_is_skipped_with_a_warning():
    warmed, skipped = Training(diag_blocks=2), Training(diag_blocks=2, diag_warmup=5)
    warmed.run([0])
    skipped.backward(0)
    with pytest.warns(UserWarning, match="no epoch"):
        skipped.kfac.step()
    assert_same(*(gradients_of(run.model.convolution) for run in (skipped, warmed)))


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


@pytest.mark.parametrize("stop", [0, 4])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method["compute_method"])
def test_a_resumed_run_is_bit_identical(method, stop):
    run, resumed = (
        Training(**method, inv_dtype=torch.float32),
        Training(**method, inv_dtype=torch.float32, damping=7),
    )
    run.run(range(stop))
    resumed.run(range(2))
    saved = run.save()
    before = copy.deepcopy(saved[1]["layers"])
    assert_same(resumed.load(saved).run(range(stop, 9)), run.run(range(stop, 9)))
    assert_same(saved[1]["layers"], before)


def test_a_checkpoint_under_another_method_or_without_factors():
    model, kfac = preconditioned(inv_update_steps=9)
    stepped(model, kfac, range(2))
    twin, other = preconditioned(compute_method="inverse")
    other.load_state_dict(kfac.state_dict())
    assert_same(
        stepped(twin, other, [2]), stepped(*preconditioned(compute_method="inverse"), range(3))
    )
    before = factors(other)
    other.load_state_dict(kfac.state_dict(include_factors=False))
    assert other.steps == 2
    assert_same(factors(other), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(format_version=2), "upgrade"),
        (lambda saved: saved.update(convention="horovod"), "scaled as 'horovod'"),
        (lambda saved: saved.update(damping=-1), "damping must be"),
        (lambda saved: saved["layers"].pop("2"), r"only one side has the layers \['2'\]"),
        (
            lambda saved: saved["layers"]["2"].update(A=torch.eye(3)),
            r"'2' does not fit: A has the shape \[3, 3\]",
        ),
        (lambda saved: saved["layers"]["2"]["G"].fill_(math.nan), "G holds a NaN"),
        (lambda saved: saved["layers"]["2"].pop("G_decomposed"), "lacks 'G_decomposed'"),
        (
            lambda saved: saved["layers"]["2"]["A_decomposed"].update(values=None),
            "must be a tensor",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(damage, message):
    (model, kfac), (twin, untouched) = preconditioned(), preconditioned()
    stepped(model, kfac, [0])
    saved = through_a_file(kfac.state_dict())
    damage(saved)
    stepped(model, kfac, [1])
    with pytest.raises(cuda_tools.CheckpointError, match=message):
        kfac.load_state_dict(saved)
    assert_same(stepped(model, kfac, [2]), stepped(twin, untouched, range(3)))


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


def test_copies_of_the_model_are_not_observed_and_hooks_go_with_the_preconditioner():
    (model, kfac), (twin, plain) = preconditioned(), preconditioned()
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        loss_of(clone, 5).backward()
    assert_same(stepped(model, kfac, [0]), stepped(twin, plain, [0]))
    entries = sum(n * (n + 1) // 2 for n in (68, 131, 132, 1))
    assert kfac.memory_usage() == {"factors": 4 * entries, "decompositions": 8 * entries}
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(kfac)
    plain.remove()
    del kfac
    assert not model[0]._forward_hooks
    assert not twin[0]._forward_hooks


def test_a_compiled_model():
    model = make_model()
    compiled = torch.compile(model, backend="aot_eager")
    kfac = KFACPreconditioner(compiled, **EVERY_STEP)
    assert distance(stepped(compiled, kfac, range(3)), stepped(*preconditioned(), range(3))) < 1e-5
    assert list(kfac.state_dict()["layers"]) == ["0", "2"]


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
