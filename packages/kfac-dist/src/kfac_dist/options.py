"""The options that are fixed at construction, and those that may change at every step."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cuda_tools import checks
from kfac_dist import placement

CONVENTIONS = ("fisher", "kfac-pytorch", "horovod")
METHODS = ("eigen", "inverse", "inverse_pi")
_MANY = 1 << 62


class DistributedStrategy(enum.Enum):
    """Gradient worker fractions of 1, a half, and one rank."""

    COMM_OPT = enum.auto()
    HYBRID_OPT = enum.auto()
    MEM_OPT = enum.auto()


class Settings(NamedTuple):
    factor_update_steps: int
    inv_update_steps: int
    damping: float
    factor_decay: float
    kl_clip: float | None
    lr: float

    @classmethod
    def at(cls, group: Mapping[str, Any], step: int) -> "Settings":
        """Read a group whose values may be functions of the step."""
        given = (group[name] for name in cls._fields)
        factors, inverses, damping, decay, clip, lr = (v(step) if callable(v) else v for v in given)
        return cls(
            checks.integer("factor_update_steps", factors, 1, _MANY),
            checks.integer("inv_update_steps", inverses, 1, _MANY),
            checks.positive("damping", damping),
            checks.real("factor_decay", decay, below=math.nextafter(1, 2)),
            None if clip is None else checks.positive("kl_clip", clip),
            checks.real("lr", lr),
        )


@dataclasses.dataclass(frozen=True)
class Options:
    ranks: int
    convention: str
    compute_method: str
    loss_reduction: str
    accumulation_steps: int
    diag_blocks: int
    diag_warmup: int
    max_factor_size: int
    factor_dtype: torch.dtype | None
    inv_dtype: torch.dtype
    compute_eigenvalue_outer_product: bool
    reduce_factors: str
    local_factors: bool
    grad_worker_fraction: float | DistributedStrategy
    assignment_strategy: str
    colocate_factors: bool
    replicate_below: int
    allreduce_bucket_cap_mb: float
    half_transfers: bool
    sparse_threshold: float

    def __post_init__(self) -> None:
        checks.choice("convention", self.convention, CONVENTIONS)
        checks.choice("compute_method", self.compute_method, METHODS)
        checks.choice("loss_reduction", self.loss_reduction, ("mean", "undivided_mean", "sum"))
        checks.choice("reduce_factors", self.reduce_factors, ("deferred", "overlapped"))
        checks.choice("assignment_strategy", self.assignment_strategy, tuple(placement.STRATEGIES))
        for name in "accumulation_steps", "diag_blocks", "max_factor_size":
            checks.integer(name, getattr(self, name), 1, _MANY)
        for name in "diag_warmup", "replicate_below":
            checks.integer(name, getattr(self, name), 0, _MANY)
        for name in "allreduce_bucket_cap_mb", "sparse_threshold":
            checks.real(name, getattr(self, name))
        for name in "local_factors", "colocate_factors", "half_transfers":
            checks.flag(name, getattr(self, name))
        for name, dtype in ("factor_dtype", self.factor_dtype), ("inv_dtype", self.inv_dtype):
            if dtype not in (torch.float32, torch.float64) and (dtype or name == "inv_dtype"):
                raise ValueError(
                    f"{name} must be torch.float32 or torch.float64, not {dtype}; "
                    "half_transfers=True sends 16 bits"
                )
        if self.sparse_threshold and self.compute_method == "eigen":
            raise ValueError("sparse_threshold thins inverses; choose an inverse compute_method")
        if not self.workers or self.ranks % self.workers:
            raise ValueError(
                f"grad_worker_fraction must be 1 over a divisor of the {self.ranks} ranks, "
                f"not {self.grad_worker_fraction}"
            )

    @property
    def workers(self) -> int:
        """How many ranks hold each decomposition, or 0 if that is no whole number."""
        fraction = self.grad_worker_fraction
        if self.local_factors or self.ranks == 1 or fraction is DistributedStrategy.MEM_OPT:
            return 1
        if isinstance(fraction, DistributedStrategy):
            fraction = 1 if fraction is DistributedStrategy.COMM_OPT else 0.5
        workers = checks.density("grad_worker_fraction", fraction) * self.ranks
        return round(workers) if math.isclose(workers, round(workers)) else 0

    @property
    def pooling_ranks(self) -> int:
        """How many ranks' rows make up a factor."""
        return 1 if self.local_factors else self.ranks
