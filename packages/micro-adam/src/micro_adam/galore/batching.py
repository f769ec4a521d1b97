"""Taking many small matrices through one kernel call, and a large one through several."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

import cuda_tools
from cuda_tools import Item, RuleSettings

Call = tuple[RuleSettings, Item]


def _slab_elements(tensor: torch.Tensor) -> int:
    return 1 << (20 if tensor.is_cpu else 23)


def slabs(matrix: torch.Tensor, least_height: int = 0) -> list[slice]:
    """Cut the rows into slabs that fit in a cache, and are still tall enough for a fast product."""
    rows, *others = matrix.shape
    height = max(_slab_elements(matrix) // max(math.prod(others), 1), 128, least_height)
    count = max(-(-rows // height), 1)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def batches[Job](
    jobs: Iterable[Job], tensor_of: Callable[[Job], torch.Tensor]
) -> Iterator[list[Job]]:
    """Yield neighbours as soon as they fill an eighth of a slab, or on a GPU half."""
    batch, elements = [], 0
    for job in jobs:
        batch.append(job)
        elements += (tensor := tensor_of(job)).numel()
        if (8 if tensor.is_cpu else 2) * elements >= _slab_elements(tensor):
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch


def step_together(calls: list[Call], non_finite: torch.Tensor) -> None:
    alike = itertools.groupby(calls, lambda call: call[0])
    groups = [(settings, [item for _, item in some]) for settings, some in alike]
    cuda_tools.rule_step(groups, non_finite)
