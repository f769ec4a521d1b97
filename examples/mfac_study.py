"""M-FAC beside tuned SGD and AdamW on two small tasks, or the grids that tuned them."""

from functools import partial

import study
import tasks
import torch

from sparse_mfac import DenseMFAC, SparseMFAC


def mfac(
    kind: type, model: torch.nn.Module, m: int, rate: float, **options: float
) -> torch.optim.Optimizer:
    return kind(model.parameters(), lr=rate / m, m=m, **options)


def sweep(task: tasks.Task) -> None:
    study.sweep(task, "SGD", study.sgd, lr=[0.03, 0.1, 0.3, 0.6, 1])
    study.sweep(task, "AdamW", study.adamw, lr=[1e-3, 3e-3, 1e-2, 2e-2, 4e-2, 8e-2])
    for kind in DenseMFAC, SparseMFAC:
        make, name = partial(mfac, kind), kind.__name__
        rates = [0.25, 0.5, 1, 2, 4]
        study.sweep(task, name, make, m=[64], damp=[1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1], rate=rates)
        study.sweep(task, name, make, m=[16, 256], damp=[1e-3, 1e-2, 1e-1], rate=rates)
    study.sweep(task, name, make, m=[1024], damp=[1e-6, 1e-2], rate=[1, 2, 4, 8])


CONTENDERS = {
    "DenseMFAC, m=64": lambda model: DenseMFAC(model.parameters()),
    "DenseMFAC, m=256": partial(mfac, DenseMFAC, m=256, rate=1, damp=1e-3),
    "SparseMFAC, m=64": partial(mfac, SparseMFAC, m=64, rate=2, damp=1e-2),
    "SparseMFAC, m=1024": lambda model: SparseMFAC(model.parameters()),
}

if __name__ == "__main__":
    study.main(__doc__, "mfac", sweep, CONTENDERS)
