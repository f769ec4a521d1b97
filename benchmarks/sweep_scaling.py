"""Whether time and memory grow faster than the job, in a short run of each method on an MLP."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import comm_compressors as cc
import micro_adam
from benchmarks import networks
from benchmarks.harness import Contender, Options, peak_bytes, ratio, time_in_turns
from kfac_dist import KFACPreconditioner
from lkf import LKFOptimizer
from sparse_mfac import DenseMFAC, SparseMFAC

Step = Callable[[torch.Tensor], object]
Method = Callable[[nn.Module], tuple[Any, Step]]
"""Returns what has a `state_dict`, and a function that trains on a batch."""

# The usual (width, depth) and ten times the weights.
GROWTHS = {"wider": ((1000, 4), (3163, 4)), "deeper": ((128, 100), (128, 1000))}


def _training(model: nn.Module, step: Callable[[], object]) -> Step:
    return lambda x: (model(x).square().mean().backward(), step(), model.zero_grad())


def _optimizing(make: Callable[..., Any], **options: Any) -> Method:
    def method(model: nn.Module) -> tuple[Any, Step]:
        optimizer = make(model.parameters(), **options)
        return optimizer, _training(model, optimizer.step)

    return method


def _in_backward(parameters: Any) -> micro_adam.AdamW8bit:
    optimizer = micro_adam.AdamW8bit([{"params": [parameter]} for parameter in parameters])
    micro_adam.step_in_backward(optimizer)
    return optimizer


def _choco(parameters: Any) -> cc.Choco:
    return cc.Choco(torch.optim.SGD(parameters, 1e-3), compressor=cc.Sign(), topology="ring")


def _filtering(model: nn.Module) -> tuple[Any, Step]:
    optimizer = LKFOptimizer(model.parameters(), block_size=64)
    return optimizer, lambda x: optimizer.update(model(x), x)


def _preconditioning(model: nn.Module) -> tuple[Any, Step]:
    kfac = KFACPreconditioner(model, factor_update_steps=1)
    return kfac, _training(model, kfac.step)


def _exchanging(compressor: cc.Compressor, model: nn.Module) -> tuple[Any, Step]:
    wrapped = nn.parallel.DistributedDataParallel(model)
    return cc.compress_ddp(wrapped, compressor), _training(wrapped, tuple)


# Each with what its widths are divided by, as some keep far more than a few bytes for a weight.
METHODS: dict[str, tuple[Method, int]] = {
    "torch.optim.AdamW": (_optimizing(torch.optim.AdamW, fused=True), 1),
    "MicroAdam": (_optimizing(micro_adam.MicroAdam), 1),
    "AdamW8bit": (_optimizing(micro_adam.AdamW8bit), 1),
    "in backward, a group each": (_optimizing(_in_backward), 1),
    "GaLoreAdamW8bit": (_optimizing(micro_adam.GaLoreAdamW8bit, rank=32), 1),
    "SparseMFAC": (_optimizing(SparseMFAC, m=64), 1),
    "DenseMFAC": (_optimizing(DenseMFAC, m=4), 1),
    "LKFOptimizer": (_filtering, 8),
    "KFACPreconditioner": (_preconditioning, 4),
    "compress_ddp, TopK": (partial(_exchanging, cc.TopK(0.01)), 1),
    "compress_ddp, LowRank": (partial(_exchanging, cc.LowRank(1)), 1),
    "EFSignSGD": (_optimizing(cc.EFSignSGD, lr=1e-3), 1),
    "Choco": (_optimizing(_choco), 1),
}


def _run(method: Method, width: int, depth: int, device: torch.device) -> None:
    """Build a model, train it for three steps, and load a checkpoint."""
    layers, x, _ = networks.mlp(width, depth, 8)
    # Without skips, a thousand layers would leave no gradient.
    for linear in layers[1::2]:
        linear.register_forward_hook(lambda _, inputs, output: inputs[0] + 0.1 * output)
    held, step = method(layers[1::2].to(device))
    for _ in range(3):
        step(x.to(device))
    held.load_state_dict(held.state_dict())


def scaling(options: Options) -> None:
    print("\nTen times the weights: growth of time, and of peak memory")
    print(f"{'':28}", *(f"{growth:>13}" for growth in GROWTHS), sep=" | ")
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    for name, (method, divisor) in METHODS.items():
        cells = []
        for sizes in GROWTHS.values():
            runs = [
                partial(_run, method, width // divisor, depth, options.device)
                for width, depth in sizes
            ]
            wall, _ = time_in_turns([*map(Contender, ("usual", "large"), runs)], options, warm_up=1)
            usual, large = (peak_bytes(run, options.device) for run in runs)
            cells.append(f"{ratio(wall, 'large', 'usual'):6.1f} {large / usual:6.1f}")
        print(f"{name:28}", *cells, sep=" | ", flush=True)
    dist.destroy_process_group()
