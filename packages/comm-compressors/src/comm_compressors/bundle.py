"""One batch of the weights that gossip mixes, with their states."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

import cuda_tools
from comm_compressors.batches import Batch, add_each
from comm_compressors.compressor import Compressor
from comm_compressors.parts import Targets
from cuda_tools import RuleSettings, State


@dataclasses.dataclass
class Member:
    """One trained tensor."""

    number: int
    weight: torch.Tensor
    compressor: Compressor
    state: State

    @property
    def lengths(self) -> dict[str, int]:
        return {name: tensor.numel() for name, tensor in self.state.items()}

    @functools.cached_property
    def stepsize(self) -> float:
        """The compressor's default for consensus."""
        return self.compressor.consensus_stepsize(self.weight.shape)


def _joined_state(members: Sequence[Member]) -> State:
    """Return the members' states end to end. Their own become views of that."""
    if len(members) == 1:
        return members[0].state
    joined = {name: torch.cat([m.state[name] for m in members]) for name in members[0].state}
    views = {name: flat.split([m.weight.numel() for m in members]) for name, flat in joined.items()}
    for index, member in enumerate(members):
        member.state |= {name: each[index] for name, each in views.items()}
    return joined


class Bundle:
    """`move` says how weights are rounded. Where a pass takes `only`, that flags its members."""

    def __init__(self, batch: Batch, members: list[Member], move: RuleSettings, rank: int) -> None:
        self.batch, self.layout, self.members, self._move = batch, batch.layout, members, move
        self.weights = [member.weight for member in members]
        self._states = [_joined_state(members[some]) for some in batch.joined]
        self._shaped: dict[str, list[torch.Tensor]] = {}
        # The top bit sets these random bits apart from those of the wrapped optimizer.
        self._streams = [1 << 63 | rank << 32 | member.number for member in members]

    @functools.cached_property
    def apart(self) -> dict[int, torch.Tensor]:
        """The weights that have a part to themselves, by its index."""
        spans = enumerate(self.batch.joined)
        return {i: self.weights[some.start] for i, some in spans if some.stop - some.start == 1}

    @functools.cached_property
    def is_joined(self) -> list[bool]:
        sizes = (some.stop - some.start for some in self.batch.joined)
        return [size > 1 for size in sizes for _ in range(size)]

    def states(self, name: str) -> Targets:
        """Return each part's flat state of that name, if it has one."""
        return [state.get(name) for state in self._states]

    def shaped(self, name: str) -> list[torch.Tensor]:
        """Return each member's state of that name, in its weight's shape."""
        if name not in self._shaped:
            self._shaped[name] = [m.state[name].view_as(m.weight) for m in self.members]
        return self._shaped[name]

    def read(self, only: Sequence[bool] = ()) -> torch.Tensor:
        """Copy the weights to the scratch. Return how many were not finite."""
        non_finite = self.batch.flat.new_zeros((), dtype=torch.int64)
        targets, sources = _chosen(self.batch.shaped, only), _chosen(self.weights, only)
        add_each(targets, sources, 1, non_finite, overwrite=True)
        return non_finite

    def move(
        self,
        step: int,
        values: Sequence[torch.Tensor],
        rates: Sequence[float] = (),
        only: Sequence[bool] = (),
        keep: float = 1,
    ) -> None:
        """Set weights to `keep` times themselves plus rates times values, or else to the values."""
        counters: Iterable[dict[str, Any]] = itertools.repeat({"step": step})
        items = iter(
            _chosen(zip(self.weights, values, counters, self._streams, strict=False), only)
        )
        groups = [
            (
                self._move._replace(lr=-rate, decay=keep),
                list(itertools.islice(items, len(list(alike)))),
            )
            for rate, alike in itertools.groupby(_chosen(rates, only))
        ] or [(self._move._replace(lr=-1, overwrite=True), list(items))]
        cuda_tools.rule_step(groups, values[0].new_zeros((), dtype=torch.int64))


def _chosen[Each](every: Iterable[Each], only: Sequence[bool]) -> Iterable[Each]:
    return itertools.compress(every, only) if only else every
