"""What all decentralized methods share: their state, their plan, and their neighbours."""

import abc
import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import StateDict

import cuda_tools
from comm_compressors.batches import DESCENT, Batch, Batches, Described, add_each, one_device
from comm_compressors.bundle import Bundle, Member
from comm_compressors.codes import WHOLE, Half, checked_compressor, compressor_for
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import OWN_CHECKPOINT, Exchange, Link
from comm_compressors.parts import Residual, overflow_in
from comm_compressors.topology import Topology, mixing_matrices
from comm_compressors.wrapper import Wrapper
from cuda_tools import (
    RuleSettings,
    Sender,
    State,
    TensorSpec,
    checkpoint,
    checks,
    sharding,
)

Mix = Callable[[Bundle], Exchange[None]]
"""One batch's share of a step."""

_TRAITS: list[Callable[[torch.Tensor], object]] = [
    id,
    *map(operator.attrgetter, ("requires_grad", "shape", "dtype", "device")),
]


class Plan(NamedTuple):
    """The trained tensors, for as long as the groups' description stays `basis`."""

    batches: Batches
    bundles: dict[Batch, Bundle]
    basis: object = None


def _dtype_of(code: Compressor) -> torch.dtype:
    return torch.float32 if code is WHOLE else code.dtype if isinstance(code, Half) else torch.uint8


class Gossip(Wrapper, abc.ABC):
    """Wraps an optimizer, whose groups it shares. Each rank has its own model, without DDP.

    Args:
        topology: One of "complete", "ring", "torus", "exponential" and, for `DPSGD`,
            "one-peer-exp", or a mixing matrix.
        min_size: Smaller tensors travel whole. A group may have its own.
        stochastic_rounding: Whether mixing rounds bfloat16 weights stochastically.
    """

    format_version = 1
    contractive: ClassVar[bool] = True
    _plan: Plan | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        compressor: Compressor,
        topology: Topology,
        min_size: int = 4096,
        stochastic_rounding: bool = True,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(optimizer)
        self._link, self.steps = Link(process_group), 0
        self._compressor = checked_compressor(compressor).resolved(contractive=self.contractive)
        self._matrices = self._mixing(topology)
        self._min_size = checks.integer("min_size", min_size, 0, 1 << 62)
        self._rounding, self._seed = (
            checks.flag("stochastic_rounding", stochastic_rounding),
            checks.seed(seed),
        )
        self._states: dict[int, State] = {}
        self._numbered = self._parameters()
        self._in_flight: Callable[[], None] | None = None
        self._agreed: object = None
        members = self._members()
        device = one_device(type(self).__name__, (member.weight for member in members))
        needed = sum(spec.nbytes for member in members for spec in self._specs(member).values())
        checks.fits(type(self).__name__, needed, device, "use a sparser topology, or DPSGD")

    @property
    def bytes_sent(self) -> int:
        return self._link.bytes_sent

    def __getstate__(self) -> dict[str, Any]:
        self.finish()
        return super().__getstate__() | {"_plan": None, "_states": self._separate_states()}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take the wrapped optimizer's step, and mix. After an overflow, a rank only mixes."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.inference_mode(False), torch.no_grad():  # the plan outlives the step
            plan, local_step = self._planned(), self._local_step(closure, loss)
            with plan.batches.attached():
                self._step(plan, local_step)
        self.steps += 1
        self._non_finite.poll()
        return loss

    def finish(self) -> None:
        """Wait for any exchange in flight. Call this before the process group is destroyed."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight()

    @torch.no_grad()
    def consensus_distance(self) -> float:
        """Return the weights' mean squared distance from their mean. All ranks must call it."""
        self.finish()
        weights = (member.weight for member in self._members(self._states))
        distances = [(self._link.mean(weight) - weight).square().sum() for weight in weights]
        return float(self._link.mean(torch.stack(distances).sum()))

    @contextlib.contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Give all ranks the mean weights, and a model's mean buffers, inside the block.

        Evaluate and save the model there. All ranks must enter it.
        """
        self.finish()
        buffers = [b for b in model.buffers() if b.is_floating_point()] if model else []
        tensors = [*(member.weight.detach() for member in self._members(self._states)), *buffers]
        own = [tensor.clone() for tensor in tensors]
        try:
            for tensor in tensors:
                tensor.copy_(self._link.mean(tensor))
            yield
        finally:
            for tensor, values in zip(tensors, own, strict=True):
                tensor.copy_(values)

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds for mixing, by part."""
        state = sum(tensor.nbytes for state in self._states.values() for tensor in state.values())
        return {"gossip": state, "scratch": self._plan.batches.nbytes if self._plan else 0}

    def state_dict(self) -> StateDict:
        """Return the wrapped optimizer's state with this rank's under "gossip". Save one a rank."""
        self.finish()
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._renumber()
        own = {
            "format_version": self.format_version,
            "steps": self.steps,
            "state": self._separate_states(),
        }
        own["options"] = self._options(self._members(self._states))
        saved = self.optimizer.state_dict() | {"gossip": own}
        return self._passed_through(self._optimizer_state_dict_post_hooks, saved)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restore both, or raise and change nothing."""
        with contextlib.suppress(FloatingPointError):  # which may be the reason for going back
            self.finish()
        self._renumber()
        hooks = self._optimizer_load_state_dict_pre_hooks
        state_dict = self._passed_through(hooks, copy.copy(state_dict))
        with checkpoint.explained(f"{type(self).__name__} cannot load the checkpoint"):
            saved, states = state_dict["gossip"], {}
            checkpoint.require_version(saved["format_version"], self.format_version)
            # What is frozen may have changed since, so the checkpoint says which tensors count.
            listed = {int(key.split()[1]) for key in saved["options"] if key.startswith("tensor ")}
            members = {m.number: m for m in self._members(listed | saved["state"].keys())}
            options = self._options([m for m in members.values() if m.number in listed])
            checkpoint.require_same(
                "rank or configuration", saved["options"], options, OWN_CHECKPOINT
            )
            steps = checks.integer("steps", saved["steps"], 0, 1 << 62)
            for number in saved["state"].keys() & members.keys():
                states[number] = self._restored(members[number], saved["state"][number])
        self.optimizer.load_state_dict({key: v for key, v in state_dict.items() if key != "gossip"})
        self.steps, self._states, self._agreed, self._plan = steps, states, None, None
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    @abc.abstractmethod
    def _step(self, plan: Plan, local_step: Callable[[], object]) -> None: ...

    @abc.abstractmethod
    def _state_lengths(self, member: Member) -> dict[str, int]: ...

    def _begin(self, members: list[Member]) -> None:
        """Fill the state of tensors that are about to take their first step."""

    def _code(self, member: Member) -> Compressor:
        """How a tensor's messages travel."""
        return member.compressor

    def _family(self, member: Member) -> tuple[str, ...] | None:
        """What tensors must have in common to be joined, or None for one that stays apart."""
        return tuple(member.state)

    def _mixing(self, topology: Topology) -> list[torch.Tensor]:
        return mixing_matrices(topology, self._link.size, symmetric=True)

    def _options(self, members: Sequence[Member]) -> dict[str, Any]:
        options = {
            "method": type(self).__name__,
            "own rank": self._link.rank,
            "ranks": self._link.size,
        }
        options |= {"seed": self._seed, **self._compressor.settings()}
        options["topology"] = [
            [matrix.nonzero().tolist(), matrix[matrix > 0].tolist()] for matrix in self._matrices
        ]
        return options | {
            f"tensor {m.number}": f"{list(m.weight.shape)} as {type(m.compressor).__name__}"
            for m in members
        }

    def _separate_states(self) -> dict[int, State]:
        """Copy the views of joined states. Each would keep all of them alive, or pickle them."""

        def separate(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

        return {
            number: {name: separate(tensor) for name, tensor in state.items()}
            for number, state in self._states.items()
        }

    def _restored(self, member: Member, saved: State) -> State:
        # After a change of min_size, a state keeps its kind until the next step.
        kinds = (dataclasses.replace(member, compressor=its) for its in (WHOLE, self._compressor))
        member = next((m for m in kinds if self._state_lengths(m).keys() == saved.keys()), member)
        state = checkpoint.restore_tensors(saved, self._specs(member), member.weight.device)
        for name, tensor in state.items():
            checks.finite(name, tensor)
        return state

    def _specs(self, member: Member) -> dict[str, TensorSpec]:
        lengths = self._state_lengths(member)
        return {
            name: TensorSpec(length, torch.float32, "gossip") for name, length in lengths.items()
        }

    def _renumber(self) -> None:
        """States follow their weights through the groups, or go to new ones in their places."""
        old, new = self._numbered, self._parameters()
        if [*map(id, old)] == [*map(id, new)]:
            return
        numbers = {weight: number for number, weight in enumerate(new)}
        arrived = {numbers[weight] for weight in numbers.keys() - set(old)}
        self._states = {
            numbers.get(old[number], number): state
            for number, state in self._states.items()
            if old[number] in numbers or number in arrived
        }
        self._numbered = new

    def _members(self, even_if_frozen: Container[int] = ()) -> list[Member]:
        members = []
        listed = ((p, group) for group in self.param_groups for p in group["params"])
        for number, (weight, group) in enumerate(listed):
            if (weight.requires_grad or number in even_if_frozen) and weight.numel():
                sharding.require_whole(type(self).__name__, weight, "use compress_fsdp")
                checks.float_tensor("a parameter", weight)
                compressor = compressor_for(
                    self._compressor, weight.shape, group.get("min_size", self._min_size)
                )
                members.append(Member(number, weight, compressor, self._states.get(number, {})))
        return members

    def _planned(self) -> Plan:
        basis = [
            (group.get("min_size"), [list(map(trait, group["params"])) for trait in _TRAITS])
            for group in self.param_groups
        ]
        if self._plan and self._plan.basis == basis:
            return self._plan
        self.finish()
        self._renumber()
        self._plan, self._states = None, self._separate_states()
        members = self._members()
        codes = {
            f"the message dtype of tensor {m.number}": _dtype_of(self._code(m)) for m in members
        }
        if self._agreed != (described := [codes, [member.weight.shape for member in members]]):
            self._link.require_agreement(
                self._options(members) | codes | {"own rank": None, "steps": self.steps}
            )
            self._agreed = described
        # A change of min_size can give a tensor another kind of state, and a resize other lengths.
        if fresh := [m for m in members if m.lengths != self._state_lengths(m)]:
            self._enrol(fresh)
        self._states |= {member.number: member.state for member in members}
        self._plan = self._plan_for(members)._replace(basis=basis)
        return self._plan

    def _plan_for(self, members: list[Member]) -> Plan:
        pairs = []
        for m in members:
            key = Key(self._seed, 0, m.number)
            pairs.append((m, Described(self._code(m), m.weight.shape, key, self._family(m))))
        pairs.sort(key=lambda pair: repr(pair[1].kin))  # so that kin are neighbours
        device = one_device(type(self).__name__, (member.weight for member in members))
        batches = Batches([described for _, described in pairs], device)
        move = RuleSettings(
            DESCENT, 0, stochastic_rounding=self._rounding, seed=self._seed, clamp=False
        )
        bundles = {
            batch: Bundle(batch, [m for m, _ in pairs[batch.span]], move, self._link.rank)
            for batch in batches.all
        }
        return Plan(batches, bundles)

    def _enrol(self, members: list[Member]) -> None:
        for member in members:
            member.state = cuda_tools.allocate_tensors(self._specs(member), member.weight.device)
        self._begin(members)

    @property
    def _neighbours(self) -> dict[int, float]:
        """The weight of each rank that this step hears from, and of this one."""
        row = self._matrices[self.steps % len(self._matrices)][self._link.rank].tolist()
        return {
            rank: weight for rank, weight in enumerate(row) if weight or rank == self._link.rank
        }

    def _start(self, plan: Plan, mix: Mix, *, bounded: bool = True) -> Callable[[], None]:
        """Start mixing each batch, and return what finishes that."""
        errors = []

        # An error waits for the other batches, whose transfers the neighbours count on.
        def exchange_of(batch: Batch) -> Exchange[None]:
            try:
                yield from mix(plan.bundles[batch])
            except FloatingPointError as error:
                errors.append(error)

        def finish() -> None:
            finish_all()
            if errors:
                raise errors[0]

        finish_all = plan.batches.start(exchange_of, bounded=bounded)
        return finish

    def _share(
        self,
        batch: Batch,
        non_finite: torch.Tensor,
        residuals: Sequence[Residual] = (),
        verbatim: Mapping[int, torch.Tensor] = {},
    ) -> Exchange[dict[int, Sender]]:
        """Send the scratch. Return the neighbours' weighted messages, and the own.

        `verbatim` replaces some parts, by index, with tensors that travel as they are.
        """
        layout, own, neighbours = batch.layout, self._link.rank, self._neighbours
        layout.renew([self.steps] * len(layout.parts), residuals)
        column = self._matrices[self.steps % len(self._matrices)][:, own].tolist()
        listeners = [rank for rank, weight in enumerate(column) if weight and rank != own]
        with batch.buffers.lent(len(neighbours), layout.nbytes) as lent:
            buffers = dict(zip(neighbours, lent, strict=True))
            layout.encode(layout.blank(buffers[own]), own, verbatim)
            if verbatim:
                payloads = layout.payloads(buffers[own], verbatim)
                add_each(payloads, verbatim.values(), 1, non_finite, overwrite=True)
            overflow_in(buffers[own]).logical_or_(non_finite)
            yield from self._link.gossip(buffers, listeners)
        if torch.stack([overflow_in(its) for its in buffers.values()]).any():
            raise FloatingPointError(
                f"{type(self).__name__} met non-finite weights here or at a neighbour; "
                "lower the rate or consensus_stepsize, or compress less"
            )
        return {rank: Sender(buffers[rank], weight, rank) for rank, weight in neighbours.items()}
