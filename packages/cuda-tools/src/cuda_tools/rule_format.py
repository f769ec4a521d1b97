"""How a rule moves weights, and how its state is stored."""

from typing import NamedTuple

import torch

from cuda_tools.formats import Coded8
from cuda_tools.rules import Rule
from cuda_tools.state import State, TensorSpec


class RuleSettings(NamedTuple):
    """w <- decay * w - lr * d, where the rule computes d from g + penalty * w.

    With `overwrite`, w counts as zero and is not read, so it receives the change alone. `clamp`
    bounds g by 2**60, so that squares stay finite.
    """

    rule: Rule
    lr: float
    decay: float = 1
    penalty: float = 0
    overwrite: bool = False
    stochastic_rounding: bool = True
    seed: int = 0
    clamp: bool = True


def rule_state_specs(rule: Rule, length: int, *, coded: bool) -> dict[str, TensorSpec]:
    """Describe a rule's state for `length` elements, in the 8-bit code or in float32."""
    specs = {}
    for name, signed in rule.states.items():
        if coded:
            specs[name] = TensorSpec(length, torch.int8 if signed else torch.uint8, "codes")
            blocks = -(-length // Coded8.BLOCK_SIZE)
            specs[f"{name}_scales"] = TensorSpec(blocks, torch.float32, "scales")
        else:
            specs[name] = TensorSpec(length, torch.float32, "float32")
    return specs


def coded_state(state: State, name: str) -> Coded8 | None:
    """View one of a rule's states as 8-bit codes, or return None if it is float32."""
    if state[name].dtype == torch.float32:
        return None
    return Coded8(state[name], state[f"{name}_scales"])
