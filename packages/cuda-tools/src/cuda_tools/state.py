"""How an optimizer's state for one tensor is described, and handed to a kernel."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

State = dict[str, Any]
"""`"step"`, the number of steps taken, and the tensors that the specs name."""

Item = tuple[torch.Tensor, torch.Tensor, State, int]
"""A weight, its gradient, its state, and a number that sets its random bits apart."""


class TensorSpec(NamedTuple):
    """One flat state tensor. `part` names the heading under which its memory is reported."""

    length: int
    dtype: torch.dtype
    part: str
    replicated: bool = False
    """Whether all ranks hold the same tensor, even if the parameter is sharded."""

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def bytes_by_part(specs: Iterable[TensorSpec]) -> dict[str, int]:
    usage: collections.Counter[str] = collections.Counter()
    for spec in specs:
        usage[spec.part] += spec.nbytes
    return dict(usage)


def allocate_tensors(specs: Mapping[str, TensorSpec], device: torch.device | str) -> State:
    """Return zeros as the specs describe them."""
    return {
        name: torch.zeros(spec.length, dtype=spec.dtype, device=device)
        for name, spec in specs.items()
    }


def allocate_state(specs: Mapping[str, TensorSpec], device: torch.device | str) -> State:
    """Return the state before the first step."""
    return allocate_tensors(specs, device) | {"step": 0}


def move_state(state: State, device: torch.device) -> None:
    state.update({k: v.to(device) for k, v in state.items() if isinstance(v, torch.Tensor)})


def finish_step(items: Sequence[Item]) -> None:
    """Advance the step counts, and tell autograd that a kernel has written the weights."""
    for item in items:
        item[2]["step"] += 1
    torch.autograd.graph.increment_version([item[0] for item in items])
