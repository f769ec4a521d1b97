"""A parameter group of GaLore, and one of its matrices in a step."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from cuda_tools import Item, RuleSettings, rules, sharding
from micro_adam.galore.projection import Projection
from micro_adam.galore.rows import Rows
from micro_adam.rule_group import RuleGroup


@dataclasses.dataclass(frozen=True)
class GaLoreGroup:
    inner: RuleGroup
    rank: int | None
    update_proj_gap: int
    scale: float
    proj_type: str
    refresh: str
    rotate_moments: bool

    def projection(self, parameter: torch.Tensor) -> Projection | None:
        if self.rank is None or parameter.ndim < 2 or parameter.numel() == 0:
            return None
        return Projection.of(parameter.shape, self.rank, self.proj_type)

    @functools.cached_property
    def moving(self) -> RuleSettings:
        """The step of a weight along a back-projected change."""
        decay = 1 - self.inner.lr * self.inner.weight_decay
        return self.inner.step._replace(
            rule=rules.Descent(), lr=-self.scale * decay, decay=decay, penalty=0
        )

    @functools.cached_property
    def returning(self) -> RuleSettings:
        """The same, for a buffer that gets the change."""
        return self.inner.change_only._replace(rule=rules.Descent(), lr=-self.scale)


class Matrix(NamedTuple):
    settings: GaLoreGroup
    projection: Projection
    parameter: torch.Tensor
    rows: Rows
    item: Item

    @property
    def number(self) -> int:
        """Its stream, less what differs between shards."""
        return self.item[3] % (1 << sharding.SHARD_STREAM_SHIFT)
