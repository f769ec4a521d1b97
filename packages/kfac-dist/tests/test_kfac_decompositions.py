"""Sharing, batching and retrying decompositions."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import cuda_tools
from kfac_dist import DecompositionWarning, KFACPreconditioner, batching
from support.data import assert_same, distance, through_a_file
from support.kfac_cases import Training, gradients_of
from support.kfac_loop import preconditioned, stepped
from support.optimizers import loss_of, make_model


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
