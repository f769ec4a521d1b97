"""Whole steps of the centralized and decentralized optimizers, on two ranks."""

import dataclasses
from collections.abc import Callable

import torch.distributed as dist

import comm_compressors as cc
from benchmarks.harness import Options
from benchmarks.plain_compressed import CONSENSUS, LR, MOMENTUM, Largest, Method, Weights, local_sgd
from benchmarks.ranks import on_two_ranks
from benchmarks.sweep import Case, Race, cases, sweep

MODELS = ["resnet18", "resnet18-channels-last", "llama-layers", "tiny-tensors", "small-odd-tensor"]


def pairs_for(weights: Weights) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Both sides compress every tensor, and gossip around the same fused SGD."""

    def gossip(kind: Callable[..., cc.Choco], **options: object) -> Callable[[], object]:
        optimizer = kind(local_sgd(weights), topology="ring", min_size=0, **options)
        return lambda: (optimizer.step(), optimizer.finish())

    sgd = {"lr": LR, "momentum": MOMENTUM, "min_size": 0}
    signs = {"compressor": cc.Sign(), "consensus_stepsize": CONSENSUS}
    return {
        "EFSignSGD": (cc.EFSignSGD(weights, **sgd).step, Method(weights).error_feedback),
        "DGC": (
            cc.DGC(weights, compressor=cc.TopK(0.01), **sgd).step,
            Method(weights, Largest).error_feedback,
        ),
        "DPSGD": (gossip(cc.DPSGD), Method(weights).dpsgd),
        "Choco": (gossip(cc.Choco, **signs), Method(weights).choco),
        "DeepSqueeze": (gossip(cc.DeepSqueeze, **signs), Method(weights).deep_squeeze),
        "DCD": (gossip(cc.DCD, compressor=cc.Half()), Method(weights).dcd),
    }


def _sweep(options: Options) -> None:
    def race(case: Case) -> Race:
        model = case.build(options)
        return Race(pairs_for(model.parameters), lambda: (model.refresh(), dist.barrier()))

    rows = (dataclasses.replace(case, threads=1) for case in cases(MODELS, "llama-layers", options))
    sweep("A step on two ranks, against plain PyTorch", dict.fromkeys(rows), race, options)


def steps(options: Options) -> None:
    on_two_ranks(_sweep, options)
