"""A model's layers, each of which is one weight with all the modules that use it."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import torch
from torch import nn

from cuda_tools import sharding
from kfac_dist.factor import Factor, FactorForm
from kfac_dist.options import Options
from kfac_dist.sites import ConvolutionSite, EmbeddingSite, Site, site_of


class Layer:
    def __init__(self, name: str, sites: list[Site], options: Options) -> None:
        self.name, self.sites = name, sites
        site = sites[0]
        self.weight: nn.Parameter = site.module.weight
        self.bias, self._weight_shape = _trained_bias(site), self.weight.shape
        self.is_convolution = isinstance(site, ConvolutionSite)
        self._shape = site.groups, *self._as_matrix(self.weight.to("meta")).shape[1:]
        dtype = options.factor_dtype or torch.promote_types(self.weight.dtype, torch.float32)

        def factor(size: int, *, biased: bool = False, one_hot: bool = False) -> Factor:
            diagonal = one_hot or size + biased > options.max_factor_size
            return Factor(FactorForm(size + biased, site.groups, biased, diagonal, dtype))

        self.a = factor(
            self._shape[2], biased=self.bias is not None, one_hot=isinstance(site, EmbeddingSite)
        )
        self.g = factor(self._shape[1])

    @property
    def factors(self) -> dict[str, Factor]:
        return {"A": self.a, "G": self.g}

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def may_have_rows(self) -> bool:
        """`nn.MultiheadAttention` never calls the module of its output projection."""
        idle = isinstance(self.sites[0].module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        return self.weight.requires_grad and not idle

    def has_weight(self, weight: torch.Tensor) -> bool:
        return weight is self.weight and weight.shape == self._weight_shape

    def _as_matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        site = self.sites[0]
        return (
            tensor.T[None]
            if site.transposed
            else tensor.reshape(site.groups, tensor.shape[0] // site.groups, -1)
        )

    def gradient(self, dtype: torch.dtype) -> torch.Tensor | None:
        """Return D as [group, output, input] with the bias last, which is zero once frozen."""
        if self.weight.grad is None:
            return None
        matrix = self._as_matrix(self.weight.grad)
        if self.bias is not None:
            column = torch.zeros_like(self.bias) if self.bias.grad is None else self.bias.grad
            matrix = torch.cat([matrix, column.reshape(*self._shape[:2], 1)], 2)
        return matrix.to(dtype)

    def write_gradient(self, matrix: torch.Tensor) -> None:
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad.copy_(matrix[..., -1].flatten())
        if self.weight.grad is not None:
            part = matrix[..., : self._shape[2]]
            self.weight.grad.copy_(
                part[0].T if self.sites[0].transposed else part.reshape(self.weight.shape)
            )


def _trained_bias(site: Site) -> nn.Parameter | None:
    bias = getattr(site.module, "bias", None)
    return bias if bias is not None and bias.requires_grad else None


@dataclasses.dataclass
class Survey:
    layers: list[Layer]
    other_sites: list[Site]
    """Supported modules that are not preconditioned. Their rows may still count the loss terms."""
    left_alone: dict[str, str]
    """The reason, by the name of each parameter that keeps its gradient."""


def survey(model: nn.Module, skip_layers: Sequence[str], options: Options) -> Survey:
    for name, parameter in model.named_parameters():
        sharding.require_whole("KFACPreconditioner", parameter)
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet; run the model once first")
    holders: dict[torch.Tensor, list[tuple[str, nn.Module]]] = collections.defaultdict(list)
    sites = {}
    for name, module in model.named_modules():
        sites[module] = site_of(module)
        for parameter in module.parameters(recurse=False):
            holders[parameter].append((name, module))

    def objection(weight: torch.Tensor) -> str | None:
        named = holders[weight]
        own = [sites[module] for _, module in named]
        if not weight.requires_grad:
            return "it was frozen when the preconditioner was made"
        for name, module in named:
            if any(
                re.search(p, text) for p in skip_layers for text in (name, type(module).__name__)
            ):
                return "skip_layers matches it"
        if own[0] is None:
            return f"{type(named[0][1]).__name__} is not a supported layer"
        if own[0].module._parameters.get("weight") is not weight:
            return "its layer's weight is left alone, or computed from other parameters"
        if len({(type(s), s.groups, id(_trained_bias(s))) if s else None for s in own}) > 1:
            return f"it is tied across roles in {', '.join(name for name, _ in named)}"
        if (bias := _trained_bias(own[0])) is not None and len(holders.get(bias, ())) != len(named):
            return "its layer's bias is tied to another layer, or computed"
        if getattr(own[0].module, "sparse", False):
            return "its gradient is sparse"
        return None if weight.numel() and weight.is_floating_point() else "it is empty or complex"

    objections = {parameter: objection(parameter) for parameter in holders}
    layers = [
        Layer(named[0][0], [site for _, module in named if (site := sites[module])], options)
        for weight, named in holders.items()
        if not objections[weight]
    ]
    served, biases = {s for layer in layers for s in layer.sites}, {layer.bias for layer in layers}
    left_alone = {
        name: reason
        for name, parameter in model.named_parameters()
        if (reason := objections[parameter]) and parameter not in biases
    }
    return Survey(
        layers, [site for site in sites.values() if site and site not in served], left_alone
    )
