"""GaLore around any element-wise rule."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import cuda_tools
from cuda_tools import State, TensorSpec, Work, checks, matmul, sharding
from micro_adam.eight_bit import AdamW8bit
from micro_adam.galore.bases import Bases, find_bases
from micro_adam.galore.batching import Call, batches, step_together
from micro_adam.galore.projection import (
    PROJECTION_TYPES,
    Projection,
    Source,
    project,
    project_back,
    suits_tensor_cores,
)
from micro_adam.galore.rows import Rows, check_projectable
from micro_adam.galore.settings import GaLoreGroup, Matrix
from micro_adam.returning import ReturningOptimizer
from micro_adam.rule_group import Buffers
from micro_adam.rule_optimizer import RuleOptimizer


class GaLore(ReturningOptimizer[GaLoreGroup]):
    """GaLore (Zhao et al., 2024) around any of the 8-bit optimizers' rules.

    With Q the leading right singular vectors of a recent gradient, and u the change that the inner
    rule returns for the image G Q::

        W = (W + scale * u Q^T) * (1 - lr * weight_decay)

    The left side, or both, work alike. A convolution's weight counts as a matrix with one row per
    output channel. Vectors, scalars and groups whose `rank` is None take the inner rule's own step.

    Args:
        inner: The class whose rule runs. Further keywords are its options, such as `lr`.
        update_proj_gap: The steps between refreshes of the basis. A zero or non-finite gradient
            puts a refresh off until the next step, when non-finite elements count as zero.
        proj_type: "std" projects the shorter side and "reverse_std" the longer; or "left", "right"
            or "full".
        refresh: "randomized" for two passes of subspace iteration, or "svd" for the exact vectors.
        rotate_moments: Whether a refresh carries the signed states into the new basis.
    """

    format_version = 1
    counters = ("step", "basis_step")
    memory_advice = "lower rank, or give more groups one"

    def __init__(
        self,
        params: ParamsT,
        inner: type[RuleOptimizer] = AdamW8bit,
        *,
        rank: int | None = None,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: str = "std",
        refresh: str = "randomized",
        rotate_moments: bool = False,
        **inner_options: Any,
    ) -> None:
        if not (isinstance(inner, type) and issubclass(inner, RuleOptimizer)):
            raise TypeError(f"inner must be a class such as AdamW8bit or Lion8bit, not {inner!r}")
        self.inner = inner
        defaults = {
            **inner([{"params": []}], **inner_options).defaults,
            "rank": rank,
            "update_proj_gap": update_proj_gap,
            "scale": scale,
            "proj_type": proj_type,
            "refresh": refresh,
            "rotate_moments": rotate_moments,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "inner": self.inner}

    def read_settings(self, group: Mapping[str, Any]) -> GaLoreGroup:
        return GaLoreGroup(
            self.inner.read_settings(group),
            None if group["rank"] is None else checks.integer("rank", group["rank"], 1, 1 << 30),
            checks.integer("update_proj_gap", group["update_proj_gap"], 1, 1 << 62),
            checks.real("scale", group["scale"]),
            checks.choice("proj_type", group["proj_type"], PROJECTION_TYPES),
            checks.choice("refresh", group["refresh"], ("randomized", "svd")),
            checks.flag("rotate_moments", group["rotate_moments"]),
        )

    def state_options(self, settings: GaLoreGroup) -> dict[str, float]:
        if settings.rank is None:
            return settings.inner.options()
        return settings.inner.options() | {
            "rank": settings.rank,
            f"proj_type_{settings.proj_type}": 1,
        }

    def state_specs(
        self, settings: GaLoreGroup, parameter: torch.Tensor, shard: Sequence[int]
    ) -> dict[str, TensorSpec]:
        if settings.rank is not None:
            check_projectable(parameter)
        projection = settings.projection(parameter)
        if projection is None:
            return settings.inner.specs(parameter.numel(), math.prod(shard))
        whole, local = (math.prod(projection.image_shape(n)) for n in (len(parameter), shard[0]))
        return settings.inner.specs(whole, local) | {
            f"basis_{side}": TensorSpec(
                math.prod(projection.basis_shape(side)), torch.float32, "bases"
            )
            for side in projection.sides
        }

    def check_values(self, settings: GaLoreGroup, state: State, length: int) -> None:
        settings.inner.check_values(state)
        for name in state.keys() & {"basis_left", "basis_right"}:
            checks.finite(name, state[name])

    def bases(self, parameter: torch.Tensor) -> Bases:
        """Return copies of a parameter's bases by side: zeros until it has any."""
        _, projection, state = self._projected(parameter)
        return {side: basis.clone() for side, basis in projection.bases(state).items()}

    @torch.no_grad()
    def set_bases(self, parameter: torch.Tensor, **bases: torch.Tensor) -> None:
        """Use `left=P`, `right=Q` or both from the next step on, in place of a refresh then."""
        settings, projection, state = self._projected(parameter)
        expected = {side: projection.basis_shape(side) for side in projection.sides}
        if (given := {side: tuple(basis.shape) for side, basis in bases.items()}) != expected:
            raise ValueError(f"this parameter needs bases of the shapes {expected}, not {given}")
        for basis in bases.values():
            checks.finite("a basis", basis)
        bases = {side: basis.to(parameter.device, torch.float32) for side, basis in bases.items()}
        self._install(settings, projection, state, bases)

    def _projected(self, parameter: torch.Tensor) -> tuple[GaLoreGroup, Projection, State]:
        for group in self.param_groups:
            settings = self.read_settings(group)
            if parameter in set(group["params"]) and (projection := settings.projection(parameter)):
                if not self.state.get(parameter):
                    self.state[parameter] = self.new_state(settings, parameter)
                return settings, projection, self.state[parameter]
        raise ValueError("this optimizer does not project that tensor")

    def apply(
        self,
        work: list[Work[GaLoreGroup]],
        non_finite: torch.Tensor,
        buffers: Buffers | None = None,
    ) -> None:
        calls, matrices = [], []
        for part in work:
            items, parameters = [], []
            for parameter, item in zip(part.parameters, part.items, strict=True):
                if projection := part.settings.projection(parameter):
                    matrices.append(
                        Matrix(part.settings, projection, parameter, Rows.of(parameter), item)
                    )
                else:
                    items.append(item)
                    parameters.append(parameter)
            calls += part.settings.inner.calls(items, parameters, buffers or {})
        cuda_tools.rule_step(calls, non_finite)
        with torch.autocast(non_finite.device.type, enabled=False):
            # Apart from the batches, which differ between ranks, so that exchanges keep one order.
            for matrix in matrices:
                self._refresh_if_due(matrix)
            for batch in batches(matrices, lambda matrix: matrix.item[0]):
                for moves in batches(
                    self._moves(batch, buffers or {}, non_finite), lambda call: call[1][0]
                ):
                    step_together(moves, non_finite)

    def _moves(
        self, batch: list[Matrix], buffers: Buffers, non_finite: torch.Tensor
    ) -> Iterator[Call]:
        """Advance the states, and yield the calls that move the weights."""
        sources = []
        for _, projection, parameter, rows, (weight, gradient, state, _) in batch:
            bases = projection.bases(state)
            if suits_tensor_cores(projection, weight, gradient) and parameter not in buffers:
                bases = {side: basis.bfloat16() for side, basis in bases.items()}
            sources.append(Source(gradient, bases, rows))
        images, calls = project(sources, non_finite), []
        for matrix, image in zip(batch, images, strict=True):
            # An image from the left is the same on all shards, so its rounding must be too.
            stream = matrix.number if "left" in matrix.projection.sides else matrix.item[3]
            calls.append(
                (matrix.settings.inner.change_only, (image, image, matrix.item[2], stream))
            )
        step_together(calls, non_finite)
        for matrix, change, source in zip(batch, images, sources, strict=True):
            settings, _, parameter, _, (weight, _, state, stream) = matrix
            returned = bool(buffers) and parameter in buffers
            target, moving = (
                (buffers[parameter], settings.returning) if returned else (weight, settings.moving)
            )
            yield from project_back(change, source, target, moving, stream, state["step"] - 1)

    def _refresh_if_due(self, matrix: Matrix) -> None:
        settings, projection, parameter, rows, (_, gradient, state, _) = matrix
        step, gap = state["step"], settings.update_proj_gap
        # basis_step is the first step that used the basis, counted from 1, or 0 if there is none.
        if state["basis_step"] > step - step % gap:
            return
        if step and state["basis_step"] <= (step - 1) // gap * gap:  # it was put off already
            gradient = gradient.nan_to_num(0, 0, 0)
        seed = hash((settings.inner.step.seed, matrix.number, step)) % (1 << 63)
        exact = settings.refresh == "svd"
        if found := find_bases(
            gradient, rows, projection.rank, projection.sides, exact=exact, seed=seed
        ):
            self._install(settings, projection, state, self._agreed(parameter, found))

    @functools.cached_property
    def _wrappers(self) -> cuda_tools.DDPWatch:
        return cuda_tools.DDPWatch(p for group in self.param_groups for p in group["params"])

    @functools.cached_property
    def _is_partitioned(self) -> bool:
        """Under ZeRO, no other rank steps this one's parameters."""
        optimizers = sharding.live_instances(torch.optim.Optimizer)
        owners = (type(o).__mro__ for o in optimizers if vars(o).get("optim") is self)
        # By name, as importing it is slow and warns.
        return any(kind.__name__ == "ZeroRedundancyOptimizer" for mro in owners for kind in mro)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        vars(self).pop("_wrappers", None)

    def _agreed(self, parameter: Any, bases: Bases) -> Bases:
        """Give all ranks one rank's bases. Solvers can turn round-off into other vectors."""
        if sharding.is_distributed(parameter):
            groups = parameter.device_mesh.get_all_groups()
        else:
            wrapper = self._wrappers.wrapper_of(parameter)
            # Under join(), a rank may have stopped stepping.
            alike = wrapper and not wrapper._join_config.enable and not self._is_partitioned
            groups = [wrapper.process_group] if wrapper and alike else []
        for group in groups:
            for basis in bases.values():
                cuda_tools.Ranks(group).broadcast(basis)
        return bases

    @staticmethod
    def _install(settings: GaLoreGroup, projection: Projection, state: State, new: Bases) -> None:
        old = projection.bases(state)
        if settings.rotate_moments and state["basis_step"]:
            turns = {side: matmul(old[side].T, new[side]) for side in new}
            for name in (
                name for name, signed in settings.inner.step.rule.states.items() if signed
            ):
                moment = cuda_tools.read_rule_state(state, name).view(
                    -1, projection.image_shape(0)[1]
                )
                moment = matmul(turns["left"].T, moment) if "left" in turns else moment
                moment = matmul(moment, turns["right"]) if "right" in turns else moment
                cuda_tools.write_rule_state(state, name, moment)
        for side, basis in new.items():
            old[side].copy_(basis)
        state["basis_step"] = state["step"] + 1
