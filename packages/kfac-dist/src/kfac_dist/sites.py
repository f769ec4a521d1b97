"""How each supported module turns its input and its output's gradient into rows."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from cuda_tools import Patches
from kfac_dist.factor import Rows


class Site:
    """A linear layer: every index of the leading dimensions is a row."""

    transposed = False
    """Whether the weight is stored as inputs x outputs."""
    groups = 1

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def reading(self) -> Hashable:
        """Sites that agree in this make the same rows of one tensor."""
        return Site

    def count(self, output_shape: torch.Size) -> tuple[int, int]:
        """Return the number of rows, and of positions in each example."""
        return math.prod(output_shape[:-1]), 1

    def inputs(self, x: torch.Tensor) -> Rows:
        return Rows(x.to_dense().reshape(-1, x.shape[-1], 1, 1))

    def ignored(self, x: torch.Tensor) -> torch.Tensor | None:
        """Return a mask of the outputs whose gradient does not reach the weight."""
        return None

    def outputs(self, gradient: torch.Tensor) -> Rows:
        return Site.inputs(self, gradient)


class TransposedSite(Site):
    transposed = True


class EmbeddingSite(TransposedSite):
    @property
    def reading(self) -> Hashable:
        return EmbeddingSite

    def inputs(self, x: torch.Tensor) -> Rows:
        return Rows(x, None)

    def ignored(self, x: torch.Tensor) -> torch.Tensor | None:
        padding: int | None = self.module.padding_idx
        return None if padding is None else (x == padding).unsqueeze(-1)


class ConvolutionSite(Site):
    """One dimension counts as two, with a height of 1."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.groups, self._dims, self._mode = module.groups, len(module.stride), module.padding_mode
        sizes = module.kernel_size, module.stride, module.dilation
        kernel, stride, dilation = (((1, *size)[-2], size[-1]) for size in sizes)
        if isinstance(module.padding, str):
            total = [
                (k - 1) * d * (module.padding == "same")
                for k, d in zip(kernel, dilation, strict=True)
            ]
        else:
            total = [2 * padding for padding in (0, *module.padding)[-2:]]
        before = total[0] // 2, total[1] // 2
        self._patches = Patches(
            kernel, stride, dilation, before, (total[0] - before[0], total[1] - before[1])
        )

    @property
    def reading(self) -> Hashable:
        return self._patches, self._mode, self._dims

    def count(self, output_shape: torch.Size) -> tuple[int, int]:
        return output_shape.numel() // self.module.out_channels, output_shape[-self._dims :].numel()

    def inputs(self, x: torch.Tensor) -> Rows:
        images = self.outputs(x).images
        if self._mode == "zeros":
            return Rows(images, self._patches)
        padded = nn.functional.pad(images, self._patches.padding, self._mode)
        return Rows(padded, Patches(*self._patches[:3]))

    def outputs(self, gradient: torch.Tensor) -> Rows:
        images = gradient.unsqueeze(-2) if self._dims == 1 else gradient
        return Rows(images if images.ndim == 4 else images[None])


_SITES: dict[type[nn.Module], type[Site]] = {
    nn.Linear: Site,
    nn.Conv1d: ConvolutionSite,
    nn.Conv2d: ConvolutionSite,
    nn.Embedding: EmbeddingSite,
}


def site_of(module: nn.Module) -> Site | None:
    """Return a module's site, unless it is of no supported kind or computes something else."""
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # Hugging Face's
        return TransposedSite(module)
    for kind, site in _SITES.items():
        methods = (name for name in ("forward", "_conv_forward") if hasattr(kind, name))
        if isinstance(module, kind) and all(
            getattr(type(module), m) is getattr(kind, m) for m in methods
        ):
            return site(module)
    return None
