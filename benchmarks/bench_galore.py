"""GaLore beside galore-torch on one matrix, and the memory that stepping in backward saves."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch

import micro_adam
from benchmarks.harness import Contender, Options, compare, peak_bytes, peer
from benchmarks.models import Model

RANK, WINDOW = 128, 200


def _contenders(model: Model, gap: int, options: Options) -> list[Contender]:
    makers = {"GaLoreAdamW": micro_adam.GaLoreAdamW, "GaLoreAdamW8bit": micro_adam.GaLoreAdamW8bit}
    if options.slow_peers and (authors := peer("galore_torch")):
        makers["galore-torch"] = partial(authors.GaLoreAdamW, no_deprecation_warning=True)
    group = {"rank": RANK, "update_proj_gap": gap, "scale": 0.25, "proj_type": "std"}
    return [
        model.contender(name, lambda params, make=make: make([{"params": params, **group}]))
        for name, make in makers.items()
    ]


def _window(step: Callable[[], object], model: Model) -> None:
    for _ in range(WINDOW):
        model.refresh()
        step()


def _energy_kept(device: torch.device) -> float:
    """Return the randomized basis's share of the best one's energy, for singular values i**-0.5."""
    left, right = torch.linalg.qr(torch.randn(2, 2048, 2048, device=device)).Q
    values = torch.arange(1, 2049, device=device) ** -0.5
    weight = torch.nn.Parameter(torch.zeros_like(left))
    weight.grad = left * values @ right.T
    optimizer = micro_adam.GaLoreAdamW([weight], rank=RANK)
    optimizer.step()
    image = weight.grad @ optimizer.bases(weight)["right"]
    return (image.square().sum() / values[:RANK].square().sum()).item()


def galore(options: Options) -> None:
    print(f"\nA randomized refresh keeps {_energy_kept(options.device):.1%} of the best energy")
    few_rounds = dataclasses.replace(options, rounds=min(options.rounds, 3))
    for dtype in options.dtypes:
        model = Model("2048x2048", dtype, options.device)
        title = f"a step with a refresh, rank {RANK}, {dtype}"
        compare(
            title, _contenders(model, 1, options), model.elements, options, refresh=model.refresh
        )
        windows = [
            dataclasses.replace(contender, call=partial(_window, contender.call, model))
            for contender in _contenders(model, WINDOW, options)
        ]
        compare(
            f"a window of {WINDOW} steps, {dtype}", windows, model.elements, few_rounds, warm_up=1
        )


def _training_peak(
    make: Callable[..., torch.optim.Optimizer], in_backward: bool, device: torch.device
) -> int:
    layers = [
        torch.nn.TransformerEncoderLayer(768, 12, 3072, 0.0, device=device) for _ in range(12)
    ]
    model = torch.nn.Sequential(*layers)
    optimizer = make(model.parameters())
    if in_backward:
        micro_adam.step_in_backward(optimizer)

    def iteration() -> None:
        model(torch.randn(128, 1, 768, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    iteration()
    held = sum(p.nbytes for p in model.parameters()) + sum(optimizer.memory_usage().values())
    return held + peak_bytes(iteration, device)


def backward_memory(options: Options) -> None:
    print("\nPeak MB of an iteration: 12 layers of width 768 (85M parameters), 128 tokens, float32")
    print(f"{'':16} | ordinary | step_in_backward")
    for name, own in {"MicroAdam": {}, "AdamW8bit": {}, "GaLoreAdamW8bit": {"rank": RANK}}.items():
        make = partial(getattr(micro_adam, name), **own)
        peaks = [_training_peak(make, mode, options.device) / 1e6 for mode in (False, True)]
        print(f"{name:16} | {peaks[0]:8.0f} | {peaks[1]:16.0f}")
