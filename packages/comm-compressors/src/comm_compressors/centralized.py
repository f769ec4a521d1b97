"""SGD variants that exchange their own directions, for models that are not wrapped in DDP."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

import cuda_tools
from comm_compressors import exchanges, weights
from comm_compressors.codes import (
    QSGD,
    WHOLE,
    BareSign,
    Sign,
    Sparsifier,
    checked_compressor,
    compressor_for,
)
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import Link, run
from comm_compressors.parts import Layout, Part
from cuda_tools import RuleSettings, State, TensorSpec, Work, checks, sharding

_WARMUP_DENSITIES = 0.25, 0.0625, 0.015625, 0.004, 0.001


class Settings(NamedTuple):
    descent: RuleSettings
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    min_size: int
    clip: float | None = None


class _CompressedSGD(cuda_tools.KernelOptimizer[Settings]):
    format_version = 1
    memory_advice = "use a smaller model"
    _step_supports_amp_scaling = True  # so that a rank whose scaler overflowed still takes part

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

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        rounding = checks.flag("stochastic_rounding", group["stochastic_rounding"])
        return Settings(
            RuleSettings(
                weights.DESCENT,
                checks.real("lr", group["lr"]),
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
        weights.one_device(type(self).__name__, trained)
        for parameter in missing:
            parameter.grad = torch.zeros_like(parameter)
        try:
            super().step_with(apply, None)
        finally:
            for parameter in missing:
                parameter.grad = None
        return loss

    def _coder(self, step: int) -> Compressor:
        return self.compressor.resolved(contractive=self._feedback)

    def _after_encoding(
        self, states: Sequence[State], layout: Layout, buffer: torch.Tensor
    ) -> None:
        pass

    def _after_averaging(self, parts: Sequence[Part]) -> None:
        pass

    def apply(self, work: list[Work[Settings]], non_finite: torch.Tensor) -> None:
        entries = [
            (part.settings, *item) for part in work for item in part.items if item[0].numel()
        ]
        step = max((state["step"] for _, _, _, state, _ in entries), default=0)
        coder = self._coder(step)
        described = {
            f"tensor {number}": (list(w.shape), s.min_size, state["step"], s.descent.seed)
            for s, w, _, state, number in entries
        }
        self._link.confirm_agreement(coder.settings() | described, non_finite.device)
        for _, weight, _, state, _ in entries:
            if state["step"] == 0:
                self._link.broadcast(weight)
        parts = [
            Part(
                compressor_for(coder, weight.shape, settings.min_size),
                weight.shape,
                self._direction(settings, weight, gradient, state),
                Key(settings.descent.seed, state["step"], number),
                (state["residual"],) * 2 if len(state["residual"]) > 1 else None,
            )
            for (settings, weight, _, state, number), gradient in zip(
                entries, self._gradients(entries, non_finite), strict=True
            )
        ]
        if not parts:
            return
        states = [state for _, _, _, state, _ in entries]
        run(
            exchanges.all_gather(
                self._link, parts, lambda *encoded: self._after_encoding(states, *encoded)
            )
        )
        self._after_averaging(parts)
        groups = [
            (settings.descent, [(weight, part.values.view(weight.shape), state, number)])
            for (settings, weight, _, state, number), part in zip(entries, parts, strict=True)
        ]
        cuda_tools.rule_step(groups, non_finite)

    def _gradients(
        self, entries: Sequence[tuple[Any, ...]], non_finite: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return flat, finite, unscaled copies. After an overflow in this rank's scaler, zeros."""
        copies = [g.new_empty(g.shape, dtype=torch.float32) for _, _, g, _, _ in entries]
        found, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        items = [
            (copy, entry[2], {"step": 0}, 0) for copy, entry in zip(copies, entries, strict=True)
        ]
        copying = RuleSettings(weights.DESCENT, lr=-1, overwrite=True)
        cuda_tools.rule_step(
            [(copying, items)], non_finite if found is None else non_finite.clone()
        )
        if found is not None:
            torch._foreach_mul_(
                copies, ((found == 0) / (1 if scale is None else scale)).reshape(())
            )
        return [copy.view(-1) for copy in copies]

    def _direction(
        self, settings: Settings, weight: torch.Tensor, g: torch.Tensor, state: State
    ) -> torch.Tensor:
        if settings.weight_decay:
            g.view(weight.shape).add_(weight, alpha=settings.weight_decay)
        if settings.clip:
            norm = torch.linalg.vector_norm(g, dtype=torch.float64)
            g *= (settings.clip / math.sqrt(self._link.size) / norm).clamp(max=1)
        if not settings.momentum:
            return g
        share = 1 - settings.dampening if state["step"] else 1
        momentum = state["momentum_buffer"].mul_(settings.momentum).add_(g, alpha=share)
        return g.add_(momentum, alpha=settings.momentum) if settings.nesterov else g.copy_(momentum)


class EFSignSGD(_CompressedSGD):
    """Error-feedback signSGD (Karimireddy et al., 2019). With SGD's direction p on each rank::

        v = p + e;    q = Sign(v);    e = v - q;    x = x - lr * mean over ranks of q

    The keywords are `momentum`, `dampening`, `weight_decay` and `nesterov` as in `torch.optim.SGD`,
    `min_size`, below which a tensor travels whole, `stochastic_rounding` and `seed`, all by group,
    and `process_group`. The first step gives all ranks the first one's weights.
    """

    def __init__(self, params: ParamsT, lr: float | torch.Tensor, **options: Any) -> None:
        super().__init__(params, lr, Sign(), error_feedback=True, own_defaults={}, **options)


class SignSGD(_CompressedSGD):
    """signSGD (Bernstein et al., 2018), with the keywords of `EFSignSGD`::

        z = the sum over ranks of sign(p);    x = x - lr * (sign(z) if majority_vote else z / ranks)

    A tensor that travels whole moves by the sign of the mean p.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        *,
        majority_vote: bool = False,
        **options: Any,
    ) -> None:
        own = {"majority_vote": majority_vote}
        super().__init__(params, lr, BareSign(), error_feedback=False, own_defaults=own, **options)

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        checks.flag("majority_vote", group["majority_vote"])
        return super().read_settings(group)

    def _after_averaging(self, parts: Sequence[Part]) -> None:
        for part in parts:
            if part.compressor is WHOLE:
                part.values.sign_()
            elif self.param_groups[0]["majority_vote"]:
                # Shares of 1 / ranks need not cancel exactly, and a tie must give zero.
                part.values.mul_(self._link.size).round_().sign_()


class DGC(_CompressedSGD):
    """Deep gradient compression (Lin et al., 2018): `EFSignSGD` with any compressor.

    It takes that class's keywords. With `QSGD` there is no residual.

    Args:
        clip_grad_val: Bounds each tensor's gradient norm by this over the root of the ranks.
        mask_momentum: Whether momentum is cleared where this rank sent. It needs a sparsifier.
        warmup_steps: Steps shared equally among those of the densities 0.25, 0.0625, 0.015625,
            0.004 and 0.001 that are not below the sparsifier's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        *,
        compressor: Compressor,
        clip_grad_val: float | None = None,
        mask_momentum: bool = False,
        warmup_steps: int = 0,
        **options: Any,
    ) -> None:
        own = {
            "clip_grad_val": clip_grad_val,
            "mask_momentum": mask_momentum,
            "warmup_steps": warmup_steps,
        }
        if (mask_momentum or warmup_steps) and not isinstance(compressor, Sparsifier):
            raise ValueError(
                f"mask_momentum and warmup_steps need TopK or RandomK, not {compressor}"
            )
        if warmup_steps and getattr(compressor, "density", None) is None:
            raise ValueError("warmup_steps needs a compressor with a density, not with k")
        feedback = not isinstance(compressor, QSGD)
        super().__init__(
            params, lr, compressor, error_feedback=feedback, own_defaults=own, **options
        )

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        checks.flag("mask_momentum", group["mask_momentum"])
        checks.integer("warmup_steps", group["warmup_steps"], 0, 1 << 62)
        given = group["clip_grad_val"]
        clip = None if given is None else checks.positive("clip_grad_val", given)
        return super().read_settings(group)._replace(clip=clip)

    def _coder(self, step: int) -> Compressor:
        coder, steps = super()._coder(step), self.param_groups[0]["warmup_steps"]
        if step < steps and isinstance(coder, Sparsifier):
            target = coder.density or 1
            stages = [density for density in _WARMUP_DENSITIES if density >= target - 1e-12] or [
                target
            ]
            coder.density = stages[step * len(stages) // steps]
        return coder

    def _after_encoding(
        self, states: Sequence[State], layout: Layout, buffer: torch.Tensor
    ) -> None:
        for state, (part, span) in (
            zip(states, layout, strict=True) if self.param_groups[0]["mask_momentum"] else ()
        ):
            if isinstance(part.compressor, Sparsifier) and "momentum_buffer" in state:
                key = part.key._replace(rank=self._link.rank)
                state["momentum_buffer"].masked_fill_(
                    part.compressor.sent(buffer[span], part.shape, key), 0
                )
