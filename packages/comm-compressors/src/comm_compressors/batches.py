"""A model's tensors in batches, which take turns in one float32 scratch.

So a step holds no copy of the whole model, and on a CPU a batch stays in the cache between passes.
Small neighbours whose code treats each element alone are joined, and then cost as one tensor does.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

import cuda_tools
from comm_compressors.codes import BareSign, Half, Whole
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import Exchange, Wait, run
from comm_compressors.parts import Layout, Part, Targets
from cuda_tools import RuleSettings

DESCENT = cuda_tools.rules.Descent()

_CPU_BATCH, _GPU_BATCH = 1 << 22, 1 << 24
_ALIGNMENT, _WORTH_JOINING = 16, 4096


class Described(NamedTuple):
    """Tensors can be joined only within a `family`. With None, a tensor stays apart."""

    compressor: Compressor
    shape: torch.Size
    key: Key
    family: Hashable | None

    @property
    def kin(self) -> Hashable | None:
        """What it has in common with those that it can join."""
        small = self.family is not None and self.shape.numel() < _WORTH_JOINING
        elementwise = type(self.compressor) in (Whole, Half, BareSign)
        return (self.family, repr(self.compressor)) if small and elementwise else None


def one_device(owner: str, parameters: Iterable[torch.Tensor]) -> torch.device:
    devices = {parameter.device for parameter in parameters}
    if not devices:
        raise ValueError(f"{owner} has no weights to train: all are frozen or empty")
    if len(devices) > 1:
        raise ValueError(f"{owner} needs weights on one device, not {devices}")
    return devices.pop()


def add_each(
    targets: Iterable[torch.Tensor],
    sources: Iterable[torch.Tensor],
    factor: float,
    non_finite: torch.Tensor,
    *,
    overwrite: bool = False,
) -> None:
    """Add each source to its target. Non-finite elements are counted, and taken as zero."""
    items = list(zip(targets, sources, itertools.repeat({"step": 0}), itertools.repeat(0)))
    settings = RuleSettings(DESCENT, -factor, overwrite=overwrite, clamp=False)
    cuda_tools.rule_step([(settings, items)], non_finite)


def _room(shape: torch.Size) -> int:
    return shape.numel() + -shape.numel() % _ALIGNMENT


class Batch:
    """The tensors in `span`. Their scratch is `flat`, `shaped`, and the values of the parts.

    `joined` says, for each part, which of the batch's tensors it holds.
    """

    buffers: "Buffers"
    shaped: list[torch.Tensor]

    def __init__(self, span: slice, tensors: Sequence[Described]) -> None:
        self.span, self._shapes = span, [tensor.shape for tensor in tensors]
        kins = [tensor.kin for tensor in tensors]
        starts = [i for i, kin in enumerate(kins) if not (i and kin and kin == kins[i - 1])]
        self.joined, parts = _between(starts, len(tensors)), []
        for some in self.joined:
            (compressor, shape, key, _), *others = tensors[some]
            if others:
                shape = torch.Size([sum(each.numel() for each in self._shapes[some])])
            parts.append(Part(compressor, shape, torch.empty(0), key))
        self.layout, self.length = Layout(parts), sum(_room(part.shape) for part in parts)
        self.detach()

    def attach(self, scratch: torch.Tensor) -> None:
        self.flat, self.shaped, start = scratch[: self.length], [], 0
        for part, some in zip(self.layout.parts, self.joined, strict=True):
            part.values = scratch[start : start + part.shape.numel()]
            flats = part.values.split([shape.numel() for shape in self._shapes[some]])
            self.shaped += map(torch.Tensor.view, flats, self._shapes[some])
            start += _room(part.shape)

    def detach(self) -> None:
        self.flat, self.shaped = torch.empty(0), []
        for part in self.layout.parts:
            part.values = self.flat

    def read(self, tensors: Sequence[torch.Tensor], non_finite: torch.Tensor) -> None:
        add_each(self.shaped, tensors, 1, non_finite, overwrite=True)

    def add(self, flats: Targets, factor: float, non_finite: torch.Tensor) -> None:
        given = zip(self.layout.parts, flats, strict=True)
        values = [part.values for part, flat in given if flat is not None]
        add_each(values, (flat for flat in flats if flat is not None), factor, non_finite)


def _between(starts: Sequence[int], end: int) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([*starts, end])))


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

    def __init__(self, tensors: Sequence[Described], device: torch.device) -> None:
        self._limit = _CPU_BATCH if device.type == "cpu" else _GPU_BATCH
        starts, filled = [], 0
        for index, tensor in enumerate(tensors):
            if not index or filled + _room(tensor.shape) > self._limit:
                starts.append(index)
                filled = 0
            filled += _room(tensor.shape)
        self.all = [Batch(span, tensors[span]) for span in _between(starts, len(tensors))]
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
