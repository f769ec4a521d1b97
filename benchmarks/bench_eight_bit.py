"""The 8-bit optimizers beside fused AdamW, bitsandbytes and torchao."""

from functools import partial

import torch

from benchmarks.harness import Options, compare, peer
from benchmarks.models import Model
from micro_adam import AdamW8bit, Lion8bit

STATE_TRAFFIC = 2 * (1 + 4 / 256)


def step(options: Options) -> None:
    names = ("bitsandbytes.optim", "torchao.optim") if options.slow_peers else ()
    peers = {name.split(".")[0]: module for name in names if (module := peer(name))}
    # torchao compiles once for each shape and rank, which is more often than PyTorch allows.
    torch._dynamo.config.recompile_limit = 1000
    for name in options.models:
        for dtype in options.dtypes:
            model, size = Model(name, dtype, options.device), dtype.itemsize
            for ours, states in (AdamW8bit, 2), (Lion8bit, 1):
                fused = partial(torch.optim.AdamW, fused=True)
                contenders = [
                    model.contender(ours.__name__, ours, 3 * size + states * STATE_TRAFFIC),
                    model.contender("AdamW(fused=True)", fused, 7 * size),
                ]
                for package, module in peers.items():
                    if theirs := getattr(module, ours.__name__, None):
                        contenders.append(model.contender(package, theirs))
                compare(
                    f"{name}, {dtype}", contenders, model.elements, options, refresh=model.refresh
                )
