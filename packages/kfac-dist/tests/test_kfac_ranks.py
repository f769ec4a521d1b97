"""Recorded runs, placement, and real gloo ranks against one process."""

import random
from pathlib import Path

import pytest
import torch

from kfac_dist import placement, sharing
from support import kfac_cases as cases
from support.data import distance
from support.ranks import run_ranks

VECTORS = Path(__file__).parent / "vectors"
SINGLE = sorted(p for p in VECTORS.glob("*.safetensors") if "2ranks" not in p.name)


@pytest.mark.parametrize("path", SINGLE, ids=lambda path: path.stem)
def test_recordings(device, path):
    cases.replay(path, device)
    if path.name.startswith("fisher"):
        cases.replay(path, device, regroup=lambda x: x.flatten(1, 2)[:, None])


def test_recordings_on_two_ranks(tmp_path):
    run_ranks(2, tmp_path, cases.replay_on_two_ranks, VECTORS)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_equal_one_process(tmp_path, ranks):
    results = cases.one_process_results()
    run_ranks(ranks, tmp_path, cases.all_cases, results, tmp_path)
    for number, (method, (*_, at_seven)) in enumerate(zip(cases.METHODS, results, strict=True)):
        resumed = cases.Training(**method).load(
            torch.load(tmp_path / f"{number}.pt", weights_only=True)
        )
        assert distance(resumed.run(range(4, 7)), at_seven) < 1e-10


@pytest.mark.parametrize(
    ("strategy", "owners"),
    [
        ("round_robin", [0, 1, 0, 1, 0]),
        ("greedy", [0, 1, 1, 0, 0]),
        ("uniform", [1, 0, 0, 1, 1]),
        ("memory", [1, 1, 0, 1, 1]),
        ("compute", [1, 1, 0, 1, 1]),
    ],
)
def test_strategies(strategy, owners):
    units = [[6], [3], [9], [5], [2]]
    assert placement.place(units, 2, 2, strategy, colocate=True) == [[owner] for owner in owners]


@pytest.mark.parametrize("seed", range(10))
def test_a_unit_stays_in_one_team_and_loads_are_balanced(seed):
    generator = random.Random(seed)
    units = [[generator.randint(1, 100) for _ in range(2)] for _ in range(30)]
    for workers in 1, 2, 3, 6:
        owners = placement.place(units, 6, workers, "compute", colocate=False)
        assert all(len({owner % (6 // workers) for owner in some}) == 1 for some in owners)
        loads = torch.zeros(6).index_add_(
            0, torch.tensor(owners).flatten(), torch.tensor(units).flatten() ** 3.0
        )
        assert loads.max() - loads.min() <= 2 * 100**3


def test_thinning_keeps_an_inverse_positive_definite():
    rows = torch.randn(1, 40, 30).double()
    matrix = rows.mT @ rows
    thin = sharing.thinned(matrix, 8)
    assert (thin == 0).double().mean() > 0.5
    assert torch.linalg.eigvalsh(thin - matrix).min() > -1e-10
