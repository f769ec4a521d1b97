"""Where the rows of a weight matrix live: in one process, replicated, or sharded over ranks."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from cuda_tools import sharding


def check_projectable(parameter: torch.Tensor) -> None:
    """Raise if a parameter is sharded in a way that GaLore cannot follow."""
    if hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened"):
        raise ValueError("GaLore cannot project FSDP1's flat shards; use FSDP2 (fully_shard)")
    dims = [split.tensor_dim for split in sharding.splits(parameter)]
    if parameter.ndim > 1 and dims not in ([], [0]):
        raise ValueError(
            "GaLore projects matrices that are whole or sharded once by rows, as FSDP2 does, but "
            f"this one is split along the dimensions {dims}; set rank=None for it"
        )


@dataclasses.dataclass(frozen=True)
class Rows:
    """This rank holds the rows `local` of `total`, and the ranks of `group` the others."""

    local: slice
    total: int
    group: dist.ProcessGroup | None

    @classmethod
    def of(cls, parameter: Any) -> "Rows":
        total = parameter.shape[0]
        for split in sharding.splits(parameter):
            share = -(-total // split.count)
            local = slice(min(split.index * share, total), min((split.index + 1) * share, total))
            return cls(local, total, parameter.device_mesh.get_group(split.mesh_dim))
        return cls(slice(0, total), total, None)

    def summed(self, part: torch.Tensor) -> torch.Tensor:
        """Add up a contiguous tensor over the shards, in place."""
        if self.group is not None:
            dist.all_reduce(part, group=self.group)
        return part

    def gathered(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the whole of a matrix whose rows are shared out like the weight's."""
        if self.group is None:
            return rows
        whole = rows.new_zeros(self.total, rows.shape[1])
        whole[self.local] = rows
        return self.summed(whole)
