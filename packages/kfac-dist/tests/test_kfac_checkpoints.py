"""K-FAC resumes exactly, or refuses a checkpoint whole."""

import copy
import math

import pytest
import torch

import cuda_tools
from support.data import assert_same, through_a_file
from support.kfac_cases import METHODS, Training
from support.kfac_loop import factors, preconditioned, stepped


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
