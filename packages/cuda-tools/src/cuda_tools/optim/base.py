"""The base class that keeps the optimizer contract around a fused kernel."""

import abc
import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from cuda_tools import checks
from cuda_tools.optim import checkpoint, sharding
from cuda_tools.optim.non_finite import NonFiniteReport
from cuda_tools.state import Item, State, TensorSpec, allocate_state

Settings = TypeVar("Settings")


@dataclasses.dataclass
class Work(Generic[Settings]):
    """A group's share of a step on one device. Items hold the local parts of the parameters."""

    settings: Settings
    items: list[Item]
    parameters: list[torch.Tensor]


def _device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return float("inf")


class KernelOptimizer(torch.optim.Optimizer, abc.ABC, Generic[Settings]):
    """An optimizer whose state is a few flat tensors per parameter, updated by one call per device.

    A subclass reads a group's settings, checks restored values and calls its kernel. This class
    does the rest: lazy state on local shards, exact checkpoints, and the non-finite report.
    """

    format_version: ClassVar[int]
    counters: ClassVar[tuple[str, ...]] = ("step",)
    """The integers in each parameter's state."""
    memory_advice: ClassVar[str]
    """What to do if the state cannot fit."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.read_settings(defaults)
        super().__init__(params, {**defaults, "format_version": self.format_version})

    @abc.abstractmethod
    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        """Return a group's settings, or raise ValueError."""

    @abc.abstractmethod
    def state_options(self, settings: Settings) -> dict[str, float]:
        """Return the options that give the state its meaning. They are fixed once it exists."""

    @abc.abstractmethod
    def state_specs(
        self, settings: Settings, parameter: torch.Tensor, shard: Sequence[int]
    ) -> dict[str, TensorSpec]:
        """Describe the state of the part of a parameter that has the shape `shard`."""

    @abc.abstractmethod
    def check_values(self, settings: Settings, state: State, length: int) -> None:
        """Raise ValueError or IndexError if no run could have produced a restored state."""

    @abc.abstractmethod
    def apply(self, work: list[Work[Settings]], non_finite: torch.Tensor) -> None:
        """Take one step on the device of the counter `non_finite`, and advance the step counts."""

    @functools.cached_property
    def _non_finite(self) -> NonFiniteReport:
        return NonFiniteReport()

    @functools.cached_property
    def _planned_bytes(self) -> collections.Counter[torch.device]:
        return sum(map(self._state_bytes, self.param_groups), collections.Counter())

    def _state_bytes(self, group: Mapping[str, Any]) -> collections.Counter[torch.device]:
        settings = self.read_settings(group)
        needed: collections.Counter[torch.device] = collections.Counter()
        for parameter in group["params"]:
            if parameter.requires_grad:
                specs = self.state_specs(settings, parameter, sharding.largest_shard(parameter))
                needed[parameter.device] += sum(spec.nbytes for spec in specs.values())
        return needed

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, unless an option or a parameter is invalid or the state cannot fit."""
        planned = self._planned_bytes
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter is listed twice in a group; list each one once")
        for parameter in group["params"]:
            if parameter.requires_grad:
                checks.float_tensor("a parameter", parameter)
        planned = planned + self._state_bytes(group)
        for device, needed in planned.items():
            if needed > (memory := _device_memory(device)):
                raise ValueError(
                    f"{type(self).__name__} would need {needed:,} bytes of state on {device}, "
                    f"which has {memory:,.0f}; {self.memory_advice}"
                )
        self._planned_bytes = planned
        self.param_groups.append(group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. Return the closure's loss, if any."""
        return self.step_with(self.apply, closure)

    def step_with(
        self,
        apply: Callable[[list[Work[Settings]], torch.Tensor], None],
        closure: Callable[[], float] | None,
    ) -> float | None:
        """For subclasses whose `step` takes more arguments: step with a variant of `apply`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        selection, first = [], 0
        for group in self.param_groups:
            selection.append((group, enumerate(group["params"], first)))
            first += len(group["params"])
        self._update(apply, selection)
        return loss

    def step_one(self, group_index: int, index: int) -> None:
        """Update one parameter, given by its place in `param_groups`, exactly as `step` would."""
        group = self.param_groups[group_index]
        first = sum(len(earlier["params"]) for earlier in self.param_groups[:group_index])
        self._update(self.apply, [(group, [(first + index, group["params"][index])])])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(
        self,
        apply: Callable[[list[Work[Settings]], torch.Tensor], None],
        selection: Sequence[tuple[Mapping[str, Any], Iterable[tuple[int, torch.Tensor]]]],
    ) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, so a CUDA graph cannot replay "
                "it; call step() outside the graph"
            )
        by_device = collections.defaultdict(list)
        for group, numbered in selection:
            for device, work in self._collect(self.read_settings(group), numbered).items():
                by_device[device].append(work)
        for device, works in by_device.items():
            apply(works, self._non_finite.counter(device))
        self._non_finite.poll()

    def _collect(
        self, settings: Settings, numbered: Iterable[tuple[int, torch.Tensor]]
    ) -> dict[torch.device, Work[Settings]]:
        options = self.state_options(settings)
        works: dict[torch.device, Work[Settings]] = {}
        current = None
        for stream, parameter in numbered:
            weight, gradient = parameter, parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise RuntimeError(
                    f"{type(self).__name__} needs dense gradients; give embeddings sparse=False"
                )
            if type(parameter) is not torch.nn.Parameter and sharding.is_distributed(parameter):
                weight, gradient = sharding.local(parameter), sharding.local_gradient(parameter)
                stream += sharding.shard_index(parameter) << sharding.SHARD_STREAM_SHIFT
                torch.autograd.graph.increment_version(parameter)
            if (device := weight.device) != current:
                current, work = device, works.setdefault(device, Work(settings, [], []))
            state = self.state.get(parameter)
            if not state:
                state = self.state[parameter] = self.new_state(settings, parameter)
            elif state["options"] != options:
                raise ValueError(
                    f"the state was built for {state['options']}, which cannot change to "
                    f"{options}; set them back, or make a new optimizer"
                )
            elif next(iter(state.values())).device != device:
                state.update({k: v.to(device) for k, v in state.items() if torch.is_tensor(v)})
            work.items.append((weight, gradient, state, stream))
            work.parameters.append(parameter)
        return works

    def _local_specs(self, settings: Settings, parameter: torch.Tensor) -> dict[str, TensorSpec]:
        return self.state_specs(settings, parameter, sharding.local(parameter).shape)

    def new_state(self, settings: Settings, parameter: torch.Tensor) -> State:
        """Return a parameter's state before its first step. Its tensors come first."""
        checks.plain_tensor("a parameter", sharding.local(parameter))
        state = allocate_state(self._local_specs(settings, parameter), parameter.device)
        described = {"layout": sharding.layout(parameter), "options": self.state_options(settings)}
        return state | dict.fromkeys(self.counters, 0) | described

    def saved_form(self, settings: Settings, parameter: torch.Tensor, state: State) -> State:
        """Return a parameter's state as a checkpoint holds it."""
        if not sharding.splits(parameter):
            return state
        largest = self.state_specs(settings, parameter, sharding.largest_shard(parameter))
        return state | {
            name: sharding.stack_shards(parameter, state[name], spec.nbytes)
            for name, spec in largest.items()
        }

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds, by part. A step allocates them."""
        usage: collections.Counter[str] = collections.Counter()
        for group in self.param_groups:
            settings = self.read_settings(group)
            for parameter in group["params"]:
                for name, spec in self._local_specs(settings, parameter).items():
                    state = self.state.get(parameter)
                    usage[spec.part] += state[name].nbytes if state else 0
        return dict(usage)

    def state_dict(self) -> StateDict:
        """Return the state as tensors and numbers. A sharded parameter's tensors are DTensors."""

        def export_shards(_: torch.optim.Optimizer, packed: StateDict) -> None:
            for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
                settings = self.read_settings(group)
                for parameter, key in zip(group["params"], packed_group["params"], strict=True):
                    if state := packed["state"].get(key):
                        packed["state"][key] = self.saved_form(settings, parameter, state)

        self._non_finite.poll(wait=True)
        with self.register_state_dict_post_hook(export_shards, prepend=True):
            return super().state_dict()

    def convert_foreign(self, saved: StateDict) -> StateDict:
        """Return another optimizer's checkpoint in this one's format, or raise ValueError."""
        raise ValueError("it has no format_version, so another kind of optimizer saved it")

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore a copy of the state, or raise CheckpointError and change nothing."""
        restored: dict[torch.Tensor, State] = {}

        # As hooks, these run inside the user's own, and keep the tensors from PyTorch's casts.
        def take(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            with self._loading("the checkpoint"):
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
            for number, group in enumerate(saved["param_groups"]):
                restored.update(self._restore_group(number, group, saved["state"]))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    def _loading(self, what: str) -> contextlib.AbstractContextManager[None]:
        return checkpoint.explained(f"{type(self).__name__} cannot load {what}")

    @torch.no_grad()
    def _restore_group(
        self, number: int, saved: Mapping[str, Any], states: Mapping[Any, State]
    ) -> dict[torch.Tensor, State]:
        group = self.param_groups[number]
        with self._loading(f"group {number} of the checkpoint"):
            if (version := saved["format_version"]) != self.format_version:
                raise ValueError(
                    f"it has format version {version}, and this release reads version "
                    f"{self.format_version}; upgrade the package"
                )
            settings = self.read_settings(saved)
            options, current = (
                self.state_options(settings),
                self.state_options(self.read_settings(group)),
            )
            remedy = "Construct the optimizer with the saved values."
            checkpoint.require_same("state format", options, current, remedy)
        restored = {}
        for parameter, key in zip(group["params"], saved["params"], strict=True):
            if states.get(key):
                with self._loading(f"the saved state of parameter {key}"):
                    specs = self._local_specs(settings, parameter)
                    state = checkpoint.restore(
                        parameter, states[key], specs, options, self.counters
                    )
                    self.check_values(settings, state, sharding.local(parameter).numel())
                restored[parameter] = state
        return restored
