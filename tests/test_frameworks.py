"""Stopping and resuming in the trainers that people use, and with packages combined."""

import pytest
import torch

from support import combination_cases, framework_cases
from support.data import assert_same, through_a_file
from support.optimizers import make_model, train
from support.ranks import run_ranks


@pytest.fixture(params=framework_cases.MAKERS)
def make(request):
    return framework_cases.MAKERS[request.param]


@pytest.mark.parametrize("trainer", framework_cases.TRAINERS, ids=lambda case: case.__name__)
def test_a_run_resumes_exactly(trainer, make, tmp_path):
    trainer(make, tmp_path)


def test_runs_resume_exactly_on_two_ranks(tmp_path):
    run_ranks(2, tmp_path, framework_cases.under_each_trainers_ddp, tmp_path)


def test_a_compiled_model(make):
    def job():
        model = torch.compile(make_model())
        return model, make(model.parameters())

    whole, resumed = job(), job()
    train(*whole, range(3))
    for theirs, ours in zip(whole, resumed, strict=True):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert train(*whole, range(3, 6)) == train(*resumed, range(3, 6))
    assert_same(resumed[0].state_dict(), whole[0].state_dict())


def test_packages_combined_on_two_ranks(tmp_path):
    run_ranks(2, tmp_path, combination_cases.they_train_and_resume_exactly)
