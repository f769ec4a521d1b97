"""The preconditioner, which puts the other modules in order."""

import collections
import logging
import random
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from cuda_tools import DDPWatch, Ranks, checkpoint, checks
from kfac_dist import checkpoints, gradients, preflight, summary
from kfac_dist.averages import Averages
from kfac_dist.decomposer import Decomposer
from kfac_dist.layers import Layer, Survey, survey
from kfac_dist.observer import LossScale, Observer, make_compiler_respect_hooks
from kfac_dist.options import DistributedStrategy, Options, Settings
from kfac_dist.plan import Plan, local_owners, make_plan
from kfac_dist.transport import Network

Count = float | torch.Tensor


def _unwrapped(model: nn.Module) -> nn.Module:
    """Layers get the same names with and without DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


class KFACPreconditioner:
    """K-FAC (Martens and Grosse, 2015), to be stepped between `backward` and any optimizer.

    Over all rows of a layer, with inputs a, output gradients g and the gradient matrix D::

        A = factor_decay * A + (1 - factor_decay) * mean(a a^T)
        G = factor_decay * G + (1 - factor_decay) * loss_terms * sum(g g^T)
        P = (G (x) A + damping * I)^-1 D
        .grad = P * min(1, sqrt(kl_clip / |sum over layers of lr^2 <P, D>|))

    Gradients must be averaged over the ranks and unscaled first. With several ranks, all must
    construct and step it. The six options from `factor_update_steps` to `lr` may be functions of
    the step count, and are read from `param_groups[0]` at every step. The manual has the options
    that place work and shape transfers.

    Args:
        optimizer: Gives each layer's `lr`, and so follows schedulers.
        convention: How factors are scaled. "kfac-pytorch" and "horovod" follow those packages.
        compute_method: "eigen" is the formula above. "inverse" damps each factor, and "inverse_pi"
            splits the root of the damping between them by their sizes.
        loss_terms: The terms of the loss in the whole step, over all ranks. By default, the rows of
            the last supported layer. It is an attribute, to be set before a step for masked losses.
        loss_reduction: Each micro-batch's loss is a "mean" divided by their number, an
            "undivided_mean", or a "sum".
        accumulation_steps: That number. Only "undivided_mean" and overlapped reduction need it.
        grad_scaler: A `GradScaler`, or a function that returns the loss scale.
        skip_layers: Regular expressions, searched in the names of modules and of their classes.
        max_factor_size: A wider factor keeps only its diagonal.
        diag_blocks: Convolutions' factors are decomposed as this many diagonal blocks, from the
            epoch `diag_warmup` on.
        process_group: The ranks that average their gradients. By default, those of the model's
            DistributedDataParallel, or else all.
        symmetry_aware, update_factors_in_hook: Accepted for kfac-pytorch's sake. They never change
            results there, and do nothing here.

    Examples:
        >>> layer = nn.Linear(1, 1, bias=False)
        >>> kfac = KFACPreconditioner(layer, damping=1, factor_decay=0, kl_clip=None)
        >>> layer(torch.tensor([[2.0]])).sum().backward()
        >>> kfac.step()
        >>> layer.weight.grad
        tensor([[0.4000]])
    """

    format_version = 1

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        factor_update_steps: int | Callable[[int], int] = 10,
        inv_update_steps: int | Callable[[int], int] = 30,
        damping: float | Callable[[int], float] = 0.03,
        factor_decay: float | Callable[[int], float] = 0.95,
        kl_clip: float | Callable[[int], float] | None = 0.001,
        lr: float | Callable[[int], float] = 0.1,
        convention: str = "fisher",
        compute_method: str = "eigen",
        loss_terms: Count | Callable[[int], Count] | None = None,
        loss_reduction: str = "mean",
        accumulation_steps: int = 1,
        grad_scaler: LossScale = None,
        skip_layers: Sequence[str] | None = None,
        max_factor_size: int = 8192,
        diag_blocks: int = 1,
        diag_warmup: int = 0,
        factor_dtype: torch.dtype | None = None,
        inv_dtype: torch.dtype = torch.float32,
        reduce_factors: str = "deferred",
        local_factors: bool = False,
        grad_worker_fraction: float | DistributedStrategy = 1.0,
        assignment_strategy: str = "compute",
        colocate_factors: bool = True,
        replicate_below: int = 0,
        allreduce_bucket_cap_mb: float = 25.0,
        half_transfers: bool = False,
        sparse_threshold: float = 0,
        compute_eigenvalue_outer_product: bool = True,
        symmetry_aware: bool = True,
        update_factors_in_hook: bool = True,
        loglevel: int = logging.DEBUG,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self.param_groups = [{name: given[name] for name in Settings._fields}]
        self.steps, self.loss_terms, self._optimizer = 0, loss_terms, optimizer
        self._settings()
        self._phase, self._has_stepped = 0, False
        self._may_lack_scaler, self._follows_ddp = grad_scaler is None, process_group is None
        self._wrappers = DDPWatch(parameters := [*model.parameters()])
        world = Ranks(self._ddp_group(parameters) if self._follows_ddp else process_group)
        fixed = {name: given[name] for name in Options.__dataclass_fields__ if name != "ranks"}
        options = self._options = Options(world.size, **fixed)
        patterns = [skip_layers] if isinstance(skip_layers, str) else skip_layers or []
        self._survey = survey(_unwrapped(model), patterns, options)
        layers = self._layers = self._survey.layers
        if not layers:
            raise ValueError(f"the model has no layer to precondition: {self._survey.left_alone}")
        overlapped = reduce_factors == "overlapped"
        self._network = Network(
            world, options.workers, allreduce_bucket_cap_mb * 1e6, overlapped=overlapped
        )
        preflight.check_agreement(self._network.world.ranks, layers, options, self._constants())
        preflight.check_memory(layers, self._full_plan(), options)
        self._averages = Averages(layers, options, self._network.world, reports=grad_scaler is None)
        self._decomposer = Decomposer(layers, options, self._network)
        self._observing: bool | None = None
        self._consolidated: dict[str, Any] | None = None
        self._observer = self._observe(grad_scaler)
        if (logger := logging.getLogger(__package__)).isEnabledFor(loglevel):
            logger.log(loglevel, "%s", self.summary())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def step(self, epoch: int | None = None) -> None:
        """Update the factors and decompositions that are due, and rewrite the gradients."""
        settings, rate_of = self._settings(), self._rates()
        terms = self.loss_terms(self.steps) if callable(self.loss_terms) else self.loss_terms
        if isinstance(terms, torch.Tensor) and terms.numel() == 1:
            terms = terms.reshape(())  # checking its value would wait for the device
        elif terms is not None:
            checks.real("loss_terms", terms)
        if self._observer.saw_autocast and self._may_lack_scaler:
            preflight.check_no_scaler()
            self._may_lack_scaler = False
        if not self._has_stepped:
            self._check_first_step()
        make_compiler_respect_hooks()
        refreshes = self.steps % settings.inv_update_steps == 0 or not self._decomposer.plan
        blocks = self._blocks(epoch) if refreshes else 0
        with torch.autocast(self._layers[0].device.type, enabled=False):
            if self._is_observing():
                self._averages.update(self._observer, settings.factor_decay, terms)
            if refreshes:
                # Tasks that take turns could otherwise keep a layer out of every observation.
                if settings.factor_update_steps > 1 and self._averages.missed_a_layer():
                    self._phase = int(random.Random(self.steps).random() * (1 << 30))
                self._decomposer.refresh(self._averages, settings.damping, blocks)
            gradients.precondition(
                self._decomposer, self._network, self._options, settings, rate_of
            )
        self._observer.reset()
        self.steps, self._observing, self._consolidated = self.steps + 1, None, None
        self._decomposer.report_failures()
        self._averages.report()

    def reset_batch(self) -> None:
        """Forget the rows seen since the last step. With overlapped reduction, all ranks must."""
        if self._is_observing():
            self._averages.take()
        self._observer.reset()
        self._observing = None

    def remove(self) -> None:
        """Take the hooks off the model. That also happens when this object is freed."""
        self._observer.remove()

    def summary(self) -> str:
        """Describe each layer's factors, owner and memory, and each parameter left alone."""
        return summary.summary(
            self._survey, self._decomposer.plan or self._full_plan(), self._options
        )

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds, by part."""
        averages = (f.average for layer in self._layers for f in layer.factors.values())
        decomposed = {tensor for held in self._decomposer.held.values() for tensor in held.tensors}
        return {
            "factors": sum(average.nbytes for average in averages if average is not None),
            "decompositions": sum(tensor.nbytes for tensor in decomposed),
        }

    @torch.no_grad()
    def consolidate_state_dict(self) -> None:
        """Bring together what `state_dict()` needs. All ranks must call this."""
        self._averages.even_out()
        plan, network = self._decomposer.plan, self._network
        if network.teams == 1 or not plan:
            return
        team_of = self._local_owners() if self._options.local_factors else plan.team_of
        own = [layer for layer, team in team_of.items() if team == network.rank]
        entries = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.cpu, self._entries(own)
        )
        gathered = collections.ChainMap(*network.world.ranks.gather(entries))
        rest = self._entries([layer for layer in self._layers if layer.name not in gathered])
        self._consolidated = {layer.name: (gathered | rest)[layer.name] for layer in self._layers}

    @torch.no_grad()
    def state_dict(self, include_factors: bool = True) -> dict[str, Any]:
        """Return the state. `["layers"][name]["A"]` and `["G"]` are the running averages."""
        self._averages.report(wait=True)
        saved = {"format_version": self.format_version, "convention": self._options.convention}
        saved |= {"steps": self.steps, **self._constants()}
        saved |= {"phase": self._phase} if self._phase else {}
        if not include_factors:
            return saved
        spread = self._network.teams > 1 and self._decomposer.plan and self._consolidated is None
        if spread or self._averages.uneven:
            raise RuntimeError(
                "the factors or their decompositions are spread over the ranks; "
                "call consolidate_state_dict() on every rank after the last step"
            )
        if self._decomposer.plan:
            saved["decomposed"] = {
                "method": self._options.compute_method,
                "damping": self._decomposer.damping,
            }
        return saved | {"layers": self._consolidated or self._entries(self._layers)}

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], compute_inverses: bool = True) -> None:
        """Restore a copy of the state at any number of ranks, or raise CheckpointError.

        Without `compute_inverses`, or under another method, the next step decomposes afresh.
        """
        options = self._options
        with checkpoint.explained("KFACPreconditioner cannot load the checkpoint"):
            checkpoint.require_version(state_dict["format_version"], self.format_version)
            if (convention := state_dict["convention"]) != options.convention:
                raise ValueError(
                    f"its factors are scaled as {convention!r}; construct with that convention"
                )
            steps = checks.integer("steps", state_dict["steps"], 0, 1 << 62)
            phase = checks.integer("phase", state_dict.get("phase", 0), 0, 1 << 30)
            constants = {key: state_dict[key] for key in self._constants() if key in state_dict}
            Settings.at(self.param_groups[0] | constants, steps)
            restored, damping = checkpoints.restore_layers(
                self._layers, state_dict, options, decomposed=compute_inverses
            )
        if self._observing:
            self.reset_batch()
        self.param_groups[0].update(constants)
        self.steps, self._observing, self._consolidated = steps, None, None
        self._phase = phase
        if restored:
            self._adopt(restored, damping)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KFACPreconditioner is tied to its model's hooks; copy its state_dict()")

    def _ddp_group(self, parameters: Iterable[torch.Tensor]) -> "dist.ProcessGroup | None":
        wrappers = map(self._wrappers.wrapper_of, parameters)
        return next((wrapper.process_group for wrapper in wrappers if wrapper), None)

    def _check_first_step(self) -> None:
        ranks, weights = self._network.world.ranks, [layer.weight for layer in self._layers]
        if self._follows_ddp:
            preflight.check_ddp(ranks, self._ddp_group(weights))
        ranks.require_agreement({"steps": self.steps})  # one rank alone may have loaded
        if any(self._observer.counts.values()) and all(weight.grad is None for weight in weights):
            raise RuntimeError(
                "backward has run, but no layer has a gradient; step before zero_grad(), "
                "and do not use step_in_backward"
            )
        self._has_stepped = True

    def _adopt(self, restored: Mapping[Layer, checkpoints.Restored], damping: float | None) -> None:
        decomposer, own_layers = self._decomposer, set(self._observed_layers())
        for layer, state in restored.items():
            for factor, average in state.averages.items():
                factor.average = average if layer in own_layers else None
        states = restored.values()
        self._averages.restart([s.seen for s in states], [s.seen_last for s in states])
        decomposer.plan, decomposer.held = None, {}
        if damping is not None:
            decomposed = {layer: layer for layer, state in restored.items() if state.decompositions}
            decomposer.plan, decomposer.damping = (
                make_plan(self._layers, decomposed, 1, self._options),
                damping,
            )
            for layer, team in decomposer.plan.team_of.items():
                if team == self._network.own_team:
                    decomposer.held |= restored[layer].decompositions

    def _entries(self, layers: list[Layer]) -> dict[str, Any]:
        flags = zip(self._averages.seen.tolist(), self._averages.seen_last.tolist(), strict=True)
        seen, held = dict(zip(self._layers, flags, strict=True)), self._decomposer.held
        return {layer.name: checkpoints.layer_entry(layer, *seen[layer], held) for layer in layers}

    def _constants(self) -> dict[str, Any]:
        return {key: value for key, value in self.param_groups[0].items() if not callable(value)}

    def _settings(self) -> Settings:
        return Settings.at(self.param_groups[0], self.steps)

    def _rates(self) -> Callable[[Layer], Count]:
        groups = self._optimizer.param_groups if self._optimizer else []
        rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
        default = groups[0]["lr"] if groups else self._settings().lr
        return lambda layer: rates.get(layer.weight, default)

    def _is_observing(self) -> bool:
        """Decided once for each step, so that the hooks and `step` agree."""
        if self._observing is None:
            self._observing = (self.steps + self._phase) % self._settings().factor_update_steps == 0
        return self._observing

    def _blocks(self, epoch: int | None) -> int:
        options = self._options
        if epoch is None and options.diag_warmup and options.diag_blocks > 1:
            warnings.warn("diag_warmup is skipped, as step() was given no epoch", stacklevel=2)
        return 1 if epoch is not None and epoch < options.diag_warmup else options.diag_blocks

    def _local_owners(self) -> dict[Layer, int]:
        return local_owners(self._layers, self._options.ranks)

    def _observed_layers(self) -> list[Layer]:
        everyone = not self._options.local_factors
        return [
            layer
            for layer, owner in self._local_owners().items()
            if everyone or owner == self._network.rank
        ]

    def _observe(self, loss_scale: LossScale) -> Observer:
        own = self._observed_layers()
        others = [site for layer in set(self._layers) - set(own) for site in layer.sites]
        observer = Observer(
            Survey(own, self._survey.other_sites + others, {}), self._options.convention, loss_scale
        )
        # Without a cycle, dropping this object takes the hooks off at once.
        this = weakref.proxy(self)
        observer.is_wanted = lambda: this._is_observing()
        observer.after_gradient = self._averages.send_finished
        return observer

    def _full_plan(self) -> Plan:
        leaders = {layer: layer for layer in self._layers}
        return make_plan(self._layers, leaders, self._options.diag_blocks, self._options)
