"""Collectives on a process group, and a count of the bytes that they send."""

import hashlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cuda_tools import Ranks

OWN_CHECKPOINT = "Each rank loads its own, at the same number of ranks and with the same options."


class Wait(NamedTuple):
    """Transfers that an exchange needs before it goes on, and whether it will start any more."""

    works: Sequence[Any]
    is_last: bool

    def finish(self) -> None:
        for work in self.works:
            work.wait()


type Exchange[Result] = Generator[Wait, None, Result]


def run[Result](exchange: Exchange[Result]) -> Result:
    while True:
        try:
            next(exchange).finish()
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def together[Result](*exchanges: Exchange[Result]) -> Exchange[list[Result]]:
    """Take each stage of several exchanges at once."""
    going, results = dict(enumerate(exchanges)), {}
    while True:
        waits = []
        for number, exchange in list(going.items()):
            try:
                waits.append(next(exchange))
            except StopIteration as end:
                results[number] = end.value
                del going[number]
        if not going:
            return [results[number] for number in range(len(exchanges))]
        yield Wait([work for w in waits for work in w.works], all(w.is_last for w in waits))


def digest(value: object) -> int:
    """Return 60 bits that are the same in all processes where the value prints alike."""
    return int(hashlib.sha256(repr(value).encode()).hexdigest()[:15], 16)


class Link(Ranks):
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        super().__init__(group)
        self.bytes_sent = 0
        self._unchecked: tuple[torch.Tensor, torch.cuda.Event, Mapping[str, Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unchecked": None}  # an event cannot be copied

    def all_gather(self, buffer: torch.Tensor, *, is_last: bool = True) -> Exchange[torch.Tensor]:
        """Return the ranks' flat buffers as rows."""
        if self.size == 1:
            return buffer[None]
        gathered = buffer.new_empty(self.size, len(buffer))
        self.bytes_sent += (self.size - 1) * buffer.nbytes
        rows = list(gathered)  # held, so that they are not freed while gloo's thread writes them
        yield Wait([dist.all_gather(rows, buffer, self.group, async_op=True)], is_last)
        return gathered

    def all_to_all(self, rows: torch.Tensor, *, is_last: bool = False) -> Exchange[torch.Tensor]:
        """Send row j to rank j, and return the rows received."""
        if self.size == 1:
            return rows
        received = torch.empty_like(rows)
        self.bytes_sent += (self.size - 1) * rows[0].nbytes
        yield Wait(
            [dist.all_to_all_single(received, rows, group=self.group, async_op=True)], is_last
        )
        return received

    def all_reduce(self, flat: torch.Tensor, *, is_last: bool = True) -> Exchange[torch.Tensor]:
        """Return the sum in rank order, and leave `flat` undefined.

        The back ends' own order depends on an element's place, which a restarted DDP changes.
        """
        if self.size == 2:
            self.bytes_sent += flat.nbytes
            yield Wait([dist.all_reduce(flat, group=self.group, async_op=True)], is_last)
        if self.size <= 2:
            return flat
        rows = torch.nn.functional.pad(flat, (0, -len(flat) % self.size)).view(self.size, -1)
        first, *others = yield from self.all_to_all(rows)
        total = first.float()
        for other in others:
            total += other
        return (yield from self.all_gather(total.to(flat.dtype), is_last=is_last)).view(-1)[
            : len(flat)
        ]

    def gossip(self, buffers: Mapping[int, torch.Tensor], targets: Sequence[int]) -> Exchange[None]:
        """Send this rank's buffer to the targets, and fill the other buffers from their ranks."""
        own = buffers[self.rank]
        operations = [dist.P2POp(dist.isend, own, group=self.group, group_peer=j) for j in targets]
        operations += (
            dist.P2POp(dist.irecv, its, group=self.group, group_peer=j)
            for j, its in buffers.items()
            if j != self.rank
        )
        self.bytes_sent += len(targets) * own.nbytes
        yield Wait(dist.batch_isend_irecv(operations) if operations else [], True)

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the ranks' mean in float64. This is for evaluation, and is not counted."""
        total = tensor.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        return self.add(total).div_(self.size)

    def confirm_agreement(
        self, settings: Mapping[str, Any], device: torch.device, summary: object = None
    ) -> torch.Tensor:
        """`require_agreement` in 16 bytes, for every step. Return whether the settings differ.

        So that nothing waits for a GPU, it is the next call that raises there. Settings that
        are slow to print may come with a `summary`, which is compared in their place.
        """
        if self._unchecked:
            (differ, arrived, earlier), self._unchecked = self._unchecked, None
            arrived.synchronize()
            if differ:
                self.require_agreement(earlier)
        number = digest(summary or settings)
        extremes = torch.tensor([number, -number], device="cpu").to(
            device, non_blocking=device.type == "cuda"
        )
        if self.size > 1:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
            self.bytes_sent += 2 * extremes.nbytes * (self.size - 1) // self.size
        differ = extremes.sum() != 0
        if differ.is_cuda:
            on_host = differ.to("cpu", non_blocking=True)
            self._unchecked = on_host, torch.cuda.current_stream(device).record_event(), settings
        elif differ:
            self.require_agreement(settings)
        return differ
