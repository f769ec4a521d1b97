"""The base class of optimizers that treat each parameter on its own."""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch

from cuda_tools import checks
from cuda_tools.optim import checkpoint, sharding
from cuda_tools.optim.base import CheckedOptimizer, SavedState
from cuda_tools.state import Item, State, TensorSpec, allocate_state, move_state


@dataclasses.dataclass
class Work[Settings]:
    """A group's share of a step on one device. Items hold the local parts of the parameters."""

    settings: Settings
    items: list[Item]
    parameters: list[torch.Tensor]


class KernelOptimizer[Settings](CheckedOptimizer[Settings]):
    """An optimizer whose state is a few flat tensors per parameter, updated by one call per device.

    A subclass reads a group's settings, checks restored values and calls its kernel. This class
    does the rest: lazy state on local shards, exact checkpoints, and the non-finite report.
    """

    counters: ClassVar[tuple[str, ...]] = ("step",)
    """The integers in each parameter's state."""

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

    def state_bytes(self, group: Mapping[str, Any]) -> collections.Counter[torch.device]:
        settings = self.read_settings(group)
        needed: collections.Counter[torch.device] = collections.Counter()
        for parameter in group["params"]:
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                specs = self.state_specs(settings, parameter, sharding.largest_shard(parameter))
                needed[parameter.device] += sum(spec.nbytes for spec in specs.values())
        return needed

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
        loss = self.begin_step(closure)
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
        self.begin_step()
        self._update(self.apply, [(group, [(first + index, group["params"][index])])])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(
        self,
        apply: Callable[[list[Work[Settings]], torch.Tensor], None],
        selection: Sequence[tuple[Mapping[str, Any], Iterable[tuple[int, torch.Tensor]]]],
    ) -> None:
        by_device = collections.defaultdict(list)
        for group, numbered in selection:
            for device, work in self._collect(self.read_settings(group), numbered).items():
                by_device[device].append(work)
        for device, works in by_device.items():
            try:
                apply(works, self.non_finite.counter(device))
            except Exception:
                self._require_same_shapes(works)
                raise
        self.non_finite.poll()

    def _require_same_shapes(self, works: list[Work[Settings]]) -> None:
        """A kernel can only say that some state has the wrong length."""
        for parameter in (parameter for work in works for parameter in work.parameters):
            if self.state[parameter]["layout"] != sharding.layout(parameter):
                raise ValueError(
                    f"a parameter was resized to {list(parameter.shape)} after its first step; "
                    "delete its entry in optimizer.state, or make a new optimizer"
                )

    def _collect(
        self, settings: Settings, numbered: Iterable[tuple[int, torch.Tensor]]
    ) -> dict[torch.device, Work[Settings]]:
        options = self.state_options(settings)
        works: dict[torch.device, Work[Settings]] = {}
        current = None
        for number, parameter in numbered:
            weight, gradient, stream = parameter, parameter.grad, number
            if gradient is None:
                continue
            # This loop is half of a small tensor's step, so the usual case makes no call.
            if type(parameter) is not torch.nn.Parameter or gradient.is_sparse:
                weight, gradient, stream = sharding.step_operands(parameter, number)
            if (device := weight.device) != current:
                current, work = device, works.setdefault(device, Work(settings, [], []))
            state = self.state.get(parameter)
            if not state:
                state = self.state[parameter] = self.new_state(settings, parameter)
            elif state["options"] != options:
                raise checkpoint.changed_options(state["options"], options)
            elif next(iter(state.values())).device != device:
                move_state(state, device)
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
        return checkpoint.stack_tensors(parameter, state, largest)

    def saved_states(self) -> dict[torch.Tensor, State]:
        saved = {}
        for group in self.param_groups:
            settings = self.read_settings(group)
            for parameter in filter(self.state.get, group["params"]):
                saved[parameter] = self.saved_form(settings, parameter, self.state[parameter])
        return saved

    def memory_usage(self) -> dict[str, int]:
        usage: collections.Counter[str] = collections.Counter()
        for group in self.param_groups:
            settings = self.read_settings(group)
            for parameter in itertools.filterfalse(torch.nn.parameter.is_lazy, group["params"]):
                for name, spec in self._local_specs(settings, parameter).items():
                    state = self.state.get(parameter)
                    usage[spec.part] += state[name].nbytes if state else 0
        return dict(usage)

    def restore_states(self, saved: list[SavedState]) -> dict[torch.Tensor, State]:
        restored = {}
        for parameter, key, settings, state in saved:
            with self.loading(f"the saved state of parameter {key}"):
                specs, options = (
                    self._local_specs(settings, parameter),
                    self.state_options(settings),
                )
                copy = checkpoint.restore(parameter, state, specs, options, self.counters)
                self.check_values(settings, copy, sharding.local(parameter).numel())
            restored[parameter] = copy
        return restored
