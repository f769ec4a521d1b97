"""Taking a gradient to its low-rank image, and an update of the image back to the weights."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import torch

import cuda_tools
from cuda_tools import RuleSettings, State, matmul, rules
from micro_adam.galore.bases import Bases
from micro_adam.galore.batching import Call, slabs
from micro_adam.galore.rows import Rows

PROJECTION_TYPES = ("std", "reverse_std", "left", "right", "full")

_COPY = RuleSettings(rules.Descent(), lr=-1, overwrite=True)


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


def _image_of_rows(matrix: torch.Tensor, bases: Bases, first_row: int) -> torch.Tensor:
    if "right" in bases:
        matrix = matmul(matrix, bases["right"])
    if "left" in bases:
        matrix = matmul(bases["left"][first_row : first_row + matrix.shape[0]].T, matrix)
    return matrix


def _image_by_slabs(
    gradient: torch.Tensor, bases: Bases, first_row: int, non_finite: torch.Tensor
) -> torch.Tensor:
    parts: list[torch.Tensor] = []
    for slab in slabs(gradient):
        clean = torch.empty(gradient[slab].shape, dtype=torch.float32, device=gradient.device)
        cuda_tools.rule_step([(_COPY, [(clean, gradient[slab], {"step": 0}, 0)])], non_finite)
        part = _image_of_rows(clean.flatten(1), bases, first_row + slab.start)
        if parts and "left" in bases:
            parts[0] += part
        else:
            parts.append(part)
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def project(
    gradient: torch.Tensor, bases: Bases, rows: Rows, non_finite: torch.Tensor
) -> torch.Tensor:
    """Return the float32 image of a gradient, counting and leaving out non-finite elements."""
    image = None
    # A CPU can look at the result for free, and so can skip the copy unless it is needed.
    if gradient.is_cpu and gradient.dtype == torch.float32 and gradient.is_contiguous():
        image = _image_of_rows(gradient.flatten(1), bases, rows.local.start)
    if image is None or not math.isfinite(image.sum()):
        image = _image_by_slabs(gradient, bases, rows.local.start, non_finite)
    return rows.summed(image) if "left" in bases else image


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
    bases: Bases,
    rows: Rows,
    target: torch.Tensor,
    settings: RuleSettings,
    stream: int,
    step: int,
) -> Iterator[Call]:
    """Move `target` along the back-projection, or yield the calls that do, slab by slab."""
    if "left" not in bases:
        tall, wide = update, bases["right"].T
    elif "right" not in bases:
        tall, wide = bases["left"][rows.local], update
    else:
        tall, wide = matmul(bases["left"][rows.local], update), bases["right"].T
    plain = target.is_cpu and target.dtype == torch.float32 and not settings.overwrite
    if plain and cuda_tools.mm_is_fastest(tall, wide):
        return _add_product(target, tall, wide, settings)
    cuts = slabs(target)
    for slab in cuts:
        part, factor = (target[slab], tall[slab]) if len(cuts) > 1 else (target, tall)
        # Positions restart in each slab, so each gets other random bits.
        keyed = settings._replace(seed=settings.seed ^ slab.start << 24) if slab.start else settings
        yield keyed, (part, matmul(factor, wide).view(part.shape), {"step": step}, stream)
