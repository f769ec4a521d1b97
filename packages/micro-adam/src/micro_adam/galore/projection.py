"""Taking a gradient to its low-rank image, and an update of the image back to the weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

import cuda_tools
from cuda_tools import RuleSettings, State, matmul, rules
from micro_adam.galore.bases import Bases
from micro_adam.galore.batching import Call, batches, slabs
from micro_adam.galore.rows import Rows

PROJECTION_TYPES = ("std", "reverse_std", "left", "right", "full")

_COPY = RuleSettings(rules.Descent(), lr=-1, overwrite=True, stochastic_rounding=False)
_WORTH_NARROWING = 1 << 28  # multiplications in a product


@dataclasses.dataclass(frozen=True)
class Projection:
    """A weight as a matrix of its first dimension by all the others, and its projected sides."""

    rows: int
    columns: int
    rank: int
    sides: tuple[str, ...]

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def of(cls, shape: torch.Size, rank: int, proj_type: str) -> "Projection":
        rows, columns = shape[0], math.prod(shape[1:])
        if proj_type in ("std", "reverse_std"):
            proj_type = "right" if (rows >= columns) == (proj_type == "std") else "left"
        sides = ("left", "right") if proj_type == "full" else (proj_type,)
        return cls(rows, columns, min(rank, rows, columns), sides)

    def basis_shape(self, side: str) -> tuple[int, int]:
        return self.rows if side == "left" else self.columns, self.rank

    def image_shape(self, local_rows: int) -> tuple[int, int]:
        rows = self.rank if "left" in self.sides else local_rows
        return rows, self.rank if "right" in self.sides else self.columns

    def bases(self, state: State) -> Bases:
        return {side: state[f"basis_{side}"].view(self.basis_shape(side)) for side in self.sides}


def suits_tensor_cores(projection: Projection, *tensors: torch.Tensor) -> bool:
    """Return whether rounding a basis to bfloat16 saves time, and errs no more than the tensors."""
    work = projection.rows * projection.columns * projection.rank
    narrow = (t.dtype == torch.bfloat16 and cuda_tools.has_tensor_cores(t.device) for t in tensors)
    return work >= _WORTH_NARROWING and all(narrow)


class Source(NamedTuple):
    """A gradient with its bases, whose dtype is that of the products' factors."""

    gradient: torch.Tensor
    bases: Bases
    rows: Rows

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.bases.values())).dtype

    def slabs(self) -> list[slice]:
        # From the left, each slab adds to the whole image, which on a GPU takes as long as it.
        sums = "left" in self.bases and not self.gradient.is_cpu
        return slabs(self.gradient, 8 * self.bases["left"].shape[1] if sums else 0)

    def image_of(self, part: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        image, first_row = part.flatten(1), self.rows.local.start + first_row
        if "right" in self.bases:
            image = _float32_product(image, self.bases["right"])
        if "left" in self.bases:
            left = self.bases["left"][first_row : first_row + image.shape[0]]
            image = _float32_product(left.T, image)
        return image

    def image_without_copy(self) -> list[torch.Tensor]:
        """A CPU can look at the result for free, and so needs a clean copy only if that is bad."""
        gradient = self.gradient
        if gradient.is_cpu and gradient.dtype == torch.float32 and gradient.is_contiguous():
            image = self.image_of(gradient)
            if math.isfinite(image.sum()):
                return [image]
        return []


def _float32_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == b.dtype == torch.float32:
        return matmul(a, b)
    return torch.mm(a.bfloat16(), b.bfloat16(), out_dtype=torch.float32)


def project(sources: list[Source], non_finite: torch.Tensor) -> list[torch.Tensor]:
    """Return the gradients' float32 images, counting and leaving out non-finite elements."""
    parts = [source.image_without_copy() for source in sources]
    pieces = [
        (source.gradient[slab], slab.start, source, its)
        for source, its in zip(sources, parts, strict=True)
        if not its
        for slab in source.slabs()
    ]
    for some in batches(pieces, lambda piece: piece[0]):
        copies = [
            (raw.new_empty(raw.shape, dtype=source.dtype), raw, {"step": 0}, 0)
            for raw, _, source, _ in some
        ]
        cuda_tools.rule_step([(_COPY, copies)], non_finite)
        for (clean, *_), (_, first_row, source, its) in zip(copies, some, strict=True):
            its.append(source.image_of(clean, first_row))
            if len(its) > 1 and "left" in source.bases:
                its[0].add_(its.pop())
    images = (torch.cat(its) if len(its) > 1 else its[0] for its in parts)
    return [
        source.rows.summed(image) if "left" in source.bases else image
        for source, image in zip(sources, images, strict=True)
    ]


def _add_product(
    target: torch.Tensor, tall: torch.Tensor, wide: torch.Tensor, settings: RuleSettings
) -> None:
    # BLAS rounds by order and alignment, so it always gets the same.
    usual = target.is_contiguous() and target.data_ptr() % 64 == 0
    weight = target if usual else target.clone(memory_format=torch.contiguous_format)
    weight.flatten(1).addmm_(tall, wide, beta=settings.decay, alpha=-settings.lr)
    if not usual:
        target.copy_(weight)


def project_back(
    update: torch.Tensor,
    source: Source,
    target: torch.Tensor,
    settings: RuleSettings,
    stream: int,
    step: int,
) -> Iterator[Call]:
    """Move `target` along the back-projection, or yield the calls that do, slab by slab."""
    _, bases, rows = source
    if update.dtype != source.dtype:
        update = update.to(source.dtype)
    if "left" not in bases:
        tall, wide = update, bases["right"].T
    elif "right" not in bases:
        tall, wide = bases["left"][rows.local], update
    else:
        tall, wide = matmul(bases["left"][rows.local], update), bases["right"].T
    plain = target.dtype == torch.float32 and not settings.overwrite
    if plain and cuda_tools.mm_is_fastest(tall, wide):
        return _add_product(target, tall, wide, settings)
    cuts = slabs(target)
    for slab in cuts:
        part, factor = (target[slab], tall[slab]) if len(cuts) > 1 else (target, tall)
        # Positions restart in each slab, so each gets other random bits.
        keyed = settings._replace(seed=settings.seed ^ slab.start << 24) if slab.start else settings
        yield keyed, (part, matmul(factor, wide).view(part.shape), {"step": step}, stream)
