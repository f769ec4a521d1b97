"""Comparing optimizers on a task: grids of options, and plots of the best."""

import argparse
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import tasks
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tasks import Task
from training import Run, train

from kfac_dist import KFACPreconditioner

Make = Callable[..., torch.optim.Optimizer]
"""Takes a model and keyword options."""


def sgd(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, fused=True)


def adamw(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)


def kfac(model: torch.nn.Module, lr: float, **options: object) -> torch.optim.Optimizer:
    """Return SGD with momentum, whose step preconditions first."""
    optimizer = sgd(model, lr)
    optimizer.preconditioner = KFACPreconditioner(model, optimizer=optimizer, **options)
    optimizer.register_step_pre_hook(lambda stepping, *_: stepping.preconditioner.step())
    return optimizer


@dataclasses.dataclass
class Result:
    run: Run
    held_out_loss: float


def attempt(task: Task, make: Make, seed: int = 0, label: str | None = None) -> Result:
    torch.manual_seed(seed)
    model = task.model()
    run = train(label, model, make(model), task.batches(), task.steps)
    return Result(run, task.held_out_loss(model))


def sweep(task: Task, name: str, make: Make, **grid: Sequence[object]) -> None:
    """Print the held-out loss at each point of a grid, with the last option across."""
    *outer, last = grid
    print(f"\n{task.name}, {name}. Columns: {last} = {', '.join(map(str, grid[last]))}")
    for values in itertools.product(*(grid[key] for key in outer)):
        row = dict(zip(outer, values, strict=True))
        points = (row | {last: value} for value in grid[last])
        results = (
            attempt(task, lambda model, point=point: make(model, **point)) for point in points
        )
        print(row, *(f"{result.held_out_loss:7.3f}" for result in results), flush=True)


def draw(axes: Axes, run: Run, x: Sequence[float], label: str) -> None:
    """Plot the training loss as means over 20 steps."""
    chunks = torch.tensor([x, run.losses]).split(20, dim=1)
    axes.plot(*torch.stack([chunk.mean(1) for chunk in chunks]).T, label=label)
    axes.grid(alpha=0.3)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nThe curves are in {path}")


def compare(studies: Sequence[tuple[Task, Mapping[str, Make]]], seeds: int, path: Path) -> None:
    """Print means over the seeds, and plot the first seed's loss against steps and seconds."""
    figure = Figure(figsize=(10, 3.5 * len(studies)), layout="constrained")
    grid = figure.subplots(len(studies), 2, sharey="row", squeeze=False)
    for (task, contenders), (by_step, by_time) in zip(studies, grid, strict=True):
        print(f"\n{task.name:44}{'held-out loss':>14}{'range':>8}{'seconds':>9}")
        finals = []
        for name, make in contenders.items():
            results = [attempt(task, make, seed) for seed in range(seeds)]
            losses, run = [result.held_out_loss for result in results], results[0].run
            seconds = statistics.median(result.run.elapsed[-1] for result in results)
            spread = max(losses) - min(losses)
            print(
                f"{name:44}{statistics.mean(losses):14.3f}{spread:8.3f}{seconds:9.1f}", flush=True
            )
            draw(by_step, run, range(len(run.losses)), name)
            draw(by_time, run, run.elapsed, name)
            finals.append(statistics.mean(run.losses[-20:]))
        by_step.set(title=task.name, xlabel="step", ylabel="training loss")
        by_step.set_ylim(0.95 * min(finals), 1.7 * max(finals))
        by_time.set(xlabel="seconds")
        by_time.legend()
    save(figure, path)


def main(
    description: str, name: str, sweep: Callable[[Task], None], contenders: Mapping[str, Make]
) -> None:
    """Run a method's grids, or compare it with SGD and AdamW at their best rates."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sweep", action="store_true", help="takes about a quarter of an hour")
    parser.add_argument("--steps", type=int, default=1000, help="on text; digits get half as many")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path(f"out/{name}.png"))
    args = parser.parse_args()
    studies = []
    for task, best in (
        (tasks.text(1, 64, 32, args.steps), 3e-3),
        (tasks.digits(args.steps // 2), 4e-2),
    ):
        if args.sweep:
            sweep(task)
        baselines = {"SGD": partial(sgd, lr=0.1), "AdamW": partial(adamw, lr=best)}
        studies.append((task, {**baselines, **contenders}))
    compare(studies, args.seeds, args.picture)
