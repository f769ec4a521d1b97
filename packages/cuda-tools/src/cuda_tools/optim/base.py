"""The base class that keeps the optimizer contract, whatever the state looks like."""

import abc
import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import ParamsT, StateDict

from cuda_tools import checks
from cuda_tools.optim import checkpoint
from cuda_tools.optim.non_finite import NonFiniteReport
from cuda_tools.state import State


class SavedState(NamedTuple):
    """One parameter's entry in a checkpoint, with its group's settings there."""

    parameter: torch.Tensor
    key: Any
    settings: Any
    state: State


class CheckedOptimizer[Settings](torch.optim.Optimizer, abc.ABC):
    """An optimizer that checks its groups and their memory, and never loads half a checkpoint.

    A subclass reads a group's settings, takes the step, and checks restored state.
    """

    format_version: ClassVar[int]
    memory_advice: str
    """What to do if the state cannot fit."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.read_settings(defaults)
        checks.real("lr", defaults.get("lr", 0))
        super().__init__(params, {**defaults, "format_version": self.format_version})

    @abc.abstractmethod
    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        """Return a group's settings, or raise ValueError."""

    @abc.abstractmethod
    def state_options(self, settings: Settings) -> dict[str, float]:
        """Return the options that give the state its meaning. They are fixed once it exists."""

    @abc.abstractmethod
    def state_bytes(self, group: Mapping[str, Any]) -> collections.Counter[torch.device]:
        """Return what a group will add to the state on each device, or raise ValueError."""

    @abc.abstractmethod
    def restore_states(self, saved: list[SavedState]) -> dict[torch.Tensor, State]:
        """Return checked copies of the states. Work inside `loading`, and change nothing."""

    @abc.abstractmethod
    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds, by part. A step allocates them."""

    def saved_states(self) -> dict[torch.Tensor, State]:
        """Return the states that a checkpoint holds in another form than `self.state` does."""
        return {}

    def check_parameter(self, parameter: torch.Tensor) -> None:
        """Raise if a trainable parameter is of a kind that cannot be optimized."""
        checks.float_tensor("a parameter", parameter)

    @functools.cached_property
    def non_finite(self) -> NonFiniteReport:
        return NonFiniteReport()

    @functools.cached_property
    def _planned_bytes(self) -> collections.Counter[torch.device]:
        return sum(map(self.state_bytes, self.param_groups), collections.Counter())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, unless an option or a parameter is invalid or the state cannot fit."""
        planned = self._planned_bytes
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        checks.real("lr", group.get("lr", 0))
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter is listed twice in a group; list each one once")
        for parameter in group["params"]:
            if parameter.requires_grad:
                self.check_parameter(parameter)
        planned = planned + self.state_bytes(group)
        for device, needed in planned.items():
            checks.fits(type(self).__name__, needed, device, self.memory_advice)
        self._planned_bytes = planned
        self.param_groups.append(group)

    def begin_step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Refuse to be captured in a CUDA graph, then return the closure's loss, if any."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, so a CUDA graph cannot replay "
                "it; call step() outside the graph"
            )
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def state_dict(self) -> StateDict:
        """Return the state as tensors and numbers. A sharded parameter's tensors are DTensors."""

        def export(_: torch.optim.Optimizer, packed: StateDict) -> None:
            states = self.saved_states()
            for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
                for parameter, key in zip(group["params"], packed_group["params"], strict=True):
                    if parameter in states:
                        packed["state"][key] = states[parameter]

        self.non_finite.poll(wait=True)
        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def convert_foreign(self, saved: StateDict) -> StateDict:
        """Return another optimizer's checkpoint in this one's format, or raise ValueError."""
        raise ValueError("it has no format_version, so another kind of optimizer saved it")

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore a copy of the state, or raise CheckpointError and change nothing."""
        restored: dict[torch.Tensor, State] = {}

        # As hooks, these run inside the user's own, and keep the tensors from PyTorch's casts.
        def take(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            with self.loading("the checkpoint"):
                sizes = [len(group["params"]) for group in self.param_groups]
                if (
                    saved_sizes := [len(group["params"]) for group in saved["param_groups"]]
                ) != sizes:
                    raise ValueError(f"its groups hold {saved_sizes} parameters, not {sizes}")
                if "format_version" not in saved["param_groups"][0]:
                    saved = self.convert_foreign(saved)
                keys = {key for group in saved["param_groups"] for key in group["params"]}
                if strays := saved["state"].keys() - keys:
                    raise ValueError(f"it has state for parameters in no group: {list(strays)}")
            entries = [
                entry
                for number, group in enumerate(saved["param_groups"])
                for entry in self._read_group(number, group, saved["state"])
            ]
            with torch.inference_mode(False), torch.no_grad():
                restored.update(self.restore_states(entries))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    def loading(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Turn errors inside the block into a CheckpointError that names `what`."""
        return checkpoint.explained(f"{type(self).__name__} cannot load {what}")

    def _read_group(
        self, number: int, saved: Mapping[str, Any], states: Mapping[Any, State]
    ) -> list[SavedState]:
        group = self.param_groups[number]
        with self.loading(f"group {number} of the checkpoint"):
            checkpoint.require_version(saved["format_version"], self.format_version)
            settings = self.read_settings(saved)
            options, current = (
                self.state_options(settings),
                self.state_options(self.read_settings(group)),
            )
            remedy = "Construct the optimizer with the saved values."
            checkpoint.require_same("state format", options, current, remedy)
        return [
            SavedState(parameter, key, settings, states[key])
            for parameter, key in zip(group["params"], saved["params"], strict=True)
            if states.get(key)
        ]
