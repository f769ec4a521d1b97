"""Small tasks for all packages: text, a potential for LKF, and compression on two ranks."""

import argparse
from functools import partial
from pathlib import Path

import compression_study
import copper
import study
import tasks
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import lkf
from micro_adam import AdamW8bit, GaLoreAdamW8bit, MicroAdam, galore_groups
from sparse_mfac import SparseMFAC

OPTIMIZERS = {
    "AdamW (fused)": lambda m: study.adamw(m, 3e-3),
    "MicroAdam": lambda m: MicroAdam(m.parameters(), 3e-3),
    "AdamW8bit": lambda m: AdamW8bit(m.parameters(), 3e-3, weight_decay=0),
    "GaLoreAdamW8bit": lambda m: GaLoreAdamW8bit(
        galore_groups(m, rank=32, update_proj_gap=50, scale=1), 5e-3, weight_decay=0
    ),
    "SparseMFAC": lambda m: SparseMFAC(m.parameters(), 3e-2, m=64, damp=1e-2),
    "K-FAC with SGD": lambda m: study.kfac(m, 0.1),
}


def on_text(axes: Axes, steps: int, device: str) -> list[str]:
    task = tasks.text(2, 128, 64, steps, device)
    lines = [f"{task.name:22}{'held-out loss':>18}{'step (ms)':>12}{'state (MB)':>12}"]
    for name, make in OPTIMIZERS.items():
        result = study.attempt(task, make, label=name)
        run, loss = result.run, result.held_out_loss
        lines.append(
            f"{name:22}{loss:18.3f}{run.step_seconds * 1e3:12.2f}{run.state_bytes / 1e6:12.2f}"
        )
        study.draw(axes, run, range(len(run.losses)), name)
    axes.set(title=task.name, xlabel="step", ylabel="training loss")
    return lines


def on_copper(axes: Axes, iterations: int) -> list[str]:
    frames = copper.labelled_frames()
    lines = [f"{'Potential for copper':22}{'force error, meV/Å':>18}{'seconds':>12}"]
    for name, method, factor in ("Adam", copper.adam, 5), ("LKF", partial(copper.kalman, lkf), 1):
        seconds, force, _ = copper.fit(frames, method, factor * iterations).T
        lines.append(f"{name:22}{force[-1]:18.1f}{seconds[-1]:12.1f}")
        axes.loglog(seconds, force, label=name)
    axes.set(title="Potential for copper", xlabel="seconds", ylabel="held-out force error (meV/Å)")
    return lines


def on_two_ranks(axes: Axes, steps: int) -> list[str]:
    curves = compression_study.on_ranks(
        2, ["DDP, float32", "DDP, TopK(0.01)", "Choco, Sign()"], steps
    )
    compression_study.draw(axes, curves)
    axes.set_title("Digits on two ranks")
    return compression_study.table(2, curves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cpu", help="for the transformer")
    parser.add_argument("--picture", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    figure = Figure(figsize=(14, 4.2), layout="constrained")
    panels = figure.subplots(1, 3)
    parts = [
        on_text(panels[0], args.steps, args.device),
        on_copper(panels[1], args.steps),
        on_two_ranks(panels[2], args.steps),
    ]
    for axes, lines in zip(panels, parts, strict=True):
        print("", *lines, sep="\n")
        axes.legend()
    study.save(figure, args.picture)


if __name__ == "__main__":
    main()
