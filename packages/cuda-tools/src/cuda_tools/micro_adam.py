"""MicroAdam's fused step."""

from collections.abc import Sequence

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch
from cuda_tools.micro_adam_format import STATISTICS, MicroAdamSettings
from cuda_tools.reference import micro_adam as reference
from cuda_tools.state import Item, finish_step


def micro_adam_step(
    groups: Sequence[tuple[MicroAdamSettings, Sequence[Item]]],
    non_finite: torch.Tensor,
    *,
    statistics: bool = False,
) -> dict[str, torch.Tensor]:
    """Take one step for tensors on one device, in one native call, and advance their step counts.

    Gradient elements that are NaN or infinite count as zero, and their number is added to the int64
    scalar `non_finite`. With `statistics`, the result holds sums over all elements, by name.
    """
    device = non_finite.device
    sums = None
    if statistics:
        blocks = sum(
            -(-weight.numel() // settings.topk_block_size)
            for settings, items in groups
            for weight, *_ in items
        )
        sums = torch.zeros(blocks, len(STATISTICS), dtype=torch.float32, device=device)
    dispatch(device, _core.micro_adam, reference.micro_adam, list(groups), non_finite, sums)
    finish_step([item for _, items in groups for item in items])
    return {} if sums is None else dict(zip(STATISTICS, sums.sum(0), strict=True))
