"""Which DistributedDataParallel, if any, averages a parameter's gradient."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from cuda_tools.optim import sharding


class _Census:
    """Numbers each new DistributedDataParallel, as it takes its module."""

    def __init__(self) -> None:
        self.count = 0
        self.numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        torch.nn.modules.module.register_module_module_registration_hook(self._note)

    def _note(self, module: torch.nn.Module, *_: object) -> None:
        if isinstance(module, DistributedDataParallel):
            self.numbers[module] = self.count = self.count + 1


_census = functools.cache(_Census)


class DDPWatch:
    """Finds parameters' wrappers, also if they are wrapped later or again. It keeps none alive."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters, self._census = list(parameters), _census()
        self._found: dict[torch.Tensor, weakref.ref[DistributedDataParallel]] = {}
        self._searched_at = -1

    def wrapper_of(self, parameter: torch.Tensor) -> DistributedDataParallel | None:
        if self._searched_at != self._census.count:
            found = sharding.find_ddp(
                self._parameters, lambda its: self._census.numbers.get(its, 0)
            )
            self._found = {parameter: weakref.ref(its) for parameter, its in found.items()}
            self._searched_at = self._census.count
        reference = self._found.get(parameter)
        return reference() if reference else None
