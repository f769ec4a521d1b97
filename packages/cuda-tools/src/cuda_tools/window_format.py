"""The arguments of the operations on a window of gradients."""

from typing import NamedTuple

import torch

from cuda_tools.formats import BlockSparseRows, DenseRows
from cuda_tools.state import Item

Window = BlockSparseRows | DenseRows
"""Rows of float32 or bfloat16 values."""

Piece = tuple[int, torch.Tensor]
"""A position in a long vector, and the tensor that holds its elements from there on."""


class DescentSettings(NamedTuple):
    """w <- decay * w - lr * v, where v <- momentum * v + (1 - momentum) * the direction.

    With a momentum, v is the flat float32 `"momentum_buffer"` of the item's state.
    """

    lr: float
    decay: float = 1
    momentum: float = 0
    stochastic_rounding: bool = True
    seed: int = 0


Move = tuple[int, DescentSettings, Item]
"""A position in a long vector, and the weight that follows its elements from there on."""
