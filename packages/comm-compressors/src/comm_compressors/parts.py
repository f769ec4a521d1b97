"""Tensors on their way into one byte buffer, and out of several."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Mapping, Sequence

import torch

import cuda_tools
from comm_compressors.codes import RANDOM_CODECS, Fused, Sparsifier
from comm_compressors.compressor import Compressor, Key
from cuda_tools import Codec, Sender, Slot, checks

HEADER_BYTES = 16
"""A buffer starts with an int32 that says whether its sender met a value that is not finite."""

_DENSE_CODECS = Codec.WHOLE, Codec.BFLOAT16, Codec.FLOAT16
_WORTH_SKIPPING = 1 << 16

Residual = tuple[torch.Tensor, torch.Tensor]
"""The old and the new one, each with `cuda_tools.residual_values`' extra element."""

Targets = Sequence[torch.Tensor | None]
"""A flat float32 tensor for each part, or None to skip it."""


@dataclasses.dataclass
class Part:
    """`values` is flat float32. Decoding writes to it too."""

    compressor: Compressor
    shape: torch.Size
    values: torch.Tensor
    key: Key
    residual: Residual | None = None

    def corrected(self) -> torch.Tensor:
        """For compressors without kernels, whose residuals owe nothing."""
        return self.values if self.residual is None else self.values + self.residual[0][:-1]

    def keep_error(self, corrected: torch.Tensor, decoded: torch.Tensor) -> None:
        if self.residual is not None:
            torch.sub(corrected, decoded.reshape(-1), out=self.residual[1][:-1])


class Layout:
    """Where each part's payload lies. It follows from the shapes, so all ranks know it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.spans, self.nbytes = parts, [], HEADER_BYTES
        self._slots: list[Slot | None] = []
        self._keyed: list[int] = []
        for index, part in enumerate(parts):
            slot, length = None, part.shape.numel()
            if isinstance(part.compressor, Fused):
                slot = Slot(*part.compressor.code(length)[:3], self.nbytes)
            if slot is None or slot.codec in RANDOM_CODECS:
                self._keyed.append(index)
            size = slot.nbytes(length) if slot else part.compressor.nbytes(part.shape)
            self._slots.append(slot)
            self.spans.append(slice(self.nbytes, self.nbytes + size))
            self.nbytes += size + -size % 16

    def renew(self, steps: Sequence[int], residuals: Sequence[Residual | None] = ()) -> None:
        """Make the parts those of another step."""
        for index in self._keyed:
            self.parts[index].key = self.parts[index].key._replace(step=steps[index])
        for part, residual in zip(self.parts, residuals, strict=False):
            part.residual = residual

    def _slots_for(self, ranks: Sequence[int]) -> list[Slot | None]:
        slots = self._slots.copy()
        for index in self._keyed:
            part, offset = self.parts[index], self.spans[index].start
            if isinstance(part.compressor, Fused):
                slots[index] = part.compressor.slot(part.shape.numel(), offset, part.key, ranks)
        return slots

    def blank(self, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """Return that buffer or a new one, with zeros wherever `encode` may not write."""
        if buffer is None:
            buffer = self.parts[0].values.new_empty(self.nbytes, dtype=torch.uint8)
        for gap in self._gaps:
            buffer[gap].zero_()
        return buffer

    @functools.cached_property
    def _gaps(self) -> list[slice]:
        gaps, start = [], 0
        for span, slot in zip(self.spans, self._slots, strict=True):
            if span.stop - span.start > _WORTH_SKIPPING and slot and slot.codec in _DENSE_CODECS:
                gaps.append(slice(start, span.start))
                start = span.stop - 2  # an odd number of halves leaves these two unused
        return [*gaps, slice(start, None)]

    def payloads(
        self, buffer: torch.Tensor, likes: Mapping[int, torch.Tensor]
    ) -> list[torch.Tensor]:
        """View the payloads of some parts, by index, whose codes are the dtypes of `likes`."""
        return [
            buffer[(start := self.spans[index].start) : start + like.nbytes]
            .view(like.dtype)
            .view(like.shape)
            for index, like in likes.items()
        ]

    def encode(self, buffer: torch.Tensor, rank: int, skipped: Container[int] = ()) -> torch.Tensor:
        """Fill a blank buffer, update the residuals, and return the buffer."""
        jobs, overflow, slots = [], overflow_in(buffer), self._slots_for([rank])
        for part, span, slot, index in zip(self.parts, self.spans, slots, itertools.count()):
            if index in skipped:
                continue
            if slot:
                old, new = part.residual or (None, None)
                jobs.append((slot, part.values, old, new))
                continue
            corrected, key = part.corrected(), part.key._replace(rank=rank)
            payload = part.compressor.encode(corrected.view(part.shape), key)
            if payload.dtype != torch.uint8 or payload.shape != buffer[span].shape:
                raise ValueError(
                    f"{type(part.compressor).__name__} promised {len(buffer[span])} bytes, but "
                    f"encoded {payload.dtype} of shape {list(payload.shape)}"
                )
            decoded = part.compressor.decode(buffer[span].copy_(payload), part.shape, key)
            overflow |= checks.is_not_finite(corrected) | checks.is_not_finite(decoded)
            part.keep_error(corrected, decoded)
        cuda_tools.encode_messages(jobs, buffer, rank, overflow)
        return buffer

    def decode(self, senders: Sequence[Sender], targets: Targets = (), keep: float = 0) -> None:
        """Set each target, or part, to `keep` times itself plus the senders' weighted messages."""
        jobs, slots = [], self._slots_for([sender.rank for sender in senders])
        targets = targets or [part.values for part in self.parts]
        for part, span, slot, target in zip(self.parts, self.spans, slots, targets, strict=True):
            if target is None:
                continue
            if slot:
                jobs.append((slot, target))
                continue
            total = target.mul_(keep) if keep else target.zero_()
            for sender in senders:
                key = part.key._replace(rank=sender.rank)
                decoded = part.compressor.decode(sender.buffer[span], part.shape, key)
                total += decoded.reshape(-1) * sender.weight
        cuda_tools.decode_messages(jobs, senders, keep)

    def fade(self, sender: Sender, targets: Targets, share: float) -> None:
        """Take a share off sparse parts' targets where a sender sent. This overwrites the parts."""
        if all(target is None for target in targets):
            return
        ones = sender.buffer.clone()
        masks: list[torch.Tensor | None] = [None] * len(targets)
        for index, (part, target) in enumerate(zip(self.parts, targets, strict=True)):
            if target is not None and isinstance(part.compressor, Sparsifier):
                kept = part.compressor.kept(part.shape.numel())
                ones[self.spans[index]].view(torch.float32)[:kept] = 1
                masks[index] = part.values
        self.decode([Sender(ones, 1, sender.rank)], masks)
        for target, mask in zip(targets, masks, strict=True):
            if target is not None and mask is not None:
                target.addcmul_(target, mask, value=-share)


def overflow_in(buffers: torch.Tensor) -> torch.Tensor:
    """View the flag of a buffer, or of each row of buffers."""
    return buffers[..., :4].view(torch.int32)
