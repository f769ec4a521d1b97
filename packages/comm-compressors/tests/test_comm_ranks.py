"""The hooks and the optimizers on real gloo ranks."""

from pathlib import Path

import pytest

from support import gossip_cases, hook_cases
from support.ranks import run_ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_and_fsdp2(tmp_path, ranks):
    run_ranks(ranks, tmp_path, hook_cases.all_cases)


def test_optimizers(tmp_path):
    run_ranks(
        4,
        tmp_path,
        gossip_cases.all_cases,
        Path(__file__).parent / "vectors/trajectories.safetensors",
    )


@pytest.mark.parametrize("method", ["ddp", "ef_sign", "choco"])
def test_a_rank_that_dies_is_an_error(tmp_path, method):
    run_ranks(2, tmp_path, hook_cases.a_rank_dies, method)
