"""The base class that keeps the optimizer contract around a fused kernel."""

import abc
import collections
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from cuda_tools import checks
from cuda_tools.optim import checkpoint, sharding
from cuda_tools.optim.non_finite import NonFiniteReport
from cuda_tools.state import Item, State, TensorSpec, allocate_state


class GroupSettings(Protocol):
    def state_specs(self, length: int) -> dict[str, TensorSpec]: ...


Settings = TypeVar("Settings", bound=GroupSettings)
Work = list[tuple[Settings, list[Item]]]
"""What a step has to do on one device: each group's settings, with its tensors."""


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
    state_options: ClassVar[tuple[str, ...]]
    """The options that give the state its meaning. They are fixed once it exists."""
    memory_advice: ClassVar[str]
    """What to do if the state cannot fit."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.read_settings(defaults)
        super().__init__(params, {**defaults, "format_version": self.format_version})

    @abc.abstractmethod
    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        """Return a group's settings, or raise ValueError."""

    @abc.abstractmethod
    def check_values(self, settings: Settings, state: State, length: int) -> None:
        """Raise ValueError or IndexError if no run could have produced a restored state."""

    @abc.abstractmethod
    def apply(self, work: Work[Settings], non_finite: torch.Tensor) -> None:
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
                specs = settings.state_specs(sharding.largest_shard(parameter))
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
        """Update every parameter that has a gradient. Return the closure's loss, if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _update(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, so a CUDA graph cannot replay "
                "it; call step() outside the graph"
            )
        for device, work in self._collect_work().items():
            self.apply(work, self._non_finite.counter(device))
        self._non_finite.poll()

    def _collect_work(self) -> dict[torch.device, Work[Settings]]:
        work: dict[torch.device, Work[Settings]] = collections.defaultdict(list)
        first = 0
        for group in self.param_groups:
            settings = self.read_settings(group)
            for device, items in self._items(settings, group["params"], first).items():
                work[device].append((settings, items))
            first += len(group["params"])
        return work

    def _options(self, settings: Settings) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in self.state_options}

    def _items(
        self, settings: Settings, parameters: Sequence[torch.Tensor], first: int
    ) -> dict[torch.device, list[Item]]:
        options = self._options(settings)
        probe = next(iter(settings.state_specs(0)))
        items: dict[torch.device, list[Item]] = collections.defaultdict(list)
        for stream, parameter in enumerate(parameters, first):
            weight, gradient = parameter, parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise RuntimeError(
                    f"{type(self).__name__} needs dense gradients; build embeddings with sparse=False"
                )
            if type(parameter) is not torch.nn.Parameter and sharding.is_distributed(parameter):
                weight, gradient = sharding.local(parameter), sharding.local_gradient(parameter)
                stream += sharding.shard_index(parameter) << 32
                torch.autograd.graph.increment_version(parameter)
            device = weight.device
            state = self.state.get(parameter)
            if not state:
                checks.plain_tensor("a parameter", weight)
                state = self.state[parameter] = allocate_state(
                    settings.state_specs(weight.numel()), device
                ) | {"layout": sharding.layout(parameter), "options": dict(options)}
            elif state["options"] != options:
                raise ValueError(
                    f"the state was built for {state['options']}, which cannot change to {options}; "
                    "set them back, or make a new optimizer"
                )
            elif state[probe].device != device:
                state.update({name: state[name].to(device) for name in settings.state_specs(0)})
            items[device].append((weight, gradient, state, stream))
        return items

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds, by part. A step allocates them."""
        usage: collections.Counter[str] = collections.Counter()
        for group in self.param_groups:
            states = [self.state.get(parameter) for parameter in group["params"]]
            for name, spec in self.read_settings(group).state_specs(0).items():
                usage[spec.part] += sum(state[name].nbytes for state in states if state)
        return dict(usage)

    def state_dict(self) -> StateDict:
        """Return the state as tensors and numbers. A sharded parameter's tensors are DTensors."""

        def export_shards(_: torch.optim.Optimizer, packed: StateDict) -> None:
            for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
                settings = self.read_settings(group)
                for parameter, key in zip(group["params"], packed_group["params"], strict=True):
                    if sharding.splits(parameter) and (state := packed["state"].get(key)):
                        largest = settings.state_specs(sharding.largest_shard(parameter))
                        packed["state"][key] = checkpoint.export_shard(parameter, state, largest)

        self._non_finite.poll(wait=True)
        with self.register_state_dict_post_hook(export_shards, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore a copy of the state, or raise CheckpointError and change nothing."""
        restored: dict[torch.Tensor, State] = {}

        # As hooks, these run inside the user's own, and keep the tensors from PyTorch's casts.
        def take(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            restored.update(self._restore(saved))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _restore(self, saved: StateDict) -> dict[torch.Tensor, State]:
        restored = {}
        where = "the checkpoint"
        try:
            states, saved_groups = dict(saved["state"]), saved["param_groups"]
            sizes = [len(group["params"]) for group in self.param_groups]
            if (saved_sizes := [len(group["params"]) for group in saved_groups]) != sizes:
                raise ValueError(f"its groups hold {saved_sizes} parameters, not {sizes}")
            for number, group in enumerate(self.param_groups):
                where = f"group {number} of the checkpoint"
                settings = self._saved_settings(saved_groups[number], group)
                for parameter, key in zip(group["params"], saved_groups[number]["params"], strict=True):
                    where = f"the saved state of parameter {key}"
                    if state := states.pop(key, None):
                        length = sharding.local(parameter).numel()
                        restored[parameter] = checkpoint.restore(
                            parameter, state, settings.state_specs(length), self._options(settings)
                        )
                        self.check_values(settings, restored[parameter], length)
            if states:
                where = "the checkpoint"
                raise ValueError(f"it has state for parameters in no group: {list(states)}")
        except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            message = f"{type(self).__name__} cannot load {where}: {cause}"
            raise checkpoint.CheckpointError(message) from error
        return restored

    def _saved_settings(self, saved: Mapping[str, Any], group: Mapping[str, Any]) -> Settings:
        version = saved.get("format_version")
        if version is None:
            raise ValueError("it has no format_version, so another kind of optimizer saved it")
        if version != self.format_version:
            raise ValueError(
                f"it has format version {version}, and this release reads version "
                f"{self.format_version}; upgrade the package"
            )
        settings = self.read_settings(saved)
        checkpoint.require_same(
            "state format",
            self._options(settings),
            self._options(self.read_settings(group)),
            "Construct the optimizer with the saved values.",
        )
        return settings
