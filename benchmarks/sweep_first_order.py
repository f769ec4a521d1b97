"""MicroAdam, the 8-bit optimizers and GaLore, on inputs that they were not tuned to."""

import io
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import micro_adam
from benchmarks.harness import Options, peer
from benchmarks.models import Model, hand_over
from benchmarks.sweep import Case, Race, cases, sweep

Make = Callable[..., torch.optim.Optimizer]

FUSED = partial(torch.optim.AdamW, fused=True)
OURS: dict[str, Make] = {
    "MicroAdam": micro_adam.MicroAdam,
    "AdamW": micro_adam.AdamW8bit,
    "Adam": micro_adam.Adam8bit,
    "SGD": partial(micro_adam.SGD8bit, momentum=0.9),
    "RMSprop": micro_adam.RMSprop8bit,
    "Adagrad": micro_adam.Adagrad8bit,
    "Lion": micro_adam.Lion8bit,
}
MODELS = [
    "gpt2",
    "llama-135m",
    "vit-base",
    "resnet50",
    "resnet50-channels-last",
    "tiny-tensors",
    "one-odd-tensor",
]
VARIANTS = {
    "k_init=0.001": {"k_init": 0.001},
    "k_init=0.05": {"k_init": 0.05},
    "m=40": {"m": 40},
    "quant 32": {"quant_block_size": 32},
    "quant 100000": {"quant_block_size": 100000},
    "topk 1024": {"topk_block_size": 1024},
    "topk 32768": {"topk_block_size": 32768},
    "alpha=0.1": {"alpha": 0.1},
}


def steps(options: Options) -> None:
    def race(case: Case) -> Race:
        model = case.build(options)
        fused = FUSED(model.parameters).step
        pairs = {name: (make(model.parameters).step, fused) for name, make in OURS.items()}
        return Race(pairs, model.refresh, warm_up=10)

    sweep("A step, against fused AdamW", cases(MODELS, "resnet50", options), race, options)


def variants(options: Options) -> None:
    def race(case: Case) -> Race:
        model = case.build(options)
        fused = FUSED(model.parameters).step
        pairs = {
            name: (micro_adam.MicroAdam(model.parameters, **variant).step, fused)
            for name, variant in VARIANTS.items()
        }
        return Race(pairs, model.refresh, warm_up=40)

    rows = [Case("resnet50", dtype) for dtype in options.dtypes]
    sweep("MicroAdam's options, against fused AdamW", rows, race, options)


def _first_step(make: Make, model: Model) -> Callable[[], None]:
    return lambda: make(model.parameters).step()


def _stepped(make: Make, model: Model) -> torch.optim.Optimizer:
    optimizer = make(model.parameters)
    model.refresh()
    optimizer.step()
    return optimizer


def _save(make: Make, model: Model) -> Callable[[], None]:
    optimizer = _stepped(make, model)
    return lambda: torch.save(optimizer.state_dict(), io.BytesIO())


def _load(make: Make, model: Model) -> Callable[[], None]:
    optimizer, file = _stepped(make, model), io.BytesIO()
    torch.save(optimizer.state_dict(), file)

    def load() -> None:
        file.seek(0)
        optimizer.load_state_dict(torch.load(file))

    return load


def _in_backward(make: Make, model: Model) -> Callable[[], None]:
    """AdamW does it as PyTorch's tutorial says, with an optimizer for each parameter."""
    weights = [torch.nn.Parameter(weight.detach()) for weight in model.parameters]
    if make is FUSED:
        for weight in weights:
            own = make([weight])
            weight.register_post_accumulate_grad_hook(lambda _, o=own: (o.step(), o.zero_grad())[0])
    else:
        micro_adam.step_in_backward(make(weights))
    return lambda: hand_over(weights, [weight.grad for weight in model.parameters]).backward()


def _sharded(make: Make, model: Model) -> Callable[[], None]:
    mesh = init_device_mesh(model.parameters[0].device.type, (1,))
    model.refresh()
    weights = []
    for plain in model.parameters:
        weights.append(torch.nn.Parameter(DTensor.from_local(plain.detach(), mesh, [Shard(0)])))
        weights[-1].grad = DTensor.from_local(plain.grad, mesh, [Shard(0)])
    return make(weights).step


USES = {
    "first step": _first_step,
    "save": _save,
    "load": _load,
    "in backward": _in_backward,
    "DTensors": _sharded,
}


def uses(options: Options) -> None:
    def race(make: Make, case: Case) -> Race:
        model = case.build(options)
        pairs = {name: (use(make, model), use(FUSED, model)) for name, use in USES.items()}
        return Race(pairs, model.refresh)

    rows = [Case(name) for name in ("resnet50", "llama-135m", "tiny-tensors")]
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    for name in "MicroAdam", "AdamW":
        title = f"Other uses of {OURS[name].__name__}, against fused AdamW"
        sweep(title, rows, partial(race, OURS[name]), options)
    dist.destroy_process_group()


def galore(options: Options) -> None:
    if not (authors := peer("galore_torch")):
        return

    def race(case: Case) -> Race:
        model = case.build(options)

        def step_of(make: Make, gap: int) -> Callable[[], None]:
            matrices, rest = (
                [p for p in model.parameters if (p.ndim == 2) == kind] for kind in (True, False)
            )
            projected = {"rank": 64, "update_proj_gap": gap, "scale": 0.25, "proj_type": "std"}
            return make([{"params": matrices, **projected}, {"params": rest}]).step

        makers = micro_adam.GaLoreAdamW, partial(authors.GaLoreAdamW, no_deprecation_warning=True)
        gaps = {"step": 1 << 30, "refresh": 1}
        return Race(
            {name: tuple(step_of(make, gap) for make in makers) for name, gap in gaps.items()},
            model.refresh,
            1,
        )

    rows = cases(
        ["llama-layers", "mlp-2m", "small-odd-tensor", "tiny-matrices"], "llama-layers", options
    )
    sweep("GaLoreAdamW at rank 64, against galore-torch", rows, race, options)
