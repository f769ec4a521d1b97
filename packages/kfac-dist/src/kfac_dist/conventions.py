"""How sums of outer products are scaled into factors.

A = the sum of `a` times a a^T, over the total `count`. G = the sum of `g` times g g^T, times
`output_scales`. Sums and totals cover all calls, micro-batches and pooling ranks.
"""

from typing import NamedTuple

import torch

from kfac_dist.options import Options


class CallWeights(NamedTuple):
    a: float
    g: float
    count: int  # type: ignore[assignment]


def call_weights(convention: str, rows: int, positions: int) -> CallWeights:
    if convention == "kfac-pytorch":
        return CallWeights(1 / (rows * positions**2), 1 / (rows * positions**2), 1)
    if convention == "horovod":
        return CallWeights(1 / positions, positions, rows)
    return CallWeights(1, 1, rows)


def output_scales(options: Options, counts: torch.Tensor, loss_terms: torch.Tensor) -> torch.Tensor:
    """Return a number for each layer's count. The loss terms are those of the pooling ranks."""
    ranks = options.pooling_ranks
    if options.convention == "kfac-pytorch":
        return counts.reciprocal()
    if options.loss_reduction == "sum":
        return torch.full_like(counts, 1 / ranks)
    undivided = options.accumulation_steps if options.loss_reduction == "undivided_mean" else 1
    return (loss_terms / (undivided * ranks**2)).expand_as(counts)
