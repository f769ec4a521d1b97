"""Compressing many tensors into one byte buffer, and adding up many senders' buffers."""

from collections.abc import Sequence

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch
from cuda_tools.message_format import DecodeJob, EncodeJob, Sender
from cuda_tools.reference import messages as reference


def encode_messages(
    jobs: Sequence[EncodeJob], buffer: torch.Tensor, rank: int, overflow: torch.Tensor
) -> None:
    """Write each tensor plus its old residual into a uint8 buffer. The loss is the new residual.

    `rank` sets this sender's random bits apart. The int32 `overflow` becomes 1 if a value is not
    finite. Equal magnitudes go to the lower position.
    """
    arguments = list(jobs), buffer, rank, overflow
    dispatch(buffer.device, _core.encode_messages, reference.encode_messages, *arguments)


def decode_messages(jobs: Sequence[DecodeJob], senders: Sequence[Sender], keep: float = 0) -> None:
    """Set each float32 target to `keep` times itself, plus the weighted messages in their order."""
    arguments = list(jobs), list(senders), keep
    dispatch(senders[0].buffer.device, _core.decode_messages, reference.decode_messages, *arguments)
