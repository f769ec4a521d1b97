"""`step(return_updates=...)`: handing back the change in place of applying it."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import cuda_tools
from cuda_tools import Work, checks, sharding
from micro_adam.rule_group import Buffers


class ReturningOptimizer[Settings](cuda_tools.KernelOptimizer[Settings]):
    @abc.abstractmethod
    def apply(
        self, work: list[Work[Settings]], non_finite: torch.Tensor, buffers: Buffers | None = None
    ) -> None: ...

    def step(
        self,
        closure: Callable[[], float] | None = None,
        *,
        return_updates: Mapping[torch.Tensor, torch.Tensor] | None = None,
    ) -> Any:
        """Update every parameter that has a gradient. Return the closure's loss, if any.

        A parameter in `return_updates` stays as it is. Its state advances, and its buffer gets the
        change, with the sign and the learning rate but without weight decay: zeros if it has no
        gradient. A buffer may be the gradient itself.
        """
        if not return_updates:
            return self.step_with(self.apply, closure)
        buffers = self._local_buffers(return_updates)
        loss = self.step_with(functools.partial(self.apply, buffers=buffers), closure)
        for parameter, buffer in buffers.items():
            if parameter.grad is None:
                buffer.detach().zero_()
        return loss

    @torch.no_grad()
    def _local_buffers(self, requested: Mapping[torch.Tensor, torch.Tensor]) -> Buffers:
        known = {parameter for group in self.param_groups for parameter in group["params"]}
        buffers = {}
        for parameter, buffer in requested.items():
            if parameter not in known:
                raise ValueError("a key of return_updates is not a parameter of this optimizer")
            buffer, weight = sharding.local(buffer), sharding.local(parameter)
            checks.plain_tensor("a buffer in return_updates", buffer)
            if buffer.shape != weight.shape or buffer.device != weight.device:
                raise ValueError(
                    f"a buffer in return_updates has shape {list(buffer.shape)} on "
                    f"{buffer.device}, and its parameter {list(weight.shape)} on {weight.device}"
                )
            buffers[parameter] = buffer
        return buffers
