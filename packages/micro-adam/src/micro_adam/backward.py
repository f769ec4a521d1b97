"""Taking the optimizer's step inside the backward pass."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from cuda_tools import DDPWatch, KernelOptimizer
from micro_adam import passes
from micro_adam.micro_adam import MicroAdam
from micro_adam.returning import ReturningOptimizer

# Parameters hold their stepping in this attribute. Held by a hook, it could never be collected.
_ATTRIBUTE = "_backward_stepping"


def _on_gradient(parameter: torch.Tensor) -> None:
    getattr(parameter, _ATTRIBUTE)._arrived(parameter)


class BackwardStepping:
    """The hooks of `step_in_backward`. Leaving it as a context manager removes them."""

    def __init__(self, optimizer: KernelOptimizer[Any]) -> None:
        self._optimizer = optimizer
        self._accumulating = False
        self._places = {
            parameter: (group_index, index)
            for group_index, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
            if parameter.requires_grad
        }
        if any(getattr(parameter, _ATTRIBUTE, None) for parameter in self._places):
            raise ValueError("a parameter already steps in backward; remove those hooks first")
        self._wrappers = DDPWatch(self._places)
        self._accumulated: set[torch.Tensor] = set()
        self._pass: weakref.ref[passes.Pass] | None = None
        self._handles = [p.register_post_accumulate_grad_hook(_on_gradient) for p in self._places]
        for parameter in self._places:
            setattr(parameter, _ATTRIBUTE, self)
        # These make PyTorch refuse to swap a parameter's contents, which would drop its hook.
        self._anchors = [*map(weakref.ref, self._places)]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled parameter loses its hooks. What is left is false, and safe to load."""
        return collections.OrderedDict, ()

    def _arrived(self, parameter: torch.Tensor) -> None:
        wrapper = self._wrappers.wrapper_of(parameter)
        if self._accumulating or (wrapper and not wrapper.require_backward_grad_sync):
            self._accumulated.add(parameter)
            return
        if passes.is_running():  # a pipeline has FSDP2 deliver gradients after it
            current = self._current_pass()
            if wrapper:
                return current.note(wrapper)
            if parameter in current.stepped:
                raise RuntimeError(
                    "a weight got a second gradient after its step in this backward pass, as a "
                    "shared one does under reentrant checkpointing; set use_reentrant=False"
                )
            current.stepped.add(parameter)
        self._step(parameter)

    def _current_pass(self) -> passes.Pass:
        current = self._pass() if self._pass else None
        if current is None or current.is_over:
            current = passes.Pass(self._step_the_rest)
            self._pass = weakref.ref(current)
        return current

    def _step_the_rest(self, ended: passes.Pass) -> None:
        """Those that only earlier micro-batches used, and DDP's, which any rank may have used."""
        accumulated, self._accumulated = self._accumulated, set()
        for parameter in self._places:
            wrapper = self._wrappers.wrapper_of(parameter)
            if wrapper in ended.reducing if wrapper else parameter in accumulated:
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
            delattr(parameter, _ATTRIBUTE)
        self._anchors.clear()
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
    if not isinstance(optimizer, MicroAdam | ReturningOptimizer):
        raise TypeError(
            f"step_in_backward needs an optimizer of this package, not {type(optimizer).__name__}"
        )
    if max_grad_norm is not None:
        raise ValueError(
            "clipping by the global norm needs all gradients before any is applied, so "
            f"max_grad_norm={max_grad_norm} cannot work inside backward; take ordinary steps"
        )
    return BackwardStepping(optimizer)
