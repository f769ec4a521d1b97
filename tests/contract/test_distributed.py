"""DDP and FSDP2, on real gloo ranks."""

import pytest

from support import distributed_cases as cases
from support.optimizers import OPTIMIZERS
from support.ranks import run_ranks

pytestmark = pytest.mark.parametrize("name", OPTIMIZERS)


def test_ddp_replicas_stay_bit_identical(name, tmp_path):
    run_ranks(2, tmp_path, cases.ddp, name)


def test_fsdp2_steps_on_local_shards(name, tmp_path):
    run_ranks(2, tmp_path, cases.fsdp_steps, name)


def test_fsdp2_resumes_exactly_and_refuses_another_world_size(name, tmp_path):
    run_ranks(2, tmp_path, cases.fsdp_resume, name, tmp_path, (2,))
    run_ranks(3, tmp_path, cases.fsdp_load_at_another_size, name, tmp_path)


def test_hybrid_sharding_resumes_exactly(name, tmp_path):
    run_ranks(4, tmp_path, cases.fsdp_resume, name, tmp_path, (2, 2))
