"""MicroAdam's step beside fused AdamW, plain PyTorch and its authors' CUDA implementation."""

from functools import partial

import torch

from benchmarks.harness import Options, compare, peer
from benchmarks.models import Model
from benchmarks.plain_micro_adam import PlainMicroAdam
from micro_adam import MicroAdam

WINDOW = 10
# Codes and bounds are read and written, the window is read, and one of its rows is written.
STATE_TRAFFIC = 2 * (0.5 + 4 / 64) + 4 * (WINDOW + 1) * 0.01


def step(options: Options) -> None:
    for name in options.models:
        for dtype in options.dtypes:
            model, size = Model(name, dtype, options.device), dtype.itemsize
            contenders = [
                model.contender("MicroAdam", MicroAdam, 3 * size + STATE_TRAFFIC),
                model.contender(
                    "AdamW(fused=True)", partial(torch.optim.AdamW, fused=True), 7 * size
                ),
            ]
            if options.slow_peers:
                contenders.append(model.contender("plain PyTorch", PlainMicroAdam))
                # It takes only contiguous bfloat16 gradients on a GPU.
                fits = (
                    options.device.type == "cuda" and dtype == torch.bfloat16 and "last" not in name
                )
                if fits and (authors := peer("ista_daslab_optimizers")):
                    make = partial(authors.MicroAdam, m=WINDOW, lr=1e-3, quant_block_size=64)
                    contenders.append(model.contender("ista-daslab-optimizers", make))
            title = f"{name}, {dtype}"
            compare(
                title, contenders, model.elements, options, refresh=model.refresh, warm_up=WINDOW
            )
