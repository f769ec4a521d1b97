"""Fit a potential to a 13-atom copper cluster with LKF and with tuned Adam, in float64.

Labels come from the effective-medium potential of the Atomic Simulation Environment (ASE).
DeePMD-kit's LKF joins in where it is installed.
"""

import argparse
import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import study
import torch
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from matplotlib.figure import Figure
from torch import nn

import lkf

TRAINING, HELD_OUT, ATOMS = 400, 100, 13
FORCE_TARGET, ENERGY_TARGET = 30, 2  # meV/Å, and meV per atom


@dataclasses.dataclass
class Frames:
    coord: torch.Tensor
    energy: torch.Tensor
    force: torch.Tensor

    def __getitem__(self, which: torch.Tensor | slice) -> "Frames":
        return Frames(self.coord[which], self.energy[which], self.force[which])

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {"coord": self.coord, "atype": torch.zeros(self.coord.shape[:2], dtype=torch.int64)}


def labelled_frames() -> Frames:
    cluster, generator = Icosahedron("Cu", 2), np.random.default_rng(0)
    centred, cluster.calc = cluster.positions - cluster.positions.mean(0), EMT()
    records = []
    for _ in range(TRAINING + HELD_OUT):
        scale, width = generator.uniform(0.95, 1.05), generator.uniform(0.03, 0.15)
        cluster.positions = centred * scale + generator.normal(0, width, centred.shape)
        records.append(
            (cluster.get_positions(), [cluster.get_potential_energy()], cluster.get_forces())
        )
    return Frames(*(torch.tensor(np.array(column)) for column in zip(*records, strict=True)))


class Potential(nn.Module):
    """Twelve radial features for each atom, and a network of 937 weights."""

    def __init__(self, training: Frames) -> None:
        super().__init__()
        layers = nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
        self.network = nn.Sequential(*layers).double()
        self.centres = torch.linspace(1.5, 5.5, 12, dtype=torch.float64)
        self.pairs = torch.triu_indices(ATOMS, ATOMS, 1)
        first, second = nn.functional.one_hot(self.pairs).double()
        self.differences, self.memberships = first - second, (first + second).T
        self.spread, self.mean = torch.std_mean(self.features(training.coord), (0, 1))
        self.mean_energy = training.energy.mean()

    def features(self, coord: torch.Tensor) -> torch.Tensor:
        r = (self.differences @ coord).norm(dim=-1, keepdim=True)
        cutoff = (1 + torch.cos(r.clamp(max=6) * (torch.pi / 6))) / 2
        return self.memberships @ (torch.exp(-2 * (r - self.centres) ** 2) * cutoff)

    def forward(
        self, coord: torch.Tensor, atype: torch.Tensor, skip_loss: bool = True, forces: bool = True
    ) -> tuple[dict[str, torch.Tensor], None, None]:
        coord = coord.detach().requires_grad_(forces)
        atomic = self.network((self.features(coord) - self.mean) / self.spread)
        outputs = {"energy": atomic.sum(1) + self.mean_energy}
        if forces:
            outputs["force"] = -torch.autograd.grad(
                outputs["energy"].sum(), coord, create_graph=True
            )[0]
        return outputs, None, None


def errors(model: Potential, frames: Frames) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean squared errors of the forces, and of the energy per atom."""
    predicted = model(**frames.inputs)[0]
    energy = (predicted["energy"] - frames.energy) / ATOMS
    return (predicted["force"] - frames.force).square().mean(), energy.square().mean()


Iteration = Callable[[], None]


def kalman(package: ModuleType, model: Potential, training: Frames, iterations: int) -> Iteration:
    wrapper = package.KFOptimizerWrapper(model, package.LKFOptimizer(model.parameters()), 24, 6)

    def iterate() -> None:
        batch = training[torch.randint(TRAINING, (4,))]
        wrapper.update_energy(batch.inputs | {"forces": False}, batch.energy)
        wrapper.update_force(batch.inputs, batch.force)

    return iterate


def adam(model: Potential, training: Frames, iterations: int, lr: float = 0.03) -> Iteration:
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.01 ** (1 / iterations))

    def iterate() -> None:
        optimizer.zero_grad()
        force, energy = errors(model, training[torch.randint(TRAINING, (16,))])
        (force + ATOMS * energy).backward(inputs=list(model.parameters()))
        optimizer.step()
        schedule.step()

    return iterate


def fit(
    frames: Frames, method: Callable[..., Iteration], iterations: int, seed: int = 0
) -> np.ndarray:
    """Return rows of training seconds, and held-out errors of force and energy in meV."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = Potential(frames[:TRAINING])
    iterate, seconds, rows = method(model, frames[:TRAINING], iterations), 0.0, []
    for _ in range(60):
        start = time.perf_counter()
        for _ in range(-(-iterations // 60)):
            iterate()
        seconds += time.perf_counter() - start
        rows.append([seconds, *(1e3 * e.sqrt().item() for e in errors(model, frames[TRAINING:]))])
    return np.array(rows)


def seconds_to_target(rows: np.ndarray) -> float:
    return min(
        rows[(rows[:, 1] <= FORCE_TARGET) & (rows[:, 2] <= ENERGY_TARGET), 0], default=np.inf
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--iterations", type=int, default=600, help="Adam gets twenty times as many"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path("out/copper.png"))
    args = parser.parse_args()
    methods = {"LKF": (partial(kalman, lkf), 1), "Adam": (adam, 20)}
    if importlib.util.find_spec("deepmd"):
        methods["DeePMD-kit's LKF"] = (
            partial(kalman, importlib.import_module("deepmd.pt.optimizer")),
            1,
        )
    torch.set_num_threads(1)
    frames, runs = labelled_frames(), {name: [] for name in methods}
    for seed in range(args.seeds):
        for name, (method, factor) in methods.items():
            runs[name].append(fit(frames, method, factor * args.iterations, seed))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print(f"{'':18}{'force error (meV/Å)':>20}{'seconds':>9}  seconds to {FORCE_TARGET} meV/Å")
    for number, (name, some) in enumerate(runs.items()):
        seconds, force, _ = map(statistics.median, zip(*(rows[-1] for rows in some), strict=True))
        print(
            f"{name:18}{force:20.1f}{seconds:9.1f} ", *(f"{seconds_to_target(r):.2f}" for r in some)
        )
        for rows in some:
            axes.loglog(
                *rows.T[:2], f"C{number}", linewidth=1, label=name if rows is some[0] else None
            )
    axes.axhline(FORCE_TARGET, color="grey", linestyle=":")
    axes.set(title="A copper cluster", xlabel="seconds", ylabel="held-out force error (meV/Å)")
    axes.legend()
    study.save(figure, args.picture)


if __name__ == "__main__":
    main()
