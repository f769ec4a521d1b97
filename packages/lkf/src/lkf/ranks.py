"""The ranks that share a filter."""

import dataclasses

import torch
import torch.distributed as dist


@dataclasses.dataclass(frozen=True)
class Ranks:
    group: "dist.ProcessGroup | None"
    count: int
    own: int

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> "Ranks":
        if not (dist.is_available() and dist.is_initialized()):
            return cls(None, 1, 0)
        return cls(group, dist.get_world_size(group), dist.get_rank(group))

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        if self.count > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor
