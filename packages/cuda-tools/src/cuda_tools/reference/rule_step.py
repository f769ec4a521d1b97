"""The step of an element-wise rule, one tensor at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from cuda_tools.reference.codec8 import encode8, in_units
from cuda_tools.reference.rounding import random_key, round_bfloat16_stochastically
from cuda_tools.rule_format import RuleSettings, coded_state
from cuda_tools.rules import Scaled
from cuda_tools.state import Item

LARGEST_GRADIENT = 2.0**60


def rule_step(groups: list[tuple[RuleSettings, Sequence[Item]]], non_finite: torch.Tensor) -> None:
    for settings, items in groups:
        for item in items:
            non_finite += item[1].isfinite().logical_not().sum()
            _step(settings, item)


def _step(settings: RuleSettings, item: Item) -> None:
    target, gradient, state, stream = item
    rule, step = settings.rule, state["step"] + 1
    key = random_key(settings.seed, stream, step)
    g = gradient.reshape(-1).float().nan_to_num(nan=0, posinf=0, neginf=0)
    weight = torch.zeros_like(g) if settings.overwrite else target.reshape(-1).float()
    if settings.penalty:
        g = (g + weight * settings.penalty).nan_to_num(nan=0)
    if settings.clamp:
        g = g.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT)

    values: list[Any] = [
        Scaled(*in_units(coded)) if (coded := coded_state(state, name)) else state[name]
        for name in rule.states
    ]
    new = weight * settings.decay - rule.apply(g, values, rule.coefficients(step)) * settings.lr
    for name, value in zip(rule.states, values, strict=True):
        if coded := coded_state(state, name):
            encode8(value, coded, key)
        else:
            state[name].copy_(value)

    if settings.stochastic_rounding and target.dtype == torch.bfloat16:
        new = round_bfloat16_stochastically(new, key)
    target.copy_(new.view(target.shape))
