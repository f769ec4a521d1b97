"""One small run of each stateful class, to be saved once for each checkpoint format.

`python -m support.releases <file>` writes the checkpoints. A released file never changes, and nor
do the runs here, which must go on fitting it.
"""

import contextlib
import copy
import os
import sys
from functools import partial

import torch
import torch.distributed as dist

import comm_compressors as cc
import micro_adam
import sparse_mfac
from kfac_dist import KFACParamScheduler, KFACPreconditioner
from lkf import LKFOptimizer

SMALL = {"min_8bit_size": 16}


class Run:
    """`held` is what has a state_dict, and `step` takes a batch."""

    def __init__(self, make):
        torch.manual_seed(0)
        layers = torch.nn.Linear(7, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1)
        self.model = torch.nn.Sequential(*layers)
        self.held, self.step = make(self.model)

    def train(self, steps):
        for step in steps:
            self.step((torch.arange(35.0).view(5, 7) * (step + 1)).sin())
        return copy.deepcopy(self.model.state_dict())


def _stepping(model, optimizer, *, before=tuple):
    def step(x):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        before()
        optimizer.step()

    return step


def optimizing(kind, model, **options):
    optimizer = kind(model.parameters(), lr=0.02, **options)
    return [optimizer], _stepping(model, optimizer)


def gossiping(kind, model, **options):
    optimizer = kind(
        torch.optim.SGD(model.parameters(), 0.05, 0.5), topology="ring", min_size=9, **options
    )
    return [optimizer], _stepping(model, optimizer)


def preconditioning(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    kfac = KFACPreconditioner(
        model, optimizer=optimizer, factor_update_steps=1, inv_update_steps=4, damping=0.1
    )
    scheduler = KFACParamScheduler(kfac, 0.5, [2, 5])
    return [kfac, scheduler], _stepping(
        model, optimizer, before=lambda: (kfac.step(), scheduler.step())
    )


def filtering(model):
    optimizer = LKFOptimizer(model.parameters(), block_size=20)
    return [optimizer], lambda x: optimizer.update(model(x), x[:, :1])


def inverting(model):
    fisher = sparse_mfac.InverseFisher(42, 2, 0.1, k_init=0.2)
    return [
        fisher
    ], lambda x: model[0].weight.detach().sub_(fisher.precondition(x[[0, 1, 2, 3, 4, 0]]))


def exchanging(compressor, model):
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    handle = cc.compress_ddp(wrapped, compressor, min_size=9)
    return [handle], _stepping(wrapped, torch.optim.SGD(model.parameters(), 0.1))


RUNS = {
    "MicroAdam": partial(optimizing, micro_adam.MicroAdam, m=2, k_init=0.2),
    "AdamW8bit": partial(optimizing, micro_adam.AdamW8bit, **SMALL),
    "Adam8bit": partial(optimizing, micro_adam.Adam8bit, amsgrad=True, **SMALL),
    "SGD8bit": partial(optimizing, micro_adam.SGD8bit, momentum=0.9, **SMALL),
    "RMSprop8bit": partial(optimizing, micro_adam.RMSprop8bit, centered=True, **SMALL),
    "Adagrad8bit": partial(optimizing, micro_adam.Adagrad8bit, **SMALL),
    "Lion8bit": partial(optimizing, micro_adam.Lion8bit, **SMALL),
    "GaLoreAdamW": partial(optimizing, micro_adam.GaLoreAdamW, rank=2),
    "GaLoreAdamW8bit": partial(optimizing, micro_adam.GaLoreAdamW8bit, min_8bit_size=4, rank=2),
    "DenseMFAC": partial(optimizing, sparse_mfac.DenseMFAC, m=2, use_bf16=True),
    "SparseMFAC": partial(optimizing, sparse_mfac.SparseMFAC, m=2, k_init=0.2, momentum=0.5),
    "InverseFisher": inverting,
    "LKFOptimizer": filtering,
    "KFACPreconditioner": preconditioning,
    "compress_ddp, Sign": partial(exchanging, cc.Sign()),
    "compress_ddp, LowRank": partial(exchanging, cc.LowRank(1)),
    "EFSignSGD": partial(optimizing, cc.EFSignSGD, momentum=0.5, min_size=9),
    "SignSGD": partial(optimizing, cc.SignSGD, momentum=0.5, min_size=9),
    "DGC": partial(optimizing, cc.DGC, compressor=cc.RandomK(0.3), min_size=9),
    "DPSGD": partial(gossiping, cc.DPSGD),
    "Choco": partial(gossiping, cc.Choco, compressor=cc.Sign()),
    "DeepSqueeze": partial(gossiping, cc.DeepSqueeze, compressor=cc.TopK(0.3)),
    "DCD": partial(gossiping, cc.DCD, compressor=cc.QSGD(12)),
    "ECD": partial(gossiping, cc.ECD, compressor=cc.TopK(0.9)),
}
SAVED_AFTER, CONTINUED = range(3), range(3, 6)


@contextlib.contextmanager
def one_rank():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def recorded(make):
    run = Run(make)
    weights = run.train(SAVED_AFTER)
    states = copy.deepcopy([each.state_dict() for each in run.held])
    return {"weights": weights, "states": states, "continued": run.train(CONTINUED)}


if __name__ == "__main__":
    with one_rank():
        torch.save({name: recorded(make) for name, make in RUNS.items()}, sys.argv[1])
