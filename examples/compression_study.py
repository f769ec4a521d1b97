"""Train a convolutional network on four ranks with each method, and plot accuracy against bytes."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import study
import tasks
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch.nn.parallel import DistributedDataParallel

import comm_compressors as cc

RATE, SGD, MIN_SIZE = 0.1, {"momentum": 0.9}, 256
Setup = tuple[torch.nn.Module, torch.optim.Optimizer, object]
"""What to call, what to step, and what counts the bytes."""
Curve = list[tuple[int, float]]


def hooked(compressor: cc.Compressor, model: torch.nn.Module, **options: int) -> Setup:
    replica = DistributedDataParallel(model)
    handle = cc.compress_ddp(replica, compressor, min_size=MIN_SIZE, **options)
    return replica, torch.optim.SGD(model.parameters(), RATE, **SGD), handle


def centralized(kind: type, model: torch.nn.Module, lr: float = RATE, **options: object) -> Setup:
    optimizer = kind(model.parameters(), lr, min_size=MIN_SIZE, **SGD, **options)
    return model, optimizer, optimizer


def gossip(kind: type, model: torch.nn.Module, **options: object) -> Setup:
    local = torch.optim.SGD(model.parameters(), RATE, **SGD)
    optimizer = kind(local, topology="ring", min_size=MIN_SIZE, **options)
    return model, optimizer, optimizer


METHODS: dict[str, Callable[[torch.nn.Module], Setup]] = {
    "DDP, float32": partial(hooked, cc.Sign(), warmup_steps=10**9),
    "DDP, Half()": partial(hooked, cc.Half()),
    "DDP, Sign()": partial(hooked, cc.Sign()),
    "DDP, TopK(0.01)": partial(hooked, cc.TopK(0.01)),
    "DDP, RandomK(0.1)": partial(hooked, cc.RandomK(0.1)),
    "DDP, QSGD(4)": partial(hooked, cc.QSGD(4)),
    "DDP, LowRank(1)": partial(hooked, cc.LowRank(1)),
    "EFSignSGD": partial(centralized, cc.EFSignSGD),
    "SignSGD, vote": partial(centralized, cc.SignSGD, lr=3e-3, majority_vote=True),
    "DGC, TopK(0.01)": partial(centralized, cc.DGC, compressor=cc.TopK(0.01), mask_momentum=True),
    "DPSGD": partial(gossip, cc.DPSGD),
    "Choco, Sign()": partial(gossip, cc.Choco, compressor=cc.Sign()),
    "DeepSqueeze, Sign()": partial(gossip, cc.DeepSqueeze, compressor=cc.Sign()),
    "DCD, QSGD(8)": partial(gossip, cc.DCD, compressor=cc.QSGD(8)),
    "ECD, QSGD(12)": partial(gossip, cc.ECD, compressor=cc.QSGD(12)),
}


def train(name: str, steps: int) -> Curve:
    """Return the bytes that this rank has sent, and the held-out accuracy, at ten points."""
    training, held_out = tasks.digit_rows()
    own = training[dist.get_rank() :: dist.get_world_size()]
    torch.manual_seed(0)
    model = tasks.DigitReader()
    caller, optimizer, counter = METHODS[name](model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    curve = []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        caller(own[torch.randint(len(own), (16,))]).backward()
        optimizer.step()
        schedule.step()
        if step * 10 % steps < 10:
            with getattr(optimizer, "averaged", torch.no_grad)():
                curve.append((counter.bytes_sent, model.accuracy(held_out)))
    return curve


def _rank_main(rank: int, ranks: int, folder: str, names: list[str], steps: int) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    curves = {name: train(name, steps) for name in names}
    if rank == 0:
        torch.save(curves, f"{folder}/curves.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads may abort an orderly shutdown


def on_ranks(ranks: int, names: list[str], steps: int) -> dict[str, Curve]:
    """Start the ranks on this machine, and return the first one's curves."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (ranks, folder, names, steps), ranks)
        return torch.load(f"{folder}/curves.pt")


def table(ranks: int, curves: dict[str, Curve]) -> list[str]:
    rows = (
        f"{name:22}{curve[-1][1]:18.1%}{curve[-1][0] / 1e6:12.2f}" for name, curve in curves.items()
    )
    return [f"{f'Digits on {ranks} ranks':22}{'held-out accuracy':>18}{'sent (MB)':>12}", *rows]


def draw(axes: object, curves: dict[str, Curve]) -> None:
    for name, curve in curves.items():
        style = "-" if "DDP" in name else "--" if METHODS[name].func is centralized else ":"
        axes.semilogx(*zip(*curve, strict=True), style, marker=".", label=name)
    axes.set(xlabel="bytes sent by a rank", ylabel="held-out accuracy", ylim=(0.85, 1))
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", type=Path, default=Path("out/compression.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    curves = on_ranks(4, list(METHODS), args.steps)
    print(*table(4, curves), sep="\n")
    draw(figure.subplots(), curves)
    figure.legend(loc="outside right")
    study.save(figure, args.picture)


if __name__ == "__main__":
    main()
