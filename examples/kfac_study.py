"""K-FAC beside tuned SGD and AdamW on two small tasks, or the grids that tuned it."""

import argparse
from functools import partial
from pathlib import Path

import study
import tasks


def sweep(task: tasks.Task) -> None:
    make = partial(study.kfac, factor_update_steps=1, inv_update_steps=10)
    methods, dampings = ["eigen", "inverse", "inverse_pi"], [1e-4, 1e-3, 1e-2, 1e-1]
    study.sweep(task, "K-FAC", make, compute_method=methods, lr=[0.01, 0.03, 0.1], damping=dampings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="takes about ten minutes")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path("out/kfac.png"))
    args = parser.parse_args()
    text, digits = tasks.text(1, 64, 32, args.steps), tasks.digits(args.steps // 2)
    if args.sweep:
        sweep(digits)
        sweep(text)
        return


if __name__ == "__main__":
    main()
