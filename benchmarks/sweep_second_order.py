"""M-FAC, LKF and K-FAC, on inputs that they were not tuned to."""

import itertools
from functools import partial

import torch

from benchmarks import bench_kfac, bench_lkf
from benchmarks.harness import Options, peer
from benchmarks.plain_mfac import PlainMFAC
from benchmarks.sweep import Case, Race, cases, sweep
from kfac_dist import KFACPreconditioner
from lkf import LKFOptimizer
from sparse_mfac import DenseMFAC, SparseMFAC

WINDOWS = {
    "sparse, m=128": (SparseMFAC, {"m": 128, "k_init": 0.01}),
    "m=16": (SparseMFAC, {"m": 16, "k_init": 0.01}),
    "k_init=0.1": (SparseMFAC, {"m": 16, "k_init": 0.1}),
    "dense, m=16": (DenseMFAC, {"m": 16}),
}


def mfac(options: Options) -> None:
    def race(case: Case) -> Race:
        model, pairs = case.build(options), {}
        for name, (make, window) in WINDOWS.items():
            ours = make(model.parameters, lr=1e-3, damp=1e-2, **window)
            for _ in range(window["m"]):
                model.refresh()
                ours.step()
            plain = PlainMFAC(model.parameters, window["m"], window.get("k_init"))
            pairs[name] = ours.step, plain.step
        return Race(pairs, model.refresh)

    models = [
        "resnet18",
        "resnet18-channels-last",
        "llama-layers",
        "tiny-tensors",
        "small-odd-tensor",
    ]
    sweep("M-FAC, against plain PyTorch", cases(models, "small-odd-tensor", options), race, options)


def lkf(options: Options) -> None:
    if not (deepmd := peer("deepmd.pt.optimizer")):
        return

    def race(case: Case) -> Race:
        model, kinds = case.build(options), (LKFOptimizer, deepmd.LKFOptimizer)
        cycles = {
            f"block_size={size}": tuple(bench_lkf.cycle_of(kind, model, size) for kind in kinds)
            for size in (64, 777, 2048)
        }
        return Race(cycles, warm_up=1)

    models, dtypes = ("potential", "small-potential"), (torch.float64, torch.float32)
    rows = [Case(*pair, threads=n) for pair in itertools.product(models, dtypes) for n in (2, 1)]
    rows += (Case("potential", torch.float64, kind) for kind in ("heavy-tailed", "mostly zero"))
    sweep("LKF, against DeePMD-kit", rows, race, options)


def kfac(options: Options) -> None:
    if not (authors := peer("kfac")):
        return
    kinds = KFACPreconditioner, authors.preconditioner.KFACPreconditioner
    every_step = bench_kfac.EVERY_STEP
    schedules = {
        "eigen": every_step,
        "inverse": every_step | {"compute_method": "inverse"},
        "factors only": every_step | {"inv_update_steps": 1 << 30},
        "neither": dict.fromkeys(every_step, 1 << 30),
    }

    def race(case: Case) -> Race:
        step = partial(bench_kfac.training_step, case.model, options.device, dtype=case.dtype)
        pairs = {
            name: tuple(step(partial(kind, **schedule)) for kind in kinds)
            for name, schedule in schedules.items()
        }
        return Race(pairs, warm_up=1)

    rows = [Case(network, threads=n) for network in bench_kfac.OTHER_NETWORKS for n in (2, 1)]
    rows.append(Case("small MLP", torch.bfloat16))
    sweep("A training step with K-FAC, against kfac-pytorch", rows, race, options)
