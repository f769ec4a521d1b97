"""Taking the optimizer's step inside the backward pass."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from cuda_tools import KernelOptimizer, sharding

# By parameter, as a forgotten optimizer's hooks would take the gradients from a new one's.
_hooked = WeakIdKeyDictionary()


class BackwardStepping:
    """The hooks of `step_in_backward`. Leaving it as a context manager removes them."""

    def __init__(self, optimizer: KernelOptimizer[Any]) -> None:
        self._optimizer = optimizer
        self._accumulating = False
        self._reduced_pending = False
        self._places = {
            parameter: (group_index, index)
            for group_index, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
            if parameter.requires_grad
        }
        if any(parameter in _hooked for parameter in self._places):
            raise ValueError("a parameter already steps in backward; remove those hooks first")
        _hooked.update(dict.fromkeys(self._places, True))
        self._handles = [p.register_post_accumulate_grad_hook(self._arrived) for p in self._places]

    @functools.cached_property
    def _wrappers(self) -> dict[torch.Tensor, DistributedDataParallel]:
        return sharding.find_ddp(self._places)

    def _arrived(self, parameter: torch.Tensor) -> None:
        wrapper = self._wrappers.get(parameter)
        if self._accumulating or (wrapper and not wrapper.require_backward_grad_sync):
            return
        if wrapper is None:
            self._step(parameter)
        else:
            # DDP finishes its all-reduce in a callback that it has yet to queue, so go last.
            self._reduced_pending = True
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._step_reduced))

    def _step_reduced(self) -> None:
        if self._reduced_pending:
            self._reduced_pending = False
            # All of them, as DDP also gives gradients to parameters that only other ranks used.
            for parameter in self._wrappers:
                self._step(parameter)

    def _step(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._optimizer.step_one(*self._places[parameter])
            parameter.grad = None
            vars(self._optimizer)["_opt_called"] = True  # or schedulers warn that it never steps

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        """Let backward passes only add to the gradients. The next pass outside applies the sum."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def remove(self) -> None:
        """Go back to ordinary steps."""
        for parameter in self._places if self._handles else ():
            del _hooked[parameter]
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "BackwardStepping":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def step_in_backward(
    optimizer: KernelOptimizer[Any], *, max_grad_norm: float | None = None
) -> BackwardStepping:
    """Apply and free each gradient as soon as the backward pass has it.

    The weights, the state and the checkpoint are those of ordinary steps. `optimizer.step()` may
    stay in the loop: it finds only the gradients of parameters that were added or unfrozen later.
    Nothing can act on all gradients together any more, so `clip_grad_norm_` finds none to clip and
    `GradScaler` none to unscale.
    """
    if not isinstance(optimizer, KernelOptimizer):
        raise TypeError(
            f"step_in_backward needs an optimizer of this package, not {type(optimizer).__name__}"
        )
    if max_grad_norm is not None:
        raise ValueError(
            "clipping by the global norm needs all gradients before any is applied, so "
            f"max_grad_norm={max_grad_norm} cannot work inside backward; take ordinary steps"
        )
    return BackwardStepping(optimizer)
