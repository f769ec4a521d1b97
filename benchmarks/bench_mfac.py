"""M-FAC's step with a full window, beside the published step in plain PyTorch."""

import dataclasses
from functools import partial

import torch

from benchmarks.harness import Contender, Options, compare
from benchmarks.models import Model
from benchmarks.plain_mfac import PlainMFAC
from sparse_mfac import DenseMFAC, SparseMFAC


def _filled(model: Model, name: str, m: int, *, sparse: bool, use_bf16: bool) -> Contender:
    size = 2 if use_bf16 else 4
    # The window is read twice and the error rewritten; a gradient is read and a weight rewritten.
    traffic = 12 + (2 * m * 0.01 * (size + 2) + 2 * size if sparse else (2 * m + 1) * size)
    make = partial(SparseMFAC if sparse else DenseMFAC, m=m, damp=1e-2, use_bf16=use_bf16)
    contender = model.contender(name, make, traffic)
    for _ in range(m):
        model.refresh()
        contender.call()
    return contender


def _run(options: Options, name: str, m: int, *, sparse: bool, gradients: str = "normal") -> None:
    model = Model(name, torch.float32, options.device, gradients)
    contenders = [
        _filled(model, "SparseMFAC" if sparse else "DenseMFAC", m, sparse=sparse, use_bf16=False),
        _filled(model, "  use_bf16", m, sparse=sparse, use_bf16=True),
    ]
    if options.slow_peers:
        plain = partial(PlainMFAC, m=m, k_init=0.01 if sparse else None)
        contenders.append(model.contender("plain PyTorch", plain))
    title = f"{name}, m={m}, {gradients} gradients"
    compare(title, contenders, model.elements, options, refresh=model.refresh)


def step(options: Options) -> None:
    _run(options, "mlp-2m", 256, sparse=True)
    _run(options, "mlp-2m", 256, sparse=True, gradients="loud")
    _run(options, "resnet18", 1024, sparse=True)
    _run(options, "mlp-2m", 256, sparse=False)


def scaling(options: Options) -> None:
    alone = dataclasses.replace(options, slow_peers=False)
    for sparse, m in (True, 256), (False, 25):
        for name, rows in ("mlp-2m", m), ("mlp-20m", m), ("mlp-2m", 10 * m):
            _run(alone, name, rows, sparse=sparse)
