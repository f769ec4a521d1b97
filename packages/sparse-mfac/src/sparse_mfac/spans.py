"""How parameters share the columns of the window.

A span is the parameters that took their first step together, on one device and sharded alike. They
lie end to end in one window, which the first one's state holds. The first span also holds the m x m
system. Each state names its span, so a later span can join without changing the earlier ones.
"""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cuda_tools import DescentSettings, State, TensorSpec, sharding
from sparse_mfac import gram
from sparse_mfac.window import WindowFormat


class Member(NamedTuple):
    parameter: torch.Tensor
    number: int
    state: State
    descent: DescentSettings


@dataclasses.dataclass
class Span:
    number: int
    members: list[Member] = dataclasses.field(default_factory=list)
    starts: list[int] = dataclasses.field(default_factory=list)
    length: int = 0

    @property
    def state(self) -> State:
        return self.members[0].state

    @property
    def device(self) -> torch.device:
        return self.members[0].parameter.device

    def add(self, member: Member) -> None:
        self.members.append(member)
        self.starts.append(self.length)
        self.length += sharding.local(member.parameter).numel()

    def specs(self, window: WindowFormat, length: int) -> dict[str, TensorSpec]:
        return window.specs(length) | (gram.specs(window.m) if self.number == 0 else {})

    def require_window(self, window: WindowFormat) -> None:
        specs, state = window.specs(self.length), self.state
        if any(name not in state or state[name].numel() != specs[name].length for name in specs):
            raise ValueError(
                "a parameter was resized or lost its state, but all share one window; "
                "call optimizer.state.clear() to start a new one"
            )

    def add_over_shards(self, dots: torch.Tensor) -> torch.Tensor:
        parameter: Any = self.members[0].parameter
        for split in sharding.splits(parameter):
            dist.all_reduce(dots, group=parameter.device_mesh.get_group(split.mesh_dim))
        return dots


def kind_of(parameter: Any) -> Hashable:
    """Return what the parameters of one span have in common."""
    mesh_dims = tuple(split.mesh_dim for split in sharding.splits(parameter))
    return parameter.device, mesh_dims, parameter.device_mesh if mesh_dims else None


def find_spans(members: Iterable[Member]) -> list[Span]:
    spans: dict[int, Span] = {}
    for member in members:
        number = member.state["span"]
        (spans.get(number) or spans.setdefault(number, Span(number))).add(member)
    return [spans[number] for number in range(len(spans))]
