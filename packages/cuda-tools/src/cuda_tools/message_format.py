"""Where and how one tensor is coded in a buffer of messages."""

import enum
from typing import NamedTuple

import torch


class Codec(enum.IntEnum):
    """Payloads are four-byte words."""

    WHOLE = 0
    """The float32 values."""
    SIGN = 1
    """The mean magnitude, or 1 if the factor is 0, then a bit for each element below zero."""
    LEVELS = 2
    """The step between levels, then for each 32 elements a word of signs and `size` of levels."""
    TOP_K = 3
    """The `size` values of greatest magnitude, then their ascending positions."""
    RANDOM_K = 4
    """The values at `size` distinct positions, which follow from the key."""
    BFLOAT16 = 5
    """The rounded values, two in a word. The residual takes only what rounding loses."""
    FLOAT16 = 6
    """Likewise."""


class Slot(NamedTuple):
    """`factor` multiplies what is sent. `offset` is in bytes, and `key` is below 2**64.

    `noise` replaces the key's randomness: float32 fractions for each element, or int32 positions
    for each sender.
    """

    codec: Codec
    size: int = 0
    factor: float = 1
    offset: int = 0
    key: int = 0
    noise: torch.Tensor | None = None

    def nbytes(self, length: int) -> int:
        if self.codec >= Codec.BFLOAT16:
            return 2 * (length + length % 2)
        if self.codec >= Codec.TOP_K:
            return self.size * (8 if self.codec == Codec.TOP_K else 4)
        return 4 * (length if self.codec == Codec.WHOLE else 1 + -(-length // 32) * (self.size + 1))


class Sender(NamedTuple):
    buffer: torch.Tensor
    weight: float
    rank: int


EncodeJob = tuple[Slot, torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""A slot, a contiguous float32 tensor, and its old and new residual, which may be the same."""

DecodeJob = tuple[Slot, torch.Tensor]


def residual_values(residual: torch.Tensor) -> torch.Tensor:
    """Return what a residual stands for: each element minus the last one times its sign.

    That last, extra element lets the sign code update a residual before its scale is known.
    """
    stored, owed = residual[:-1], residual[-1]
    return stored - torch.where(stored < 0, -owed, owed)
