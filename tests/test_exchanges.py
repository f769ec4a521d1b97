"""Every method that communicates, on gloo and on NCCL."""

import pytest
import torch

from support import exchange_cases
from support.data import distance
from support.ranks import run_ranks


def changes_on(backend, ranks, folder):
    file = folder / f"{backend}.pt"
    run_ranks(ranks, folder, exchange_cases.all_resume_exactly, file, backend=backend)
    return torch.load(file, map_location="cpu")


def test_each_method_resumes_and_keeps_replicas_equal(tmp_path):
    assert all(change.any() for change in changes_on("gloo", 2, tmp_path).values())


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_nccl_gives_what_gloo_gives(tmp_path, ranks):
    on_gpus, on_cpus = (changes_on(backend, ranks, tmp_path) for backend in ("nccl", "gloo"))
    distances = {name: distance(on_gpus[name], change) for name, change in on_cpus.items()}
    print(distances)
    assert {name: each for name, each in distances.items() if not each < 0.05} == {}
