"""Sharing out work among ranks."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[float], ranks: int, *, largest_first: bool = True) -> list[int]:
    """Return an owner for each job: in turn, the least loaded rank, and of those the lowest.

    Examples:
        >>> balance([1, 5, 3, 2], 2)
        [0, 0, 1, 1]
    """
    jobs = range(len(costs))
    loads, owners = [(0.0, rank) for rank in range(ranks)], [0] * len(costs)
    for job in sorted(jobs, key=lambda job: -costs[job]) if largest_first else jobs:
        load, owners[job] = loads[0]
        heapq.heapreplace(loads, (load + costs[job], owners[job]))
    return owners
