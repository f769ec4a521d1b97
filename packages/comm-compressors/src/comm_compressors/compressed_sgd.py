"""What the centralized methods share: SGD whose ranks average compressed directions."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

import cuda_tools
from comm_compressors import exchanges
from comm_compressors.batches import DESCENT, Batch, Batches, Described, add_each, one_device
from comm_compressors.codes import (
    WHOLE,
    Fused,
    Sign,
    TopK,
    checked_compressor,
    compressor_for,
)
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import Exchange, Link, digest
from comm_compressors.parts import Part, overflow_in
from cuda_tools import Item, RuleSettings, Sender, State, TensorSpec, Work, checks, sharding


class Settings(NamedTuple):
    descent: RuleSettings
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    min_size: int
    clip: float | None = None
    majority_vote: bool = False
    mask_momentum: bool = False
    warmup_steps: int = 0

    @property
    def direction(self) -> RuleSettings:
        """Writes SGD's direction over a tensor."""
        momentum = cuda_tools.rules.Momentum(self.momentum, self.dampening, self.nesterov)
        return RuleSettings(momentum if self.momentum else DESCENT, lr=-1, overwrite=True)


class Run(NamedTuple):
    """One group's tensors in a batch. `values` is their scratch."""

    settings: Settings
    values: list[torch.Tensor]
    weights: Sequence[torch.Tensor]
    gradients: Sequence[torch.Tensor]
    states: Sequence[State]
    numbers: Sequence[int]

    def items(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[Item]:
        return list(zip(targets, sources, self.states, self.numbers, strict=True))


class _Plan(NamedTuple):
    """What lasts for as long as `basis` stays. Ranks compare `described`, by its `summary`."""

    basis: object
    batches: Batches
    described: dict[str, Any]
    summary: int


class CompressedSGD(cuda_tools.KernelOptimizer[Settings]):
    format_version = 1
    memory_advice = "use a smaller model"
    _step_supports_amp_scaling = True  # so that a rank whose scaler overflowed still takes part
    _plan: _Plan | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        compressor: Compressor,
        *,
        error_feedback: bool,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        min_size: int = 4096,
        stochastic_rounding: bool = True,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        own_defaults: Mapping[str, Any],
    ) -> None:
        self.compressor, self._feedback = checked_compressor(compressor), error_feedback
        self._link = Link(process_group)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "min_size": min_size,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        super().__init__(params, {**defaults, **own_defaults})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            name: vars(self)[name] for name in ("compressor", "_feedback", "_link")
        }

    @property
    def bytes_sent(self) -> int:
        return self._link.bytes_sent

    def memory_usage(self) -> dict[str, int]:
        scratch = {"scratch": self._plan.batches.nbytes} if self._plan else {}
        return super().memory_usage() | scratch

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        rounding = checks.flag("stochastic_rounding", group["stochastic_rounding"])
        return Settings(
            RuleSettings(
                DESCENT,
                checks.rate(group["lr"]),
                stochastic_rounding=rounding,
                seed=checks.seed(group["seed"]),
            ),
            checks.real("momentum", group["momentum"], below=1),
            checks.real("dampening", group["dampening"], below=1),
            checks.real("weight_decay", group["weight_decay"]),
            checks.flag("nesterov", group["nesterov"]),
            checks.integer("min_size", group["min_size"], 0, 1 << 62),
        )

    def check_parameter(self, parameter: torch.Tensor) -> None:
        super().check_parameter(parameter)
        sharding.require_whole(type(self).__name__, parameter, "use compress_fsdp")

    def state_options(self, settings: Settings) -> dict[str, float]:
        ranks = {"own rank": self._link.rank, "ranks": self._link.size}
        owed = isinstance(self.compressor, Sign)
        return ranks | {
            "min_size": settings.min_size,
            "has_momentum": settings.momentum > 0,
            "signs": owed,
        }

    def state_specs(
        self, settings: Settings, parameter: torch.Tensor, shard: Sequence[int]
    ) -> dict[str, TensorSpec]:
        length = math.prod(shard)
        kept = (
            self._feedback
            and compressor_for(self.compressor, parameter.shape, settings.min_size) is not WHOLE
        )
        return {
            "residual": TensorSpec(length * kept + 1, torch.float32, "residuals"),
            **(
                {"momentum_buffer": TensorSpec(length, torch.float32, "momentum")}
                if settings.momentum
                else {}
            ),
        }

    def check_values(self, settings: Settings, state: State, length: int) -> None:
        for name in state.keys() & {"residual", "momentum_buffer"}:
            checks.finite(name, state[name])

    def step_with(
        self,
        apply: Callable[[list[Work[Settings]], torch.Tensor], None],
        closure: Callable[[], float] | None,
    ) -> float | None:
        """A rank cannot know which gradients the others have, so a missing one is sent as zeros."""
        loss = self.begin_step(closure)
        trained = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        missing = [p for p in trained if p.grad is None and self._link.size > 1]
        one_device(type(self).__name__, trained)
        for parameter in missing:
            parameter.grad = torch.zeros_like(parameter)
        try:
            super().step_with(apply, None)
        finally:
            for parameter in missing:
                parameter.grad = None
        return loss

    def _coder(self, settings: Settings, step: int) -> Compressor:
        return self.compressor.resolved(contractive=self._feedback)

    def _after_averaging(self, settings: Settings, part: Part) -> None:
        pass

    @torch.inference_mode(False)  # the plan's scratch outlives the step
    @torch.no_grad()
    def apply(self, work: list[Work[Settings]], non_finite: torch.Tensor) -> None:
        items: list[Item] = []
        settings: list[Settings] = []
        for part in work:
            items += [item for item in part.items if item[0].numel()]
            settings += [part.settings] * (len(items) - len(settings))
        steps = sorted({item[2]["step"] for item in items})
        plan = self._planned(work, max(steps, default=0), non_finite.device)
        summary = plan.summary, steps
        self._link.confirm_agreement(plan.described | {"steps": steps}, non_finite.device, summary)
        for weight, _, state, _ in items if 0 in steps else ():
            if state["step"] == 0:
                self._link.broadcast(weight)
        with plan.batches.attached():
            plan.batches.start(
                lambda b: self._descend(b, settings[b.span], items[b.span], non_finite)
            )()

    def _planned(self, work: list[Work[Settings]], step: int, device: torch.device) -> _Plan:
        groups = [
            (
                self._coder(part.settings, step),
                part.settings.min_size,
                part.settings.descent.seed,
                part.settings.majority_vote,
                [item[3] for item in part.items],
                [weight.shape for weight in part.parameters],
                [weight.dtype for weight in part.parameters],
            )
            for part in work
        ]
        warmups = [part.settings.warmup_steps for part in work]
        basis = device, warmups, [(type(coder), vars(coder), *rest) for coder, *rest in groups]
        # Only our own compressors are known to be no more than their attributes.
        is_ours = type(self.compressor).__module__ == Fused.__module__
        if is_ours and self._plan and self._plan.basis == basis:
            return self._plan
        for weight in (item[0] for part in work for item in part.items):
            checks.float_tensor("a parameter", weight)
        tensors = []
        described: dict[str, Any] = {"warmup_steps": warmups}
        for coder, min_size, seed, vote, numbers, shapes, _ in groups:
            described |= coder.settings()
            for number, shape in zip(numbers, shapes, strict=True):
                described[f"tensor {number}"] = list(shape), min_size, seed, vote
                if shape.numel():
                    its = compressor_for(coder, shape, min_size)
                    family = None if self._feedback and its is not WHOLE else vote
                    tensors.append(Described(its, shape, Key(seed, step, number), family))
        self._plan = _Plan(basis, Batches(tensors, device), described, digest(described))
        return self._plan

    def _descend(
        self, batch: Batch, settings: list[Settings], items: list[Item], non_finite: torch.Tensor
    ) -> Exchange[None]:
        runs, start = [], 0
        for its, alike in itertools.groupby(settings):
            span = slice(start, start := start + len(list(alike)))
            runs.append(Run(its, batch.shaped[span], *zip(*items[span], strict=True)))
        firsts = [(settings[some.start], items[some.start][2]) for some in batch.joined]
        batch.layout.renew(
            [state["step"] for _, state in firsts],
            [(s["residual"],) * 2 if s["residual"].numel() > 1 else None for _, s in firsts],
        )
        self._write_directions(batch, runs, non_finite)

        def after_encoding(own: Sender) -> None:
            momenta = [
                state.get("momentum_buffer") if s.mask_momentum else None for s, state in firsts
            ]
            batch.layout.fade(own, momenta, 1)
            # A code such as float16 can overflow on a finite value, which then counts as zero.
            flag, is_safe = overflow_in(own.buffer), isinstance(self.compressor, Sign | TopK)
            may_be_spoiled = not is_safe and (not flag.is_cpu or bool(flag))
            for part in batch.layout.parts:
                if may_be_spoiled and part.residual:
                    part.residual[1].nan_to_num_(0, 0, 0)
                part.residual = None  # or the plan would keep replaced state alive

        yield from exchanges.all_gather(self._link, batch.layout, after_encoding)
        for (its, _), part in zip(firsts, batch.layout.parts, strict=True):
            self._after_averaging(its, part)
        moves = [(run.settings.descent, run.items(run.weights, run.values)) for run in runs]
        cuda_tools.rule_step(moves, non_finite)

    def _write_directions(self, batch: Batch, runs: list[Run], non_finite: torch.Tensor) -> None:
        """After an overflow in this rank's scaler, its gradients count as zeros."""
        found, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        staged = found is not None or any(s.weight_decay or s.clip for s, *_ in runs)
        if staged:
            gradients = [gradient for run in runs for gradient in run.gradients]
            batch.read(gradients, non_finite if found is None else non_finite.clone())
        if found is not None:
            batch.flat.mul_(((found == 0) / (1 if scale is None else scale)).reshape(()))
        groups = []
        for run in runs:
            settings, values = run.settings, run.values
            if settings.weight_decay:
                add_each(values, run.weights, settings.weight_decay, non_finite)
            if settings.clip:
                norms = torch.stack(torch._foreach_norm(values, 2, dtype=torch.float64))
                factors = (settings.clip / math.sqrt(self._link.size) / norms).clamp(max=1)
                torch._foreach_mul_(values, factors.float().unbind())
            groups.append(
                (settings.direction, run.items(values, values if staged else run.gradients))
            )
        cuda_tools.rule_step(groups, non_finite)
        for state in itertools.chain.from_iterable(run.states for run in runs):
            state["step"] -= 1  # it is the weights' move that counts the step
