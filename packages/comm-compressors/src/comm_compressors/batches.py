"""A model's tensors in batches, which take turns in one float32 scratch.

So a step holds no copy of the whole model, and on a CPU a batch stays in the cache between passes.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

import cuda_tools
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import Exchange, Wait, run
from comm_compressors.parts import Layout, Part, Targets
from cuda_tools import RuleSettings

DESCENT = cuda_tools.rules.Descent()

_CPU_BATCH, _GPU_BATCH = 1 << 22, 1 << 24
_ALIGNMENT = 16


def one_device(owner: str, parameters: Iterable[torch.Tensor]) -> torch.device:
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1:
        raise ValueError(f"{owner} needs weights on one device, not {devices}")
    return devices.pop()


def add_each(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
    factor: float,
    non_finite: torch.Tensor,
    *,
    overwrite: bool = False,
) -> None:
    """Add each second tensor to the first. Non-finite elements are counted, and taken as zero."""
    unused = {"step": 0}
    items = [(target, source, unused, 0) for target, source in pairs]
    settings = RuleSettings(DESCENT, -factor, overwrite=overwrite, clamp=False)
    cuda_tools.rule_step([(settings, items)], non_finite)


def _room(shape: torch.Size) -> int:
    return shape.numel() + -shape.numel() % _ALIGNMENT


class Batch:
    """The tensors in `span`. Their scratch is `flat`, `shaped`, and the values of their parts."""

    buffers: "Buffers"

    def __init__(self, span: slice, parts: Sequence[Part]) -> None:
        self.span, self.layout = span, Layout(parts)
        self.length = sum(_room(part.shape) for part in parts)
        self.detach()

    def attach(self, scratch: torch.Tensor) -> None:
        self.flat, start = scratch[: self.length], 0
        for part in self.layout.parts:
            part.values = scratch[start : start + part.shape.numel()]
            start += _room(part.shape)
        self.shaped = [part.values.view(part.shape) for part in self.layout.parts]

    def detach(self) -> None:
        self.flat, self.shaped = torch.empty(0), []
        for part in self.layout.parts:
            part.values = self.flat

    def read(self, tensors: Sequence[torch.Tensor], non_finite: torch.Tensor) -> None:
        add_each(zip(self.shaped, tensors, strict=True), 1, non_finite, overwrite=True)

    def add(self, flats: Targets, factor: float, non_finite: torch.Tensor) -> None:
        given = zip(self.layout.parts, flats, strict=True)
        add_each(((p.values, flat) for p, flat in given if flat is not None), factor, non_finite)


class Buffers:
    """Lends buffers for messages. Those up to `capacity` are kept, which saves page faults."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._spare: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
        self.nbytes = 0

    @contextlib.contextmanager
    def lent(self, count: int, nbytes: int) -> Iterator[list[torch.Tensor]]:
        """After the block, the buffers stay as they are until the next loan."""
        size, spare = nbytes, []
        if nbytes <= self._capacity:
            size = min(1 << (nbytes - 1).bit_length(), self._capacity)  # so that batches share
            spare = self._spare[size]
            self.nbytes += max(count - len(spare), 0) * size
        fresh = functools.partial(torch.empty, size, dtype=torch.uint8, device=self._device)
        taken = [spare.pop() if spare else fresh() for _ in range(count)]
        yield [buffer[:nbytes] for buffer in taken]
        spare += taken


class Batches:
    """A tensor beyond a batch's size is alone in its batch, and has scratch only during a step."""

    def __init__(
        self, described: Iterable[tuple[Compressor, torch.Size, Key]], device: torch.device
    ) -> None:
        self._limit = _CPU_BATCH if device.type == "cpu" else _GPU_BATCH
        unset = torch.empty(0)
        parts = [Part(compressor, shape, unset, key) for compressor, shape, key in described]
        starts, filled = [0], 0
        for index, part in enumerate(parts):
            if filled and filled + _room(part.shape) > self._limit:
                starts.append(index)
                filled = 0
            filled += _room(part.shape)
        spans = itertools.starmap(slice, itertools.pairwise([*starts, len(parts)]))
        self.all = [Batch(span, parts[span]) for span in spans if parts]
        self._large = [batch for batch in self.all if batch.length > self._limit]
        usual = [batch for batch in self.all if batch.length <= self._limit]
        # Views of this last from step to step, as making them takes longer than coding a bias.
        self.scratch = _shared(usual, device)
        # A GPU's allocator keeps memory by itself.
        longest = max((batch.layout.nbytes for batch in usual), default=0)
        self.buffers = Buffers(longest if device.type == "cpu" else 0, device)
        for batch in self.all:
            batch.buffers = self.buffers

    @property
    def nbytes(self) -> int:
        return self.scratch.nbytes + self.buffers.nbytes

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        _shared(self._large, self.scratch.device)
        try:
            yield
        finally:
            for batch in self._large:
                batch.detach()

    def start(
        self, exchange_of: Callable[[Batch], Exchange[None]], *, bounded: bool = True
    ) -> Callable[[], None]:
        """Start each batch's exchange, and return what finishes them.

        Between its transfers, an exchange loses its scratch to others. If `bounded`, the oldest
        are finished early, so that messages in flight take no more than two batches would.
        """
        waiting: collections.deque[tuple[Exchange[None], Wait, int]] = collections.deque()

        def finish_oldest() -> int:
            exchange, wait, nbytes = waiting.popleft()
            wait.finish()
            run(exchange)
            return nbytes

        def finish() -> None:
            while waiting:
                finish_oldest()

        in_flight = 0
        for batch in self.all:
            if wait := next(exchange := exchange_of(batch), None):
                waiting.append((exchange, wait, batch.layout.nbytes))
                in_flight += batch.layout.nbytes
            while bounded and len(waiting) > 1 and in_flight > 8 * self._limit:
                in_flight -= finish_oldest()
        return finish


def _shared(batches: Sequence[Batch], device: torch.device) -> torch.Tensor:
    length = max((batch.length for batch in batches), default=0)
    scratch = torch.empty(length, dtype=torch.float32, device=device)
    for batch in batches:
        batch.attach(scratch)
    return scratch
