"""Compressed exchanges and whole steps on two ranks, with loopback at its full speed."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import comm_compressors as cc
from benchmarks.bench_compressors import hooked
from benchmarks.harness import Options
from benchmarks.models import Model, Weights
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
        "SignSGD": (cc.SignSGD(weights, **sgd).step, Method(weights).sign_sgd),
        "DGC": (
            cc.DGC(weights, compressor=cc.TopK(0.01), **sgd).step,
            Method(weights, Largest).error_feedback,
        ),
        "DPSGD": (gossip(cc.DPSGD), Method(weights, dtype=weights[0].dtype).dpsgd),
        "Choco": (gossip(cc.Choco, **signs), Method(weights).choco),
        "DeepSqueeze": (gossip(cc.DeepSqueeze, **signs), Method(weights).deep_squeeze),
        "DCD": (gossip(cc.DCD, compressor=cc.Half()), Method(weights).dcd),
        "ECD": (gossip(cc.ECD, compressor=cc.Half()), Method(weights).ecd),
    }


def _backward(wrapped: torch.nn.Module, model: Model) -> Callable[[], None]:
    def backward() -> None:
        wrapped.zero_grad()
        wrapped([weight.grad for weight in model.parameters]).backward()

    return backward


def _copies(model: Model) -> list[torch.Tensor]:
    return [weight.detach().clone() for weight in model.parameters]


def hook_pairs(model: Model) -> Pairs:
    fp16, power = "PyTorch's fp16 hook", "PyTorch's PowerSGD, rank 1"
    against = {
        "Half(), no feedback": fp16,
        "LowRank(1)": power,
        "Sign()": power,
        "TopK(0.01)": power,
    }
    names = fp16, power, *against
    passes = {name: _backward(hooked(name, _copies(model))[0], model) for name in names}
    return {ours: (passes[ours], passes[theirs]) for ours, theirs in against.items()}


def scatter_pairs(model: Model) -> Pairs:
    def sharded(compressor: cc.Compressor | None, **options: bool) -> Callable[[], None]:
        module = Weights([weight.contiguous() for weight in _copies(model)])
        policy = MixedPrecisionPolicy(reduce_dtype=None if compressor else torch.bfloat16)
        fully_shard(module, mp_policy=policy)
        if compressor:
            cc.compress_fsdp(module, compressor, **options)
        return _backward(module, model)

    peer = sharded(None)
    return {
        "Half(), no feedback": (sharded(cc.Half(), error_feedback=False), peer),
        "Sign()": (sharded(cc.Sign()), peer),
        "TopK(0.01)": (sharded(cc.TopK(0.01)), peer),
    }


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


def scatters(options: Options) -> None:
    title = "A pass under FSDP2, against its own reduction in bfloat16"
    on_two_ranks(_sweep, title, scatter_pairs, dataclasses.replace(options, dtypes=[torch.float32]))
