"""Being an optimizer around another, whose groups and state are also the wrapper's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from cuda_tools import NonFiniteReport, checks


class Wrapper(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # so that a rank whose scaler overflowed still takes part

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps an optimizer, not a {type(optimizer).__name__}"
            )
        self.optimizer = optimizer
        # The groups are the wrapped optimizer's, so only the hooks are set up.
        super().__setstate__({})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    def __getstate__(self) -> dict[str, Any]:
        """Hooks are dropped, as by any optimizer. "step" is a scheduler's wrapper of this one."""
        dropped = "_optimizer_", "_non_finite"
        return {k: v for k, v in vars(self).items() if k != "step" and not k.startswith(dropped)}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _passed_through(
        self, hooks: Mapping[int, Callable[..., Any]], saved: StateDict
    ) -> StateDict:
        for hook in hooks.values():
            if (result := hook(self, saved)) is not None:
                saved = result
        return saved

    def _local_step(
        self, closure: Callable[[], float] | None, loss: float | None
    ) -> Callable[[], object]:
        """Return the wrapped optimizer's step, if it is to be taken. `loss` is the closure's."""
        if not self._gradients_are_usable():
            return lambda: None
        if closure is None:
            return self.optimizer.step
        ready: list[Any] = [loss]  # LBFGS evaluates it again
        return lambda: self.optimizer.step(lambda: ready.pop() if ready else closure())

    @functools.cached_property
    def _non_finite(self) -> NonFiniteReport:
        return NonFiniteReport("steps only mixed, as a gradient held a NaN or an infinity")

    def _gradients_are_usable(self) -> bool:
        """One bad element would spread to all ranks, which is worth waiting for the device."""
        gradients = [gradient for p in self._parameters() if (gradient := p.grad) is not None]
        if (found := getattr(self, "found_inf", None)) is not None:
            if (scale := getattr(self, "grad_scale", None)) is not None:
                torch._foreach_div_(gradients, scale.reshape(()))
            return not found
        overflowed = not checks.all_finite(*gradients)
        self._non_finite.counter(torch.device("cpu")).add_(overflowed)
        return not overflowed
