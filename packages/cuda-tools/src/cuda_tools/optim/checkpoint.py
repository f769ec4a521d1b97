"""Saving and restoring one parameter's state, with every tensor in its own dtype.

PyTorch's loader casts state to the parameter's dtype, which would destroy codes and offsets.
"""

from collections.abc import Mapping
from typing import Any

import torch

from cuda_tools import checks
from cuda_tools.optim import sharding
from cuda_tools.state import State, TensorSpec


class CheckpointError(ValueError):
    """A checkpoint does not fit the optimizer, which is left as it was."""


def require_same(what: str, saved: Any, current: Mapping[str, Any], remedy: str) -> None:
    """Raise, naming the entries that differ, unless two descriptions agree."""
    if saved == current:
        return
    if not isinstance(saved, Mapping):
        raise ValueError(f"its {what} is missing")
    differences = ", ".join(
        f"{key} is {saved.get(key)} there and {current.get(key)} here"
        for key in {**saved, **current}
        if saved.get(key) != current.get(key)
    )
    raise ValueError(f"it has another {what}: {differences}. {remedy}")


def export_shard(parameter: torch.Tensor, state: State, largest: Mapping[str, TensorSpec]) -> State:
    """Return a sharded parameter's state as checkpoints hold it. `largest` is that of any rank."""
    return state | {
        name: sharding.stack_shards(parameter, state[name], spec.nbytes)
        for name, spec in largest.items()
    }


def restore(
    parameter: torch.Tensor,
    saved: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    options: Mapping[str, Any],
) -> State:
    """Return a checked copy of `saved` on the parameter's device."""
    layout = sharding.layout(parameter)
    require_same(
        "shape or sharding",
        saved.get("layout"),
        layout,
        "State follows the shards, so resume with the same model and world size.",
    )
    require_same("state format", saved.get("options"), options, "Use the saved values.")
    state = {
        "step": checks.integer("step", saved.get("step"), 0, 1 << 62),
        "layout": layout,
        "options": dict(options),
    }
    if unknown := saved.keys() - state.keys() - specs.keys():
        raise ValueError(f"it has entries that this optimizer would drop: {sorted(unknown)}")
    for name, spec in specs.items():
        try:
            state[name] = _restore_tensor(parameter, saved.get(name), spec)
        except ValueError as error:
            raise ValueError(f"{name} does not fit: {error}") from None
    return state


def _restore_tensor(parameter: torch.Tensor, saved: Any, spec: TensorSpec) -> torch.Tensor:
    if not isinstance(saved, torch.Tensor):
        raise ValueError("it is missing" if saved is None else "it is not a tensor")
    if sharding.splits(parameter):
        saved = sharding.unstack_shard(parameter, saved, spec.nbytes, spec.dtype)
    if saved.dtype != spec.dtype or saved.shape != (spec.length,):
        raise ValueError(
            f"it is {saved.dtype} of shape {list(saved.shape)}, "
            f"not {spec.dtype} of shape [{spec.length}]"
        )
    return torch.empty(spec.length, dtype=spec.dtype, device=parameter.device).copy_(saved.detach())
