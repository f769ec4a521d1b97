"""The ways in which ranks replace their parts' values by the mean of what all of them sent.

Each is a generator that yields when it needs a transfer, so that a caller can overlap several
without threads or callbacks. It returns whether any rank met a value that is not finite.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from comm_compressors.codes import WHOLE, HalfShare
from comm_compressors.link import Exchange, Link, together
from comm_compressors.low_rank import Rounds
from comm_compressors.parts import Layout, Part, Residual, overflow_in
from cuda_tools import Sender, checks


def _averaging(buffers: torch.Tensor) -> list[Sender]:
    return [Sender(buffer, 1 / len(buffers), rank) for rank, buffer in enumerate(buffers)]


def _zeros(parts: Sequence[Part], *shape: int) -> torch.Tensor:
    return parts[0].values.new_zeros(shape, dtype=torch.uint8)


def all_gather(
    link: Link, layout: Layout, on_encoded: Callable[[Sender], None] | None = None
) -> Exchange[torch.Tensor]:
    """Every rank decodes every message."""
    buffer = layout.encode(layout.blank(), link.rank)
    if on_encoded:
        on_encoded(Sender(buffer, 1, link.rank))
    buffers = yield from link.all_gather(buffer)
    layout.decode(_averaging(buffers))
    return overflow_in(buffers).any()


def reduce_scatter(
    link: Link, chunks: Sequence[Sequence[Part]], targets: Sequence[torch.Tensor] = ()
) -> Exchange[torch.Tensor]:
    """Rank j gets the mean of `chunks[j]`, in those parts or in `targets`."""
    layouts = [Layout(parts) for parts in chunks]
    buffers = _zeros(chunks[0], link.size, max(layout.nbytes for layout in layouts))
    for layout, buffer in zip(layouts, buffers, strict=True):
        layout.encode(buffer, link.rank)
    flags = overflow_in(buffers)
    flags.copy_(flags.amax())
    received = yield from link.all_to_all(buffers)
    layouts[link.rank].decode(_averaging(received), targets)
    return overflow_in(received).any()


def two_stage(
    link: Link, chunks: Sequence[Sequence[Part]], second_residuals: Sequence[Residual | None]
) -> Exchange[torch.Tensor]:
    """Each rank averages one chunk, and compresses that again for all (Tang et al., 2021).

    A rank sends less than two messages' worth, however many there are.
    """
    overflow = yield from reduce_scatter(link, chunks)
    for part in (part for parts in chunks for part in parts):
        part.key = part.key._replace(tensor=part.key.tensor | 1 << 63)
    for part, residual in zip(chunks[link.rank], second_residuals, strict=True):
        part.residual = residual
    layouts = [Layout(parts) for parts in chunks]
    buffer = layouts[link.rank].encode(
        _zeros(chunks[0], max(layout.nbytes for layout in layouts)), link.rank
    )
    buffers = yield from link.all_gather(buffer)
    for rank, layout in enumerate(layouts):
        layout.decode([Sender(buffers[rank], 1, rank)])
    return overflow | overflow_in(buffers).any()


def _summed(
    link: Link, parts: Sequence[Part], dtype: torch.dtype, weight: float
) -> Exchange[torch.Tensor]:
    layout = Layout(parts)
    buffer = layout.encode(layout.blank(), link.rank)
    total = yield from link.all_reduce(buffer.view(dtype))
    layout.decode([Sender(total.view(torch.uint8), weight, link.rank)])
    return checks.is_not_finite(total)


def in_halves(link: Link, parts: Sequence[Part], dtype: torch.dtype) -> Exchange[torch.Tensor]:
    """Ranks all-reduce the parts in `dtype`, and beside them those that travel whole."""
    share = HalfShare(dtype, link.size)
    whole = [part for part in parts if part.compressor is WHOLE]
    halves = [replace(part, compressor=share) for part in parts if part.compressor is not WHOLE]
    kinds = (halves, dtype, 1), (whole, torch.float32, 1 / link.size)
    overflows = yield from together(*(_summed(link, *kind) for kind in kinds if kind[0]))
    return torch.stack(overflows).any()


def in_rounds(link: Link, codes: Sequence[Rounds]) -> Exchange[torch.Tensor]:
    """Each of at most two rounds sums what the codes yield, in one transfer."""
    waiting = [(code, next(code)) for code in codes]
    overflows: list[torch.Tensor] = []
    while waiting:
        flat = torch.cat([tensor.reshape(-1) for _, tensor in waiting])
        total = yield from link.all_reduce(flat, is_last=len(overflows) == 1)
        overflows.append(checks.is_not_finite(total))
        sent, waiting = waiting, []
        sums = total.split([tensor.numel() for _, tensor in sent])
        for (code, tensor), its in zip(sent, sums, strict=True):
            with contextlib.suppress(StopIteration):
                # A copy is aligned alike in every bucket, and so rounds alike in BLAS.
                summed = its.view(tensor.shape)
                waiting.append((code, code.send(summed if tensor.ndim == 1 else summed.clone())))
    return torch.stack(overflows).any()
