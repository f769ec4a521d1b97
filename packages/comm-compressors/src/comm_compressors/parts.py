"""Tensors on their way into one byte buffer, and out of several."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

import cuda_tools
from comm_compressors.codes import Fused
from comm_compressors.compressor import Compressor, Key
from cuda_tools import Sender, checks

HEADER_BYTES = 16
"""A buffer starts with an int32 that says whether its sender met a value that is not finite."""

Residual = tuple[torch.Tensor, torch.Tensor]
"""The old and the new one, each with `cuda_tools.residual_values`' extra element."""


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
        for part in parts:
            size = part.compressor.nbytes(part.shape)
            self.spans.append(slice(self.nbytes, self.nbytes + size))
            self.nbytes += size + -size % 16

    def __iter__(self) -> Iterator[tuple[Part, slice]]:
        return zip(self.parts, self.spans, strict=True)

    def encode(self, buffer: torch.Tensor, rank: int) -> torch.Tensor:
        """Fill a buffer of zeros, update the residuals, and return the buffer."""
        jobs, overflow = [], overflow_in(buffer)
        for part, span in self:
            if isinstance(part.compressor, Fused):
                slot = part.compressor.slot(part.shape.numel(), span.start, part.key, [rank])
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

    def decode(
        self,
        senders: Sequence[Sender],
        targets: Sequence[torch.Tensor] | None = None,
        keep: float = 0,
    ) -> None:
        """Set each target, or part, to `keep` times itself plus the senders' weighted messages."""
        jobs, ranks = [], [sender.rank for sender in senders]
        for (part, span), target in zip(
            self, targets or [p.values for p in self.parts], strict=True
        ):
            if isinstance(part.compressor, Fused):
                jobs.append(
                    (part.compressor.slot(part.shape.numel(), span.start, part.key, ranks), target)
                )
                continue
            total = target.mul_(keep) if keep else target.zero_()
            for sender in senders:
                key = part.key._replace(rank=sender.rank)
                total += (
                    part.compressor.decode(sender.buffer[span], part.shape, key).reshape(-1)
                    * sender.weight
                )
        cuda_tools.decode_messages(jobs, senders, keep)


def overflow_in(buffers: torch.Tensor) -> torch.Tensor:
    """View the flag of a buffer, or of each row of buffers."""
    return buffers[..., :4].view(torch.int32)
