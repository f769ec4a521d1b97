"""Train a small transformer on the bytes of Python's reference manual, with each optimizer."""

import argparse
from pathlib import Path

import study
import tasks
from matplotlib.figure import Figure

from micro_adam import AdamW8bit, GaLoreAdamW8bit, MicroAdam, galore_groups
from sparse_mfac import SparseMFAC

OPTIMIZERS = {
    "AdamW (fused)": lambda m: study.adamw(m, 2e-3),
    "MicroAdam": lambda m: MicroAdam(m.parameters(), 2e-3),
    "AdamW8bit": lambda m: AdamW8bit(m.parameters(), 2e-3, weight_decay=0),
    "GaLoreAdamW8bit": lambda m: GaLoreAdamW8bit(
        galore_groups(m, rank=32, update_proj_gap=50, scale=1), 5e-3, weight_decay=0
    ),
    "SparseMFAC": lambda m: SparseMFAC(m.parameters(), 3e-2, m=64, damp=1e-2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--picture", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    task = tasks.text(3, 128, 64, args.steps, args.device)
    parameters = sum(parameter.numel() for parameter in task.model().parameters())
    results = {name: study.attempt(task, make, label=name) for name, make in OPTIMIZERS.items()}
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss"})
    print(f"\n{'':18}{'held-out loss':>14}{'optimizer step (ms)':>21}{'state (MB)':>12}")
    for name, result in results.items():
        run, loss = result.run, result.held_out_loss
        print(f"{name:18}{loss:14.3f}{run.step_seconds * 1e3:21.2f}{run.state_bytes / 1e6:12.2f}")
        label = f"{name}: {run.state_bytes / parameters:.2f} bytes of state per parameter"
        study.draw(axes, run, range(len(run.losses)), label)
    axes.set_title(f"A {parameters / 1e6:.1f}M-parameter transformer, from scratch")
    axes.legend()
    study.save(figure, args.picture)


if __name__ == "__main__":
    main()
