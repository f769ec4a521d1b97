"""What the dense and the sparse optimizer share, which is all but their constructors."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch.nn.parameter import is_lazy

import cuda_tools
from cuda_tools import DescentSettings, SavedState, State, TensorSpec, checkpoint, checks, sharding
from sparse_mfac import gram
from sparse_mfac.spans import Member, Span, find_spans, kind_of
from sparse_mfac.window import MEMORY_ADVICE, WindowFormat


class Settings(NamedTuple):
    window: WindowFormat
    damp: float
    descent: DescentSettings


def _require_one_system(first: Settings, other: Settings) -> None:
    ours, theirs = ({"damp": s.damp, **s.window._asdict()} for s in (first, other))
    for name, value in ours.items():
        if theirs[name] != value:
            raise ValueError(
                f"all groups share one Fisher matrix, so {name} must be the same in each, "
                f"not {value} and {theirs[name]}"
            )


def _momentum_specs(length: int) -> dict[str, TensorSpec]:
    return {"momentum_buffer": TensorSpec(length, torch.float32, "momentum")}


def _largest_length(parameter: torch.Tensor) -> int:
    return math.prod(sharding.largest_shard(parameter))


def _local_length(parameter: torch.Tensor) -> int:
    return sharding.local(parameter).numel()


def _specs(
    window: WindowFormat, spans: list[Span], length_of: Callable[[torch.Tensor], int]
) -> Iterator[tuple[Span, Member, dict[str, TensorSpec]]]:
    """Describe the tensors in each member's state."""
    for span in spans:
        lengths = [length_of(member.parameter) for member in span.members]
        shared = span.specs(window, sum(lengths))
        for member, length in zip(span.members, lengths, strict=True):
            own = _momentum_specs(length) if "momentum_buffer" in member.state else {}
            yield span, member, shared | own
            shared = {}


class WindowOptimizer(cuda_tools.CheckedOptimizer[Settings]):
    """Descends along the inverse Fisher matrix of a window times its newest row."""

    format_version = 1
    memory_advice = MEMORY_ADVICE
    sparse: ClassVar[bool]

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        lr = checks.rate(group["lr"])
        descent = DescentSettings(
            lr,
            1 - lr * checks.real("weight_decay", group["weight_decay"]),
            checks.real("momentum", group["momentum"], below=1),
            checks.flag("stochastic_rounding", group["stochastic_rounding"]),
            checks.seed(group["seed"]),
        )
        window = WindowFormat.checked(group, sparse=self.sparse)
        return Settings(window, gram.checked_damp(group["damp"]), descent)

    def state_options(self, settings: Settings) -> dict[str, float]:
        return settings.window._asdict()

    def check_parameter(self, parameter: torch.Tensor) -> None:
        super().check_parameter(parameter)
        sharding.refuse_flat_shard(type(self).__name__, parameter)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It takes the current `damp`, and has zeros in the window's earlier rows."""
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("damp", self.param_groups[0]["damp"])
        super().add_param_group(param_group)

    def state_bytes(self, group: Mapping[str, Any]) -> collections.Counter[torch.device]:
        settings = self.read_settings(group)
        first = self.param_groups[0] if self.param_groups else group
        _require_one_system(self.read_settings(first), settings)
        lengths: collections.Counter[torch.device] = collections.Counter()
        for parameter in itertools.filterfalse(is_lazy, group["params"]):
            lengths[parameter.device] += parameter.requires_grad * _largest_length(parameter)
        needed: collections.Counter[torch.device] = collections.Counter()
        for device, length in lengths.items():
            specs = settings.window.specs(length)
            specs |= _momentum_specs(length) if settings.descent.momentum else {}
            specs |= gram.specs(settings.window.m) if group is first and not needed else {}
            needed[device] = sum(spec.nbytes for spec in specs.values())
        return needed

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Add the gradient to the window and move the weights. Return any closure's loss."""
        loss = self.begin_step(closure)
        self._update()
        return loss

    def _members(self) -> tuple[Settings, list[Member]]:
        """Return the settings that groups share, and all parameters. A new one's state is empty."""
        settings = [self.read_settings(group) for group in self.param_groups]
        members: list[Member] = []
        for group, own in zip(self.param_groups, settings, strict=True):
            if own[:2] != settings[0][:2]:
                _require_one_system(settings[0], own)
            members += (
                Member(parameter, number, self.state.get(parameter, {}), own.descent)
                for number, parameter in enumerate(group["params"], len(members))
            )
        return settings[0], members

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(self) -> None:
        settings, members = self._members()
        window, damp, _ = settings
        operands = {
            number: sharding.step_operands(parameter, number)
            for parameter, number, _, _ in members
            if parameter.grad is not None
        }
        if not operands:
            return
        spans = find_spans(member for member in members if member.state)
        if spans and spans[0].state["options"] != window._asdict():
            raise checkpoint.changed_options(spans[0].state["options"], window._asdict())
        for span in spans:
            span.require_window(window)
        spans += self._enrol(settings, members, len(spans))

        system, dots, all_moves, staged = spans[0].state, [], [], []
        for span in spans:
            device, gradients, moves = span.device, [], []
            if span.state["window_values"].device != device:
                for member in span.members:
                    cuda_tools.move_state(member.state, device)
            for start, (_, number, state, descent) in zip(span.starts, span.members, strict=True):
                if number not in operands:
                    continue
                weight, gradient, stream = operands[number]
                if weight.device != device:  # it has moved away from its span
                    staged.append((weight, weight := weight.to(device)))
                    gradient = gradient.to(device)
                    cuda_tools.move_state(state, device)
                if descent.momentum and "momentum_buffer" not in state:
                    state |= cuda_tools.allocate_tensors(_momentum_specs(weight.numel()), device)
                gradients.append((start, gradient))
                moves.append((start, descent, (weight, gradient, state, stream)))
            counter = self.non_finite.counter(device)
            local = window.push(span.state, span.length, system["pushes"], gradients, counter)
            dots.append(span.add_over_shards(local).to(spans[0].device))
            all_moves.append(moves)

        coefficients = gram.push(system, sum(dots[1:], dots[0]), damp)
        for span, moves in zip(spans, all_moves, strict=True):
            rows = window.rows(span.state, span.length)
            cuda_tools.descend_rows(rows, coefficients.to(span.device), moves)
        for weight, moved in staged:
            weight.copy_(moved)
        self.non_finite.poll()

    def _enrol(self, settings: Settings, members: list[Member], first_span: int) -> list[Span]:
        """Give spans to the parameters that have none. Frozen ones wait, and so cost nothing."""
        by_kind: dict[Any, Span] = {}
        for member in members:
            parameter = member.parameter
            if member.state or is_lazy(parameter):
                continue
            if parameter.requires_grad or parameter.grad is not None:
                checks.plain_tensor("a parameter", sharding.local(parameter))
                span = by_kind.setdefault(kind_of(parameter), Span(first_span + len(by_kind)))
                span.add(member)
                member.state.update(step=0, span=span.number, layout=sharding.layout(parameter))
                member.state["options"] = self.state_options(settings)
        for span in by_kind.values():
            specs = span.specs(settings.window, span.length)
            span.state.update(cuda_tools.allocate_tensors(specs, span.device))
            if span.number == 0:
                gram.start(span.state, settings.damp)
        # Only now, so that running out of memory above leaves the optimizer as it was.
        self.state.update((m.parameter, m.state) for span in by_kind.values() for m in span.members)
        return list(by_kind.values())

    def _held(
        self, length_of: Callable[[torch.Tensor], int]
    ) -> Iterator[tuple[Span, Member, dict[str, TensorSpec]]]:
        settings, members = self._members()
        return _specs(settings.window, find_spans(m for m in members if m.state), length_of)

    def memory_usage(self) -> dict[str, int]:
        held = self._held(_local_length)
        return cuda_tools.bytes_by_part(spec for *_, specs in held for spec in specs.values())

    def saved_states(self) -> dict[torch.Tensor, State]:
        return {
            parameter: checkpoint.stack_tensors(parameter, state, specs)
            for _, (parameter, _, state, _), specs in self._held(_largest_length)
            if sharding.splits(parameter)
        }

    def restore_states(self, saved: list[SavedState]) -> dict[torch.Tensor, State]:
        if not saved:
            return {}
        window = saved[0].settings.window
        with self.loading("the checkpoint"):
            for entry in saved:
                _require_one_system(saved[0].settings, entry.settings)
            spans = find_spans(Member(p, key, state, s.descent) for p, key, s, state in saved)
        # A wrong shape or sharding would otherwise show as a window of the wrong length.
        for parameter, key, _, state in saved:
            with self.loading(f"the saved state of parameter {key}"):
                checkpoint.require_layout(parameter, state)
        restored = {}
        for span, (parameter, key, state, _), specs in _specs(window, spans, _local_length):
            with self.loading(f"the saved state of parameter {key}"):
                numbers = gram.checked_numbers(state) if "gram" in specs else {}
                rest = {name: value for name, value in state.items() if name not in numbers}
                copy = checkpoint.restore(
                    parameter, rest, specs, window._asdict(), ("step", "span")
                )
                if "window_values" in specs:
                    window.check_values(copy, span.length)
                if "gram" in specs:
                    gram.check_values(copy)
                if "momentum_buffer" in specs:
                    checks.finite("momentum_buffer", copy["momentum_buffer"])
            restored[parameter] = copy | numbers
        return restored
