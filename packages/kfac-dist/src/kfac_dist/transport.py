"""Asynchronous collectives on many tensors, merged into buckets.

All ranks of a group must queue the same shapes in the same order, and flush at the same points.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from cuda_tools import Ranks

Ticket = Callable[[], torch.Tensor]
"""Waits for its own bucket, which must have been sent, and returns the tensor."""


def _new_group(world: Ranks, partition: Sequence[Sequence[int]]) -> Ranks:
    """Return a group for this rank's part of a partition of `world`, whose ranks must all call."""
    # PyTorch names groups by counting them, so it is safe only if all its ranks make each one.
    if world.size != dist.get_world_size():
        raise ValueError(
            "on a process group that lacks some ranks, reduce_factors must be 'deferred', and "
            "grad_worker_fraction 1 or MEM_OPT"
        )
    members, backend = dist.get_process_group_ranks(world.group), dist.get_backend(world.group)
    parts = [[members[rank] for rank in part] for part in partition]
    return Ranks(dist.new_subgroups_by_enumeration(parts, backend=backend)[0])


def _own_part(world: Ranks, partition: Sequence[Sequence[int]]) -> Ranks:
    """As `_new_group`, for equal parts, but without a new group where none is needed."""
    if len(partition[0]) == 1:
        return Ranks(alone=True)
    return world if len(partition) == 1 else _new_group(world, partition)


class _Bucket:
    def __init__(self, start: Callable[[torch.Tensor], Any]) -> None:
        self._start = start
        self._tensors: list[torch.Tensor] = []
        self.nbytes = 0

    def add(self, tensor: torch.Tensor) -> Ticket:
        first, shape = self.nbytes // tensor.itemsize, tensor.shape
        self._tensors.append(tensor.reshape(-1))
        self.nbytes += tensor.nbytes

        def wait() -> torch.Tensor:
            self._work.wait()
            # A copy frees the bucket, and is aligned as a restored tensor will be.
            return self._flat.narrow(0, first, shape.numel()).view(shape).clone()

        return wait

    def send(self) -> None:
        self._flat = torch.cat(self._tensors)
        self._tensors.clear()
        self._work = self._start(self._flat)


class Transport:
    """Tensors with one operation, root, dtype and device share a bucket, sent when it is full.

    Roots are ranks of `world`, of which `ranks` may be a part.
    """

    def __init__(self, ranks: Ranks, world: Ranks, bucket_bytes: float) -> None:
        self.ranks, self._bucket_bytes = ranks, bucket_bytes
        self._global_ranks = dist.get_process_group_ranks(world.group) if ranks.size > 1 else []
        self._open: dict[Hashable, _Bucket] = {}

    def add(self, tensor: torch.Tensor, root: int | None = None) -> Ticket:
        """Sum over the group, for all its ranks or for `root` alone."""
        if root is None:
            return self._queue(dist.all_reduce, tensor)
        return self._queue(dist.reduce, tensor, dst=root)

    def broadcast(self, tensor: torch.Tensor, root: int, *, half: bool = False) -> Ticket:
        """With `half`, send float16 scaled by the largest magnitude. The root gets that too."""
        if not half or self.ranks.size == 1 or not tensor.numel():
            return self._queue(dist.broadcast, tensor, src=root)
        largest = tensor.abs().amax().clamp_(min=torch.finfo(tensor.dtype).tiny)
        scale, values = (
            self.broadcast(largest, root),
            self.broadcast((tensor / largest).half(), root),
        )
        return lambda: values().to(largest.dtype).mul_(scale())

    def flush(self) -> None:
        for bucket in self._open.values():
            bucket.send()
        self._open.clear()

    def _queue(self, collective: Callable[..., Any], tensor: torch.Tensor, **root: int) -> Ticket:
        if self.ranks.size == 1 or not tensor.numel():
            return lambda: tensor
        key = collective, *root.values(), tensor.dtype, tensor.device
        if key not in self._open:
            group = self.ranks.group
            root = {role: self._global_ranks[rank] for role, rank in root.items()}
            self._open[key] = _Bucket(
                lambda flat: collective(flat, **root, group=group, async_op=True)
            )
        ticket = self._open[key].add(tensor)
        if self._open[key].nbytes >= self._bucket_bytes:
            self._open.pop(key).send()
        return ticket


class Network:
    """Transports to all ranks, to this rank's team, and to its run of one rank from each team."""

    def __init__(
        self, world: Ranks, workers: int, bucket_bytes: float, *, overlapped: bool
    ) -> None:
        ranks = world.size
        self.rank, self.teams = world.rank, ranks // workers
        self.own_team = self.rank % self.teams
        # Transfers that start inside backward must not interleave with DDP's in one group.
        everyone = _new_group(world, [range(ranks)]) if overlapped and ranks > 1 else world
        self.world = Transport(everyone, world, bucket_bytes)
        teams = [range(first, ranks, self.teams) for first in range(self.teams)]
        runs = [range(first, first + self.teams) for first in range(0, ranks, self.teams)]
        self.team, self.run = (
            Transport(_own_part(world, parts), world, bucket_bytes) for parts in (teams, runs)
        )

    def in_own_run(self, team: int) -> int:
        return self.rank - self.own_team + team
