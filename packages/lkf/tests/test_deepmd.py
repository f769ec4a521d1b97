"""In DeePMD-kit's real trainer, where it is installed: `./run deepmd:test`."""

import pytest
import torch

from lkf import KFOptimizerWrapper, LKFOptimizer
from support import deepmd_cases as cases
from support.data import assert_same
from support.lkf_cases import Potential, steps
from support.ranks import run_ranks

training = pytest.importorskip("deepmd.pt.train.training")
theirs = pytest.importorskip("deepmd.pt.optimizer")


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for owner, name in (
        (training, "LKFOptimizer"),
        (training, "KFOptimizerWrapper"),
        (training.Trainer, "__init__"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    cases.write_system(tmp_path / "system")
    return tmp_path / "system"


def saved(path):
    checkpoint = torch.load(path, weights_only=True)
    model = {key: value for key, value in checkpoint["model"].items() if torch.is_tensor(value)}
    return model, checkpoint["optimizer"]["state"][0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_restart_goes_on_with_the_saved_filter(tmp_path, system, ranks):
    if ranks == 1:
        cases.train_and_restart(tmp_path, system)
    else:
        run_ranks(ranks, tmp_path, cases.train_and_restart, tmp_path, system)
    whole, resumed = (
        saved(tmp_path / n) for n in ("whole/model.ckpt-9.pt", "resumed/model.ckpt-8.pt")
    )
    assert resumed[1]["step"] == 9 * 5
    assert_same(resumed, whole)


def test_the_trainer_follows_the_same_path_and_restarts_from_its_own_checkpoint(
    tmp_path, system, monkeypatch
):
    atoms = [0, 1, 2, 3, 4, 5] * 4
    groups = torch.tensor(atoms).view(4, 6)
    monkeypatch.setattr(
        theirs.KFOptimizerWrapper, "_KFOptimizerWrapper__sample", lambda *_: groups.numpy()
    )
    monkeypatch.setattr(KFOptimizerWrapper, "_groups", lambda *_: groups)
    cases.train(tmp_path / "theirs", system, 4, ours=False)
    cases.train(tmp_path / "ours", system, 5)
    cases.train(tmp_path / "switched", system, 4, tmp_path / "theirs/model.ckpt-2.pt")
    for first, second in (
        ("theirs/model.ckpt-4.pt", "ours/model.ckpt-4.pt"),
        ("switched/model.ckpt-4.pt", "ours/model.ckpt-5.pt"),
    ):
        models = [saved(tmp_path / path)[0] for path in (first, second)]
        torch.testing.assert_close(*models, rtol=0, atol=1e-9)


def test_its_optimizer_takes_the_same_steps():
    ours = LKFOptimizer(Potential().parameters(), block_size=8)
    other = theirs.LKFOptimizer(weights := list(Potential().parameters()), block_size=8)
    other.set_grad_prefactor(1)
    for step in range(70):
        steps(ours, [step])
        for weight, source in zip(weights, ours.weights, strict=True):
            weight.grad = source.grad
        other.step(torch.tensor(0.5 - step % 3, dtype=torch.float64))
    torch.testing.assert_close(ours.weights, weights, rtol=0, atol=1e-11)
