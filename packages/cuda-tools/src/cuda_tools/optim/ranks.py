"""The ranks of a process group, or one process without `torch.distributed`."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from cuda_tools.optim import checkpoint


class Ranks:
    """Blocking collectives that do nothing when there is one rank.

    Args:
        group: All ranks, by default.
        alone: Just this process, even if there are others.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.group = group
        self.size = dist.get_world_size(group) if joined else 1
        self.rank = dist.get_rank(group) if joined else 0
        if self.rank < 0:
            raise ValueError("this rank is not in process_group")

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Give all ranks one's values in place, whatever the strides."""
        if self.size > 1:
            values = tensor.contiguous()
            dist.broadcast(values, group=self.group, group_src=source)
            tensor.copy_(values)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's picklable value."""
        gathered = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, value, self.group)
        return gathered

    def require_agreement(self, settings: Mapping[str, Any]) -> None:
        """Raise on all ranks, naming the difference, unless their settings are equal."""
        for rank, theirs in enumerate(self.gather(settings)):
            what = f"configuration on rank {rank}"
            checkpoint.require_same(what, theirs, settings, "All ranks must agree.")
