"""LKF's step, over a whole cycle of deferred downdates, beside DeePMD-kit's."""

from collections.abc import Callable

import torch

from benchmarks.harness import Contender, Options, compare, peak_bytes, peer
from benchmarks.models import Model
from lkf import LKFOptimizer
from lkf.covariance import DEFERRED


def cycle_of(kind: type, model: Model, block_size: int) -> Callable[[], None]:
    optimizer = kind(model.parameters, block_size=block_size)
    optimizer.set_grad_prefactor(1)
    error = model.parameters[0].new_tensor(0.01)

    def cycle() -> None:
        for _ in range(DEFERRED):
            model.refresh()
            optimizer.step(error)

    return cycle


def _run(options: Options, name: str, block_size: int) -> None:
    model = Model(name, torch.float64, options.device)
    kinds = {"LKFOptimizer": LKFOptimizer}
    if options.slow_peers and (deepmd := peer("deepmd.pt.optimizer")):
        kinds["DeePMD-kit"] = deepmd.LKFOptimizer
    model.refresh()
    peaks = {
        label: peak_bytes(lambda kind=kind: cycle_of(kind, model, block_size)(), options.device)
        for label, kind in kinds.items()
    }
    contenders = [
        Contender(label, cycle_of(kind, model, block_size)) for label, kind in kinds.items()
    ]
    contenders[0].traffic = (DEFERRED + 2) * peaks["LKFOptimizer"] / model.elements
    title = f"{name}, block_size={block_size}, {DEFERRED} steps"
    compare(title, contenders, model.elements, options, warm_up=1)
    print("Peak with the state:", *(f"{k} {v / 1e6:.1f} MB" for k, v in peaks.items()), sep="  ")


def step(options: Options) -> None:
    _run(options, "potential", 5120)
    _run(options, "potential", 320)
    _run(options, "small-potential", 5120)
