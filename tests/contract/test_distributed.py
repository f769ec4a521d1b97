"""DDP and FSDP2, on real gloo ranks."""

from support import distributed_cases as cases
from support.ranks import run_ranks


def run(world_size, folder, case, *args):
    run_ranks(world_size, folder, cases.for_each_optimizer, case, *args)


def test_ddp_replicas_stay_bit_identical(tmp_path):
    run(2, tmp_path, cases.ddp)


def test_fsdp2_steps_on_local_shards(tmp_path):
    run(2, tmp_path, cases.fsdp_steps)


def test_fsdp2_resumes_exactly_and_refuses_another_world_size(tmp_path):
    run(2, tmp_path, cases.fsdp_resume, tmp_path, (2,))
    run(3, tmp_path, cases.fsdp_load_at_another_size, tmp_path)


def test_hybrid_sharding_resumes_exactly(tmp_path):
    run(4, tmp_path, cases.fsdp_resume, tmp_path, (2, 2))
