"""How an optimizer's state for one tensor is described, and handed to a kernel."""

from collections.abc import Mapping, Sequence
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

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def allocate_state(specs: Mapping[str, TensorSpec], device: torch.device | str) -> State:
    """Return the state before the first step."""
    tensors = {
        name: torch.zeros(spec.length, dtype=spec.dtype, device=device)
        for name, spec in specs.items()
    }
    return {**tensors, "step": 0}


def finish_step(items: Sequence[Item]) -> None:
    """Advance the step counts, and tell autograd that a kernel has written the weights."""
    for item in items:
        item[2]["step"] += 1
    torch.autograd.graph.increment_version([item[0] for item in items])
