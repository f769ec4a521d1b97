"""The fused step of the element-wise rules, and access to their state."""

from collections.abc import Sequence

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch
from cuda_tools.codec8 import decode8, encode8
from cuda_tools.reference import rule_step as reference
from cuda_tools.rule_format import RuleSettings, coded_state
from cuda_tools.state import Item, State, finish_step


def rule_step(
    groups: Sequence[tuple[RuleSettings, Sequence[Item]]], non_finite: torch.Tensor
) -> None:
    """Take one step for tensors on one device, in one native call, and advance their step counts.

    Weights move by the new state as it is before quantization. Gradient elements that are NaN or
    infinite count as zero, and their number is added to the int64 scalar `non_finite`. An item's
    first tensor may be its gradient.
    """
    dispatch(non_finite.device, _core.rule_step, reference.rule_step, list(groups), non_finite)
    finish_step([item for _, items in groups for item in items])


def read_rule_state(state: State, name: str) -> torch.Tensor:
    """Return a flat float32 copy of one of a rule's states."""
    coded = coded_state(state, name)
    return decode8(coded) if coded else torch.clone(state[name])


def write_rule_state(state: State, name: str, values: torch.Tensor) -> None:
    """Replace one of a rule's states, keeping its storage."""
    flat = values.reshape(-1).to(state[name].device, torch.float32)
    if coded := coded_state(state, name):
        new = encode8(flat, signed=coded.signed)
        coded.codes.copy_(new.codes)
        coded.scales.copy_(new.scales)
    else:
        state[name].copy_(flat)
