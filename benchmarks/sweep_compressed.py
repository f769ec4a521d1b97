"""Compressed exchanges and whole steps on two ranks, with loopback at its full speed."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist

import comm_compressors as cc
from benchmarks.bench_compressors import hooked
from benchmarks.harness import Options
from benchmarks.models import Model
from benchmarks.plain_compressed import CONSENSUS, LR, MOMENTUM, Largest, Method, local_sgd
from benchmarks.ranks import on_two_ranks
from benchmarks.sweep import Case, Race, cases, sweep

Pairs = dict[str, tuple[Callable[[], object], Callable[[], object]]]

MODELS = ["resnet18", "resnet18-channels-last", "llama-layers", "tiny-tensors", "small-odd-tensor"]


def step_pairs(model: Model) -> Pairs:
    """Both sides compress every tensor, and gossip around the same fused SGD."""
    weights = model.parameters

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


def _backward(hook: str, model: Model) -> Callable[[], None]:
    wrapped, _ = hooked(hook, [weight.detach().clone() for weight in model.parameters])

    def backward() -> None:
        wrapped.zero_grad()
        wrapped([weight.grad for weight in model.parameters]).backward()

    return backward


def hook_pairs(model: Model) -> Pairs:
    fp16, power = "PyTorch's fp16 hook", "PyTorch's PowerSGD, rank 1"
    peers = {name: _backward(name, model) for name in (fp16, power)}
    against = {
        "Half(), no feedback": fp16,
        "LowRank(1)": power,
        "Sign()": power,
        "TopK(0.01)": power,
    }
    return {ours: (_backward(ours, model), peers[theirs]) for ours, theirs in against.items()}


def _sweep(title: str, pairs_of: Callable[[Model], Pairs], options: Options) -> None:
    def race(case: Case) -> Race:
        model = case.build(options)
        return Race(pairs_of(model), lambda: (model.refresh(), dist.barrier()), warm_up=3)

    rows = (dataclasses.replace(case, threads=1) for case in cases(MODELS, "llama-layers", options))
    sweep(title, dict.fromkeys(rows), race, options)


def steps(options: Options) -> None:
    on_two_ranks(_sweep, "A step, against plain PyTorch", step_pairs, options)


def hooks(options: Options) -> None:
    title = "A backward pass under DDP, against the fp16 hook for Half and else PowerSGD's"
    on_two_ranks(_sweep, title, hook_pairs, dataclasses.replace(options, dtypes=[torch.float32]))
