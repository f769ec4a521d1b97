"""The hooks that turn forward and backward passes into sums of outer products."""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from kfac_dist import conventions
from kfac_dist.factor import FactorForm, Rows
from kfac_dist.layers import Layer, Survey
from kfac_dist.sites import Site

LossScale = torch.amp.GradScaler | Callable[[], float | torch.Tensor] | None


class _Input:
    """A call's input until its gradient comes, as the rows or as their sum, whichever is smaller.

    Holding on to large inputs would undo activation checkpointing.
    """

    def __init__(self, form: FactorForm, rows: Rows, weight: float, *, recomputed: bool) -> None:
        self._sum: torch.Tensor | None = None
        if recomputed or rows.images.nbytes <= form.nbytes:
            # A recomputed input lives briefly, and under non-reentrant checkpointing is never used.
            held = rows if recomputed else rows._replace(images=rows.images.clone())
            self._compute = functools.partial(form.outer_sum, held, weight)
        else:
            self._sum = form.outer_sum(rows, weight)

    def outer_sum(self) -> torch.Tensor:
        if self._sum is None:
            self._sum = self._compute()
            del self._compute
        return self._sum


class _Hook:
    """It does not keep the observer alive, and in a copy of the model it does nothing."""

    def __init__(
        self,
        observer: "Observer | None" = None,
        site: Site | None = None,
        layer: Layer | None = None,
    ) -> None:
        self._observer, self._site, self._layer = observer and weakref.ref(observer), site, layer

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> Any:
        if self._observer and (observer := self._observer()) and self._site:
            return observer.see_call(self._site, self._layer, (*args, *kwargs.values())[0], output)
        return None


class Observer:
    """Adds a call's rows to its layer's factors when, and only if, its output gets a gradient."""

    def __init__(self, survey: Survey, convention: str, loss_scale: LossScale) -> None:
        self.is_wanted: Callable[[], bool] = lambda: True
        self.after_gradient: Callable[[Observer], None] = lambda _: None
        self._convention, self._loss_scale, self._tracker = convention, loss_scale, ModuleTracker()
        self.saw_autocast = False
        make_compiler_respect_hooks()
        served = [(site, layer) for layer in survey.layers for site in layer.sites]
        handles = [
            site.module.register_forward_hook(
                _Hook(self, site, layer), with_kwargs=True, prepend=True
            )
            for site, layer in [*served, *((site, None) for site in survey.other_sites)]
        ]
        self.remove = weakref.finalize(self, _remove_all, handles)
        self.reset()

    def reset(self) -> None:
        self.counts: dict[Layer, int] = collections.defaultdict(int)
        """What each layer's sums will be divided by."""
        self.awaited: dict[Layer, int] = collections.defaultdict(int)
        """How many of its calls have had no gradient yet."""
        self.backward_passes = 0
        self._rows: dict[Hashable, int] = collections.defaultdict(int)
        self._inputs = WeakIdKeyDictionary()
        self._in_forward = True

    @property
    def loss_terms(self) -> int:
        """The rows of the last layer executed, which is the first to get a gradient."""
        return next(iter(self._rows.values()), 0)

    def see_call(
        self, site: Site, layer: Layer | None, x: torch.Tensor, output: torch.Tensor
    ) -> torch.Tensor | None:
        """Return a tensor to use in place of the output, if any."""
        if (
            not output.requires_grad
            or output.is_nested
            or not output.numel()
            or not self.is_wanted()
            or torch._C._are_functorch_transforms_active()
            or torch.compiler.is_exporting()
            or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        ):
            return None
        if layer and not layer.has_weight(site.module.weight):
            raise RuntimeError(
                f"the weight of {layer.name!r} was replaced, as by pruning, resizing, assign=True "
                "or a parametrization; make a new KFACPreconditioner. FSDP2 is not supported"
            )
        recomputed, shape = self._tracker.is_bw, output.shape
        self._in_forward |= not recomputed
        self.saw_autocast |= torch.is_autocast_enabled(x.device.type)
        rows, positions = site.count(shape)
        weights = conventions.call_weights(self._convention, rows, positions)
        held = ignored = None
        if layer and layer.weight.requires_grad:
            self.awaited[layer] += not recomputed
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                known = self._inputs.setdefault(x, {})
                version = 0 if x.is_inference() else x._version
                if (key := (version, site.reading, layer.a.form)) not in known:
                    inputs = site.inputs(x.detach())
                    known[key] = _Input(layer.a.form, inputs, weights.a, recomputed=recomputed)
                held, ignored = known[key], site.ignored(x)
        reference = weakref.ref(self)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def see_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is None or not (observer := reference()):
                return
            observer._count(layer or site, rows)
            if layer and held:
                with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
                    g = gradient if gradient.shape == shape else gradient.reshape(shape)
                    outputs = site.outputs(g if ignored is None else g.masked_fill(ignored, 0))
                    layer.a.observe(held.outer_sum())
                    layer.g.observe(
                        layer.g.form.outer_sum(outputs, weights.g, observer._unscaling(g.device))
                    )
                observer.counts[layer] += weights.count
                observer.awaited[layer] -= not recomputed
                observer.after_gradient(observer)

        # An in-place activation would drop a hook on a view, but not one on the view's base.
        base = output._base
        if base is not None and not (
            base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
        ):
            base = output = output.clone()
        (output if base is None else base).register_hook(see_gradient)
        return output

    def _count(self, source: Hashable, rows: int) -> None:
        if self._in_forward:
            self._inputs.clear()
            self.backward_passes, self._in_forward = self.backward_passes + 1, False
        self._rows[source] += rows

    def _unscaling(self, device: torch.device) -> float | torch.Tensor:
        scale = self._loss_scale
        if isinstance(scale, torch.amp.GradScaler):  # its get_scale() would wait for the device
            return scale.scale(torch.ones((), dtype=torch.float32, device=device)).reciprocal()
        return 1 if scale is None else 1 / scale()


def make_compiler_respect_hooks() -> None:
    """By default, it would reuse a graph that it traced for the model's class without hooks.

    The setting is the calling thread's own.
    """
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def _remove_all(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
