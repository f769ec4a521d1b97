"""Moving between parameters of any dtype and layout and flat float32 vectors."""

from collections.abc import Iterable

import torch

import cuda_tools
from cuda_tools import RuleSettings

DESCENT = cuda_tools.rules.Descent()


def flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format).view(-1)


def descend(
    moves: Iterable[tuple[RuleSettings, torch.Tensor, torch.Tensor, int]], step: int
) -> None:
    """Move each weight against a flat direction. The number keys its stochastic rounding."""
    groups = [
        (settings, [(weight, direction.view(weight.shape), {"step": step}, number)])
        for settings, weight, direction, number in moves
    ]
    if groups:
        cuda_tools.rule_step(groups, groups[0][1][0][0].new_zeros((), dtype=torch.int64))


def one_device(owner: str, parameters: Iterable[torch.Tensor]) -> torch.device:
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1:
        raise ValueError(
            f"{owner} sends one buffer, so it needs weights on one device, not {devices}"
        )
    return devices.pop()
