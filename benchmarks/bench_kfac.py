"""A whole training step that refreshes all of K-FAC, and the bytes that two ranks exchange."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from benchmarks import networks
from benchmarks.harness import Contender, Options, compare, peer
from benchmarks.ranks import on_two_ranks
from kfac_dist import KFACPreconditioner

NETWORKS = {"ResNet-20": networks.resnet20, "transformer": networks.transformer}
OTHER_NETWORKS = {
    "ResNet-20, batch 8": networks.small_batch_resnet20,
    "wide CNN": networks.wide_cnn,
    "wide MLP": partial(networks.mlp, 1500, 3, 256),
    "small MLP": partial(networks.mlp, 33, 8, 32),
}
EVERY_STEP = {"factor_update_steps": 1, "inv_update_steps": 1}


def training_step(
    network: str,
    device: torch.device,
    attach: Callable[..., Any] | None,
    dtype: torch.dtype = torch.float32,
) -> Callable[[], None]:
    torch.manual_seed(0)
    model, x, labels = (part.to(device) for part in (NETWORKS | OTHER_NETWORKS)[network]())
    optimizer, attached = torch.optim.SGD(model.parameters(), 1e-3, 0.9), attach and attach(model)

    def step() -> None:
        optimizer.zero_grad()
        x.normal_()
        if hasattr(attached, "forward_and_backward"):
            attached.setup_loss_call(cross_entropy, attached.setup_model_call(model, x), labels)
            attached.forward_and_backward()
        else:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = cross_entropy(model(x), labels)
            loss.backward()
            if attached:
                attached.step()
        optimizer.step()

    return step


def _asdl(asdl: Any, size: int, model: torch.nn.Module) -> Any:
    ignored = [torch.nn.BatchNorm2d, torch.nn.LayerNorm]
    config = asdl.PreconditioningConfig(
        data_size=size, damping=1e-3, ema_decay=0.05, ignore_modules=ignored
    )
    return asdl.KfacGradientMaker(model, config, fisher_type=asdl.FISHER_EMP)


# ASDL marks profiler ranges, which a CPU build of PyTorch refuses.
@mock.patch.object(torch.cuda.nvtx, "_nvtx", SimpleNamespace(rangePushA=id, rangePop=int))
def step(options: Options) -> None:
    kfac, asdl = (peer(name) if options.slow_peers else None for name in ("kfac", "asdl"))
    for network, make in NETWORKS.items():
        model, _, labels = make()
        for method in "eigen", "inverse":
            attaching = {
                "KFACPreconditioner": partial(
                    KFACPreconditioner, compute_method=method, **EVERY_STEP
                )
            }
            if kfac:
                attaching["kfac-pytorch"] = partial(
                    kfac.preconditioner.KFACPreconditioner, compute_method=method
                )
            if asdl and method == "inverse":
                attaching["ASDL"] = partial(_asdl, asdl, len(labels))
            contenders = [
                Contender(name, training_step(network, options.device, attach))
                for name, attach in (attaching | {"SGD alone": None}).items()
            ]
            compare(
                f"{network}, {method}",
                contenders,
                sum(map(torch.numel, model.parameters())),
                options,
            )


def _loopback_bytes() -> int:
    dist.barrier()
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def _count_traffic(with_peer: bool) -> None:
    attaching = {
        "KFACPreconditioner": KFACPreconditioner,
        "  inverse": partial(KFACPreconditioner, compute_method="inverse"),
        "  half_transfers": partial(KFACPreconditioner, half_transfers=True),
        "  overlapped": partial(KFACPreconditioner, reduce_factors="overlapped"),
    }
    if with_peer:
        attaching["kfac-pytorch"] = peer("kfac").preconditioner.KFACPreconditioner
    for network in NETWORKS:
        for name, attach in attaching.items():
            intervals = partial(attach, factor_update_steps=1, inv_update_steps=10)
            train = training_step(network, torch.device("cpu"), intervals)
            before = _loopback_bytes()
            for _ in range(10):
                train()
            sent = _loopback_bytes() - before
            print(f"{network:12}{name:20}{sent / 1e6:8.1f} MB", flush=True)


def traffic(options: Options) -> None:
    """Gradients are not averaged, so all that Linux counts on loopback is K-FAC's."""
    print("\nBytes on loopback in ten steps on two ranks, with one round of decompositions")
    on_two_ranks(_count_traffic, bool(peer("kfac")))
