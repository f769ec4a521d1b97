"""The filter as an optimizer."""

import collections
import copy
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT, StateDict

import cuda_tools
from cuda_tools import Ranks, SavedState, State, checkpoint, checks, sharding
from lkf import layout, residuals
from lkf.covariance import Covariance, state_specs
from lkf.deepmd_checkpoint import converted


class Settings(NamedTuple):
    kalman_lambda: float
    kalman_nue: float
    block_size: int
    p0_weight: float
    grad_prefactor: float
    stochastic_rounding: bool
    seed: int


class Workspace:
    """Float64 vectors between the weights' order and the filter's.

    Reordering all tensors in one operation saves a GPU two launches for each.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        lengths = [weight.numel() for weight in weights]
        length, device = sum(lengths), weights[0].device
        self.measurement = torch.zeros(length + 1, dtype=torch.float64, device=device)
        self.h, self.error = self.measurement[:-1], self.measurement[-1]
        self._staged = torch.zeros_like(self.h)
        self._parts = [
            part.view(weight.shape)
            for part, weight in zip(self._staged.split_with_sizes(lengths), weights, strict=True)
        ]
        places = layout.shaped_like(torch.arange(length, device=device), weights)
        self._places = torch.cat([some.flatten() for some in places])

    def read(self, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
        dense = [
            torch.zeros_like(part) if gradient is None else gradient.to_dense()
            for part, gradient in zip(self._parts, gradients, strict=True)
        ]
        torch._foreach_copy_(self._parts, dense)
        return self.h.scatter_(0, self._places, self._staged)

    def shaped(self, change: torch.Tensor) -> list[torch.Tensor]:
        """Return a vector in the weights' shapes, which last until the next call of either."""
        torch.gather(change, 0, self._places, out=self._staged)
        return self._parts


class LKFOptimizer(cuda_tools.CheckedOptimizer[Settings]):
    """The layer-wise Kalman filter of RLEKF (Hu et al., 2023), with DeePMD-kit's conventions.

    The weights w are cut into B blocks, each with a float64 covariance P. For an error e (label
    minus prediction), and the gradient g of the prediction::

        h = g / grad_prefactor;    k = P h;    a = 1 / (B * lambda + h . k)
        w = w + a * e * k
        P = (P - a * k k^T) / lambda,    until these divisions have grown it by 1e8
        lambda = kalman_nue * lambda + 1 - kalman_nue

    There is one group, and its `lr` is ignored. A missing gradient is zero; only frozen tensors do
    not move. An update whose e or a is not finite is skipped, with a warning.

    Args:
        kalman_lambda: The forgetting factor at the start.
        kalman_nue: How slowly it approaches 1.
        block_size: The most weights in a block. State is about 4 * block_size bytes per weight.
        p0_weight: P starts as this multiple of the identity, or as the identity.
        seed: Keys the stochastic rounding of bfloat16 weights, and the wrapper's choice of atoms.
        process_group: The ranks that average h and e and share out the blocks; all, by default.

    Examples:
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> optimizer = LKFOptimizer([weight], kalman_lambda=1)
        >>> optimizer.update(3 * weight, torch.tensor([10.0]))
        >>> weight.item()
        3.0
    """

    format_version = 1
    memory_advice = "lower block_size"

    _consolidated: torch.Tensor | None = None
    _consolidated_on: frozenset[int] = frozenset()

    def __init__(
        self,
        params: ParamsT,
        kalman_lambda: float = 0.98,
        kalman_nue: float = 0.9987,
        block_size: int = 5120,
        p0_weight: float | None = None,
        *,
        stochastic_rounding: bool = True,
        seed: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self.ranks = Ranks(process_group)
        defaults = {
            "lr": 0.1,
            "kalman_lambda": kalman_lambda,
            "kalman_nue": kalman_nue,
            "block_size": block_size,
            "p0_weight": p0_weight,
            "grad_prefactor": 1.0,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"ranks": self.ranks}

    def set_grad_prefactor(self, grad_prefactor: float) -> None:
        """Divide the gradients of all later calls of `step` by this."""
        self.param_groups[0]["grad_prefactor"] = checks.positive("grad_prefactor", grad_prefactor)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def step(self, error: float | torch.Tensor, *, grad_prefactor: float | None = None) -> None:
        """Make one update, from a scalar label minus prediction and the prediction's gradient."""
        self.begin_step()
        settings, weights = self.read_settings(self.param_groups[0]), self.weights
        if grad_prefactor is None:
            grad_prefactor = settings.grad_prefactor
        divisor = checks.positive("grad_prefactor", grad_prefactor)
        error = torch.as_tensor(error, dtype=torch.float64, device=getattr(error, "device", "cpu"))
        if error.numel() != 1:
            raise ValueError(f"error must be one number, not of shape {list(error.shape)}")
        work = self._current_workspace()
        work.read([weight.grad if weight.requires_grad else None for weight in weights]).div_(
            divisor
        )
        work.error.copy_(error.reshape(()), non_blocking=work.error.is_cuda)
        if self.ranks.size > 1:
            if not self.updates:
                self._start_alike(settings)
            self.ranks.add(work.measurement).div_(self.ranks.size)
        state, skipped = self._current_state(settings), self.non_finite.counter(work.h.device)
        self._consolidated, self._consolidated_on = None, frozenset()
        change = self._covariance.update(state, work.measurement, settings.kalman_nue, skipped)
        _add(weights, work.shaped(change), settings, state["step"])
        self.non_finite.poll()

    def update(self, prediction: torch.Tensor, target: torch.Tensor) -> None:
        """Move a batch of predictions towards their targets. This runs the backward pass.

        For N residuals r, it is one update with h = the gradient of sum(sign(r) * prediction) and
        e = sum(|r|), both over sqrt(N).
        """
        residual = residuals.label_for(prediction, target, "target") - prediction.detach()
        root = math.sqrt(residual.numel())
        self.step(residuals.backward(self, prediction, residual) / root, grad_prefactor=root)

    def uncertainty(self, prediction: torch.Tensor) -> torch.Tensor:
        """Return h^T P h for each entry, where h is its gradient. All ranks must call this.

        It costs a backward pass and a read of P for each entry, and keeps the graph.
        """
        weights, work = self.weights, self._current_workspace()
        trainable = [weight for weight in weights if weight.requires_grad]

        def gradients() -> Iterator[torch.Tensor]:
            for entry in entries:
                found = iter(
                    torch.autograd.grad(entry, trainable, retain_graph=True, allow_unused=True)
                )
                yield work.read([next(found) if w.requires_grad else None for w in weights])

        entries = residuals.differentiable(prediction).reshape(-1)
        residuals.refuse_reentrant_checkpoints(entries)
        state = self._current_state(self.read_settings(self.param_groups[0]))
        forms = self._covariance.quadratic_forms(state, gradients(), len(entries))
        return forms.view(prediction.shape).to(prediction.device)

    def covariance(self) -> list[torch.Tensor]:
        """Return the blocks of P as matrices. With several ranks, consolidate first."""
        self._current_state(self.read_settings(self.param_groups[0]))
        return self._covariance.dense_blocks(self.saved_states()[self.weights[0]])

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gather the blocks for `state_dict()`, on all ranks or on one. All ranks must call this.

        It does nothing if they are there since the last step.
        """
        last = self.ranks.size - 1
        wanted = frozenset(range(last + 1) if to is None else [checks.integer("to", to, 0, last)])
        if last and not wanted <= self._consolidated_on:
            state = self._current_state(self.read_settings(self.param_groups[0]))
            self._consolidated = self._covariance.gather(state, keep=self.ranks.rank in wanted)
            self._consolidated_on = wanted

    @property
    def weights(self) -> list[torch.Tensor]:
        return self.param_groups[0]["params"]  # type: ignore[no-any-return]

    @property
    def updates(self) -> int:
        """How many updates have been made or skipped."""
        return int(self.state.get(self.weights[0], {}).get("step", 0))

    def memory_usage(self) -> dict[str, int]:
        if not (state := self.state.get(self.weights[0])):
            return {}
        specs = state_specs(self._covariance.length, len(state["covariance"]))
        return cuda_tools.bytes_by_part(specs.values())

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        scale = group["p0_weight"]
        return Settings(
            checks.positive("kalman_lambda", group["kalman_lambda"], most=1),
            checks.positive("kalman_nue", group["kalman_nue"], most=1),
            checks.integer("block_size", group["block_size"], 1, 1 << 62),
            1 if scale is None else checks.positive("p0_weight", scale),
            checks.positive("grad_prefactor", group["grad_prefactor"]),
            checks.flag("stochastic_rounding", group["stochastic_rounding"]),
            checks.seed(group["seed"]),
        )

    def state_options(self, settings: Settings) -> dict[str, float]:
        return {"block_size": settings.block_size}

    def check_parameter(self, parameter: torch.Tensor) -> None:
        checks.float_tensor("a parameter", parameter, checks.ALL_FLOAT_DTYPES)
        sharding.require_whole("LKFOptimizer", parameter)

    def state_bytes(self, group: Mapping[str, Any]) -> collections.Counter[torch.device]:
        if self.param_groups and group is not self.param_groups[0]:
            raise ValueError(
                "LKFOptimizer takes one parameter group, as all weights share one gain"
            )
        lengths = [weight.numel() for weight in group["params"]]
        if not any(lengths):
            raise ValueError("LKFOptimizer got no weights")

        def needed(block_size: int) -> int:
            entries = layout.covariance_entries(lengths, block_size, self.ranks.size)
            return sum(spec.nbytes for spec in state_specs(sum(lengths), entries).values())

        size, device = self.read_settings(group).block_size, group["params"][0].device
        smaller = (size >> halvings for halvings in range(size.bit_length()))
        fitting = next((n for n in smaller if needed(n) <= checks.device_memory(device) / 2), None)
        self.memory_advice = f"block_size={fitting} would fit" if fitting else "no block_size fits"
        return collections.Counter({device: needed(size)})

    @functools.cached_property
    def non_finite(self) -> cuda_tools.NonFiniteReport:
        what = (
            "updates were skipped, as the error or gradient was not finite or the gain not positive"
        )
        return cuda_tools.NonFiniteReport(what)

    def saved_states(self) -> dict[torch.Tensor, State]:
        state = self.state.get(self.weights[0])
        if state and self.ranks.size > 1:
            if self._consolidated is None:
                raise RuntimeError(
                    f"rank {self.ranks.rank} holds only some blocks of the covariance; call "
                    "consolidate_state_dict() on every rank after the last step"
                )
            # The covariance is a copy, so later steps must not reach the rest either.
            state = copy.deepcopy(state | {"covariance": None}) | {"covariance": self._consolidated}
        return {self.weights[0]: state} if state else {}

    def convert_foreign(self, saved: StateDict) -> StateDict:
        if "kalman_nue" not in saved["param_groups"][0]:
            return super().convert_foreign(saved)
        return converted(saved, self.param_groups[0], self._description())

    def restore_states(self, saved: list[SavedState]) -> dict[torch.Tensor, State]:
        restored, described = {}, self._description()
        with self.loading("the checkpoint"):
            for parameter, key, _, state in saved:
                if parameter is not self.weights[0]:
                    raise ValueError(f"it has state for parameter {key}, which would be dropped")
                for what, current in described.items():
                    checkpoint.require_same(
                        what, state[what], current, "Use the saved model and options."
                    )
                restored[parameter] = self._covariance.restore(state, parameter.device) | described
                checkpoint.require_known(state, restored[parameter])
        self._consolidated, self._consolidated_on = None, frozenset()
        return restored

    def _start_alike(self, settings: Settings) -> None:
        shared = settings._asdict() | {"grad_prefactor": None}
        if not settings.stochastic_rounding or all(w.dtype != torch.bfloat16 for w in self.weights):
            del shared["seed"]  # it then only draws atoms
        self.ranks.require_agreement(shared)
        for weight in self.weights:
            self.ranks.broadcast(weight)

    def _description(self) -> dict[str, dict[str, Any]]:
        shapes = {f"tensor {n}": list(weight.shape) for n, weight in enumerate(self.weights)}
        options = self.state_options(self.read_settings(self.param_groups[0]))
        return {"layout": shapes, "options": options}

    @functools.cached_property
    def _covariance(self) -> Covariance:
        lengths = [weight.numel() for weight in self.weights]
        block_size = self.read_settings(self.param_groups[0]).block_size
        return Covariance(layout.block_sizes(lengths, block_size), self.ranks)

    @functools.cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self.weights)

    def _current_workspace(self) -> Workspace:
        if not self.state.get(self.weights[0]):  # a fresh start may follow a change of shapes
            vars(self).pop("_workspace", None)
            vars(self).pop("_covariance", None)
        if self._workspace.h.device != self.weights[0].device:
            del self._workspace
        return self._workspace

    def _current_state(self, settings: Settings) -> State:
        first = self.weights[0]
        if not (state := self.state.get(first)):
            new = self._covariance.new_state(
                settings.kalman_lambda, settings.p0_weight, first.device
            )
            state = self.state[first] = new | self._description()
        elif state["options"] != (options := self.state_options(settings)):
            raise checkpoint.changed_options(state["options"], options)
        elif state["scalars"].device != first.device:
            cuda_tools.move_state(state, first.device)
        return state


def _add(
    weights: list[torch.Tensor], changes: list[torch.Tensor], settings: Settings, step: int
) -> None:
    ascent = cuda_tools.RuleSettings(cuda_tools.rules.Descent(), lr=-1, seed=settings.seed)
    targets, terms = [], []
    for number, (weight, change) in enumerate(zip(weights, changes, strict=True)):
        if not weight.requires_grad:
            continue
        if weight.dtype == torch.bfloat16 and settings.stochastic_rounding:
            item = weight, change.to(weight.device, torch.float32), {"step": step}, number
            cuda_tools.rule_step([(ascent, [item])], weight.new_zeros((), dtype=torch.int64))
        else:
            targets.append(weight)
            terms.append(change.to(weight.device))
    if targets:
        torch._foreach_add_(targets, terms)
