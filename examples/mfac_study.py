"""M-FAC beside tuned SGD and AdamW on two small tasks, or the grids that tuned them."""

import argparse
from functools import partial
from pathlib import Path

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
    study.sweep(task, "AdamW", study.adamw, lr=[1e-3, 3e-3, 1e-2, 2e-2, 4e-2])
    for kind in DenseMFAC, SparseMFAC:
        make, name = partial(mfac, kind), kind.__name__
        rates = [0.25, 0.5, 1, 2, 4]
        study.sweep(task, name, make, m=[64], damp=[1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1], rate=rates)
        study.sweep(task, name, make, m=[16, 256], damp=[1e-3, 1e-2, 1e-1], rate=rates)
    study.sweep(task, name, make, m=[1024], damp=[1e-6, 1e-2], rate=[1, 2, 4, 8])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="takes about a quarter of an hour")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path("out/mfac.png"))
    args = parser.parse_args()
    text, digits = tasks.text(1, 64, 32, args.steps), tasks.digits(args.steps // 2)
    if args.sweep:
        sweep(digits)
        sweep(text)
        return


if __name__ == "__main__":
    main()
