"""Reading the checkpoints of DeePMD-kit's LKF optimizer."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import StateDict

import cuda_tools
from lkf import layout
from lkf.covariance import DEFERRED, MOST_GROWTH


def converted(
    saved: StateDict, group: Mapping[str, Any], described: Mapping[str, Any]
) -> StateDict:
    """Return the checkpoint in our format. Options that it lacks come from `group`."""
    theirs = saved["param_groups"][0]
    state = saved["state"][theirs["params"][0]]
    sizes = layout.block_sizes([w.numel() for w in group["params"]], theirs["block_size"])
    if (listed := [int(size) for size in state["params_packed_index"]]) != sizes:
        raise ValueError(f"its blocks have the sizes {listed}, and this model's {sizes}")
    blocks = state["P"]
    if [tuple(block.shape) for block in blocks] != [(size, size) for size in sizes]:
        raise ValueError(
            f"it holds {len(blocks)} matrices for {len(sizes)} blocks, or some of another size; "
            "with several ranks, DeePMD-kit saves only the first rank's"
        )
    values = torch.cat(
        [cuda_tools.pack_triangle(block.detach().cpu().double()) for block in blocks]
    )
    # The growth so far is not recorded, but is at least this. A power of two divides exactly.
    largest = max(block.diagonal().max().item() for block in blocks) / (group["p0_weight"] or 1)
    growth = 2.0 ** math.floor(math.log2(min(max(1, largest), MOST_GROWTH)))
    ours = {
        "covariance": values.div_(growth),
        "deferred": values.new_zeros(DEFERRED * sum(sizes)),
        "scalars": values.new_tensor([float(state["kalman_lambda"]), growth]),
        "step": 0,
        **described,
    }
    return {"state": {theirs["params"][0]: ours}, "param_groups": [{**group, **theirs}]}
