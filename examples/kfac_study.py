"""K-FAC beside tuned SGD and AdamW on two small tasks, or the grids that tuned it."""

from functools import partial

import study
import tasks


def sweep(task: tasks.Task) -> None:
    make = partial(study.kfac, factor_update_steps=1, inv_update_steps=10)
    methods, dampings = ["eigen", "inverse", "inverse_pi"], [1e-4, 1e-3, 1e-2, 1e-1]
    study.sweep(task, "K-FAC", make, compute_method=methods, lr=[0.01, 0.03, 0.1], damping=dampings)
    make = partial(study.kfac, lr=0.1, compute_method="eigen", damping=0.03)
    study.sweep(task, "K-FAC", make, factor_update_steps=[1, 10], inv_update_steps=[10, 30, 100])


CONTENDERS = {
    "K-FAC": partial(study.kfac, lr=0.1),
    "K-FAC, inverse_pi": partial(study.kfac, lr=0.1, compute_method="inverse_pi"),
    "K-FAC, every step": partial(study.kfac, lr=0.1, factor_update_steps=1, inv_update_steps=1),
}

if __name__ == "__main__":
    study.main(__doc__, "kfac", sweep, CONTENDERS)
