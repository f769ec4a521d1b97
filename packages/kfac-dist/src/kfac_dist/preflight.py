"""Checks at the start. They ask what holds for all ranks alike, so that none is left waiting."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from cuda_tools import Ranks, checks, sharding
from kfac_dist.layers import Layer
from kfac_dist.options import Options
from kfac_dist.plan import Plan, local_owners
from kfac_dist.summary import decomposed_bytes


def check_agreement(
    ranks: Ranks, layers: list[Layer], options: Options, constants: Mapping[str, Any]
) -> None:
    forms = {f"layer {layer.name!r}": (layer.a.form, layer.g.form) for layer in layers}
    described = {**vars(options), **forms, **constants}
    ranks.require_agreement({name: str(value) for name, value in described.items()})


def check_ddp(ranks: Ranks, ddp_group: "dist.ProcessGroup | None") -> None:
    if ddp_group is None or ranks.size == 1:
        return
    ours, theirs = map(dist.get_process_group_ranks, (ranks.group, ddp_group))
    if ours != theirs:
        raise ValueError(
            f"DDP averages over the ranks {theirs}, but the preconditioner spans {ours}; "
            "make it after wrapping the model, or pass process_group"
        )


def check_no_scaler() -> None:
    """A scale that is left in G stops all learning."""
    for scaler in sharding.live_instances(torch.amp.GradScaler):
        if scaler.is_enabled() and scaler._per_optimizer_states:  # it has just unscaled
            raise ValueError(
                "a GradScaler is at work, so pass it as grad_scaler; "
                "if it does not scale this model's loss, pass grad_scaler=lambda: 1"
            )


def check_memory(layers: list[Layer], plan: Plan, options: Options) -> None:
    """Every rank checks the most that any will hold."""
    owners, teams = local_owners(layers, options.ranks), options.ranks // options.workers
    most: collections.Counter[torch.device] = collections.Counter()
    for rank in range(options.ranks if options.local_factors else teams):
        needed: collections.Counter[torch.device] = collections.Counter()
        for layer, team in plan.team_of.items():
            for form in (factor.form for factor in layer.factors.values()):
                if not options.local_factors or owners[layer] == rank:
                    needed[layer.device] += 2 * form.nbytes
                if team == rank % teams:
                    needed[layer.device] += decomposed_bytes(form, options)
        most |= needed
    advice = "lower max_factor_size or grad_worker_fraction, or list layers in skip_layers"
    for device, size in most.items():
        checks.fits("KFACPreconditioner", size, device, advice)
