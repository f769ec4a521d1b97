"""Reading the checkpoints of `torch.optim` and of bitsandbytes, to switch optimizers mid-run."""

from collections.abc import Mapping
from typing import Any

import torch

import cuda_tools
from cuda_tools import State, sharding
from cuda_tools.rules import Rule

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = 256, 2048  # the second is that of bitsandbytes before 0.44
# They choose how the other optimizer runs, or what the class here fixes.
_IRRELEVANT = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}


def merge_options(
    group: Mapping[str, Any], foreign: Mapping[str, Any], *, decoupled_decay: bool
) -> dict[str, Any]:
    """Return a group with the saved hyper-parameters, and its own where there are none."""
    if foreign.get("maximize"):
        raise ValueError("it was saved with maximize=True, which this optimizer does not have")
    theirs = foreign.get("decoupled_weight_decay", decoupled_decay)
    if theirs != decoupled_decay and foreign.get("weight_decay"):
        raise ValueError(
            f"it has decoupled_weight_decay={theirs}, and this optimizer the other kind of decay; "
            f"load it into {'AdamW8bit' if theirs else 'Adam8bit'}"
        )
    return {**group, **{key: value for key, value in foreign.items() if key not in _IRRELEVANT}}


def dynamic_code(*, signed: bool) -> torch.Tensor:
    """Return the 256 values of bitsandbytes' code (Dettmers, 2016), in ascending order."""
    decades = []
    for decade in range(7):
        count = 2**decade if signed else 2 ** (decade + 1)
        middles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
        decades.append(10.0 ** (decade - 6) * (0.1 + 0.9 * middles))
    positive = torch.cat(decades)
    parts = [positive, positive.new_tensor([0, 1]), *([-positive] if signed else [])]
    return torch.cat(parts).sort().values.float()


def decode_dynamic(codes: torch.Tensor, scales: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    for size in _BLOCK_SIZES:
        if scales.shape == (-(-codes.numel() // size),):
            values = table.to(codes.device)[codes.flatten().int()]
            return (values * scales.repeat_interleave(size)[: len(values)]).view(codes.shape)
    raise ValueError(f"{scales.numel()} scales do not fit {codes.numel()} codes")


def _from_bitsandbytes(saved: Mapping[str, Any], rule: Rule) -> dict[str, torch.Tensor]:
    numbers = [number for number in (1, 2) if f"state{number}" in saved]
    if len(numbers) != len(rule.states):
        raise ValueError(f"it has {len(numbers)} states, but this rule keeps {list(rule.states)}")
    found = {}
    for number, (name, signed) in zip(numbers, rule.states.items(), strict=True):
        values = saved[f"state{number}"]
        if values.dtype == torch.uint8:
            table = saved.get(f"qmap{number}", dynamic_code(signed=number == 1))
            values = decode_dynamic(values, saved[f"absmax{number}"], table)
        # Its signed code has no exact zero, so a square may come out slightly negative.
        found[name] = values if signed else values.clamp(min=0)
    return found


def _from_torch(saved: Mapping[str, Any], rule: Rule) -> dict[str, torch.Tensor]:
    found = {name: value for name, value in saved.items() if name != "step"}
    if "variance" in rule.states and "grad_avg" in found:
        found["variance"] = (
            found.pop("square_avg").float() - found["grad_avg"].float() ** 2
        ).clamp(min=0)
    if found.keys() != rule.states.keys():
        raise ValueError(
            f"another kind of optimizer saved it: it has {list(found)}, not {list(rule.states)}"
        )
    return found


def fill_state(state: State, rule: Rule, parameter: torch.Tensor, saved: Mapping[str, Any]) -> None:
    """Fill a new state from what another optimizer saved for the same parameter."""
    saved = {**saved, **saved.get(_NESTED, {})}
    found = _from_bitsandbytes(saved, rule) if "state1" in saved else _from_torch(saved, rule)
    shape = sharding.local(parameter).shape
    for name, values in found.items():
        values = sharding.local(values)
        if values.shape != shape:
            raise ValueError(f"{name} has shape {list(values.shape)}, not {list(shape)}")
        cuda_tools.write_rule_state(state, name, values)
    # torch.optim.SGD counts no steps, and has a state only after its first.
    state["step"] = int(saved.get("step", 1))
