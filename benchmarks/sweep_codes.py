"""The compressors' codes and the building blocks, on inputs that they were not tuned to."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch

import comm_compressors as cc
from benchmarks import bench_blocks, bench_compressors
from benchmarks.harness import Options
from benchmarks.models import SHAPES, random_gradients
from benchmarks.sweep import Case, Race, cases, sweep
from comm_compressors.parts import Layout, Part


def _encoders(code: str, gradients: list[torch.Tensor]) -> tuple[Callable[[], object], ...]:
    compressor, plain, feedback = bench_compressors.CODES[code]
    residuals = [(g.new_zeros(len(g) + 1),) * 2 if feedback else None for g in gradients]
    layout = Layout(
        [
            Part(compressor, g.shape, g, cc.Key(), e)
            for g, e in zip(gradients, residuals, strict=True)
        ]
    )
    buffer = gradients[0].new_zeros(layout.nbytes, dtype=torch.uint8)
    operands = [(g, torch.zeros_like(g), torch.zeros_like(g)) for g in gradients]
    return partial(layout.encode, buffer, 0), lambda: [plain(*some) for some in operands]


def codecs(options: Options) -> None:
    def race(case: Case) -> Race:
        lengths = [math.prod(shape) // 8 * 8 for shape in SHAPES[case.model]]  # as the peer needs
        pool = random_gradients(sum(lengths), case.gradients, options.device)
        codes = bench_compressors.CODES
        return Race({code.split()[0]: _encoders(code, pool.split(lengths)) for code in codes})

    models = ["resnet50", "llama-layers", "tiny-tensors", "one-odd-tensor"]
    rows = cases(models, "resnet18", dataclasses.replace(options, dtypes=[torch.float32]))
    sweep("Encoding, against plain PyTorch", rows, race, options)


def blocks(options: Options) -> None:
    def race(case: Case) -> Race:
        length = sum(map(math.prod, SHAPES[case.model])) // 4096 * 4096  # as the peers need
        x = random_gradients(length, case.gradients, options.device).to(case.dtype)
        return Race({ours.name: (ours.call, plain) for ours, plain in bench_blocks.pairs_for(x)})

    rows = cases(["tiny-tensors", "resnet50"], "resnet18", options)
    sweep("The building blocks, against plain PyTorch", rows, race, options)
