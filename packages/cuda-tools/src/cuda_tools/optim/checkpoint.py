"""Saving and restoring one parameter's state, with every tensor in its own dtype.

PyTorch's loader casts state to the parameter's dtype, which would destroy codes and offsets.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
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


def require_version(saved: Any, current: int) -> None:
    if saved != current:
        raise ValueError(
            f"it has format version {saved}, and this release reads version {current}; "
            "upgrade the package"
        )


def require_layout(parameter: torch.Tensor, saved: Mapping[str, Any]) -> dict[str, int]:
    """Return a parameter's layout, or raise if a state was saved for another."""
    layout = sharding.layout(parameter)
    require_same(
        "shape or sharding",
        saved.get("layout"),
        layout,
        "State follows the shards, so resume with the same model and world size.",
    )
    return layout


def changed_options(built_for: Mapping[str, Any], options: Mapping[str, Any]) -> ValueError:
    return ValueError(
        f"the state was built for {built_for}, which cannot change to {options}; "
        "set them back, or make a new optimizer"
    )


@contextlib.contextmanager
def explained(attempt: str) -> Iterator[None]:
    """Turn whatever a malformed checkpoint causes into a CheckpointError."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{attempt}: {cause}") from error


def stack_tensors(
    parameter: torch.Tensor, state: State, largest: Mapping[str, TensorSpec]
) -> State:
    """Return a sharded parameter's state with DTensors. `largest` describes the largest shard's."""
    return state | {
        name: sharding.stack_shards(parameter, state[name], spec.nbytes)
        for name, spec in largest.items()
        if not spec.replicated
    }


def restore(
    parameter: torch.Tensor,
    saved: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    options: Mapping[str, Any],
    counters: Sequence[str],
) -> State:
    """Return a checked copy of `saved` on the parameter's device."""
    layout = require_layout(parameter, saved)
    require_same("state format", saved.get("options"), options, "Use the saved values.")
    state = restore_tensors(saved, specs, parameter.device, parameter)
    state |= {name: checks.integer(name, saved.get(name), 0, 1 << 62) for name in counters}
    state |= {"layout": layout, "options": dict(options)}
    require_known(saved, state)
    return state


def require_known(saved: Mapping[str, Any], restored: Mapping[str, Any]) -> None:
    if unknown := saved.keys() - restored.keys():
        raise ValueError(f"it has entries that this optimizer would drop: {sorted(unknown)}")


def restore_tensors(
    saved: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    device: torch.device,
    parameter: torch.Tensor | None = None,
) -> State:
    """Copy the tensors that the specs describe, for this rank's shard of `parameter`."""
    state: State = {}
    for name, spec in specs.items():
        source = checked_tensor(saved, name, spec, parameter)
        state[name] = torch.empty(spec.length, dtype=spec.dtype, device=device).copy_(source)
    return state


def checked_tensor(
    saved: Mapping[str, Any], name: str, spec: TensorSpec, parameter: torch.Tensor | None = None
) -> torch.Tensor:
    """Return one of them, not as a copy."""
    try:
        return _own_part(parameter, saved.get(name), spec)
    except ValueError as error:
        raise ValueError(f"{name} does not fit: {error}") from None


def _own_part(parameter: torch.Tensor | None, saved: Any, spec: TensorSpec) -> torch.Tensor:
    if not isinstance(saved, torch.Tensor):
        raise ValueError("it is missing" if saved is None else "it is not a tensor")
    checks.has_values("it", saved)
    if parameter is not None and sharding.splits(parameter) and not spec.replicated:
        saved = sharding.unstack_shard(parameter, saved, spec.nbytes, spec.dtype)
    if saved.dtype != spec.dtype or saved.shape != (spec.length,):
        raise ValueError(
            f"it is {saved.dtype} of shape {list(saved.shape)}, "
            f"not {spec.dtype} of shape [{spec.length}]"
        )
    return torch.detach(saved)
