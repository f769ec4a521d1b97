"""Small matrices of one form are joined, as an operation on one costs less than starting it."""

import collections
from collections.abc import Hashable, Mapping

import torch

# In elements, of an item's largest matrix and of those of a whole batch.
_SMALL_ON_A_CPU, _SMALL_ON_A_GPU, _MOST_IN_A_BATCH = 1 << 12, 1 << 21, 1 << 24


def is_small(elements: int, device: torch.device) -> bool:
    return elements < (_SMALL_ON_A_CPU if device.type == "cpu" else _SMALL_ON_A_GPU)


def batches[Item](forms: Mapping[Item, tuple[int, Hashable]]) -> list[list[Item]]:
    """Take each item's elements and form. Return the batches that have several items."""
    alike = collections.defaultdict(list)
    for item, form in forms.items():
        alike[form].append(item)
    found = []
    for (elements, _), items in alike.items():
        most = _MOST_IN_A_BATCH // elements
        found += [items[first : first + most] for first in range(0, len(items) - 1, most)]
    return found
