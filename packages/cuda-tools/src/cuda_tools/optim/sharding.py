"""DTensor parameters, as FSDP2 and tensor parallelism make them. State follows the local shard."""

import dataclasses
import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_HEADER_BYTES = 8

SHARD_STREAM_SHIFT = 32
"""An item's stream is its parameter's number, with the shard's number from this bit on."""


def is_distributed(tensor: Any) -> bool:
    # Asking isinstance would import torch.distributed.tensor, which single processes do not need.
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """Return the part of a tensor that this rank holds."""
    part: torch.Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def local_gradient(parameter: Any) -> torch.Tensor:
    """Return the part of a DTensor's gradient that matches its local shard."""
    gradient = parameter.grad
    if gradient.placements != parameter.placements:  # tensor parallelism leaves partial sums
        gradient = gradient.redistribute(placements=parameter.placements)
    part = local(gradient)
    return part.wait() if hasattr(part, "wait") else part


def refuse_flat_shard(owner: str, parameter: torch.Tensor) -> None:
    """For methods that couple parameters: the first FSDP's shards look like whole tensors."""
    if getattr(parameter, "_fsdp_flattened", False):
        raise ValueError(
            f"{owner} cannot work on the shards of FullyShardedDataParallel, which do not say "
            "how they are split"
        )


def require_whole(owner: str, parameter: torch.Tensor, remedy: str = "use DDP") -> None:
    """For methods that work under no sharding."""
    refuse_flat_shard(owner, parameter)
    if is_distributed(parameter):
        raise ValueError(
            f"{owner} needs whole weights, not the DTensors of FSDP2 or tensor parallelism; "
            + remedy
        )


def step_operands(parameter: torch.Tensor, number: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Return the local weight and gradient of a parameter about to be updated, and its stream."""
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse:
        raise RuntimeError("this optimizer needs dense gradients; give embeddings sparse=False")
    if type(parameter) is torch.nn.Parameter or not is_distributed(parameter):
        return parameter, gradient, number
    torch.autograd.graph.increment_version(parameter)
    stream = number + (shard_index(parameter) << SHARD_STREAM_SHIFT)
    return local(parameter), local_gradient(parameter), stream


@dataclasses.dataclass(frozen=True)
class Split:
    """One mesh dimension along which a parameter is cut."""

    mesh_dim: int
    tensor_dim: int
    count: int
    index: int


def splits(parameter: Any) -> list[Split]:
    if not is_distributed(parameter):
        return []
    mesh = parameter.device_mesh
    if any(placement.is_partial() for placement in parameter.placements):
        raise ValueError(
            "a parameter with a Partial placement cannot be optimized; redistribute it"
        )
    coordinate = mesh.get_coordinate() or [0] * mesh.ndim
    return [
        Split(mesh_dim, placement.dim, mesh.size(mesh_dim), coordinate[mesh_dim])
        for mesh_dim, placement in enumerate(parameter.placements)
        if not placement.is_replicate() and mesh.size(mesh_dim) > 1
    ]


def shard_index(parameter: torch.Tensor) -> int:
    """Number the distinct shards of a parameter. Replicas of a shard get the same number."""
    index = 0
    for split in splits(parameter):
        index = index * split.count + split.index
    return index


def largest_shard(parameter: torch.Tensor) -> list[int]:
    """Return the shape of the largest shard on any rank."""
    shape = list(parameter.shape)
    for split in splits(parameter):
        shape[split.tensor_dim] = -(-shape[split.tensor_dim] // split.count)
    return shape


def layout(parameter: torch.Tensor) -> dict[str, int]:
    """Describe a parameter's shape and sharding, the same on every rank."""
    described = {"ndim": parameter.ndim} | {f"size{d}": n for d, n in enumerate(parameter.shape)}
    for number, split in enumerate(splits(parameter)):
        described |= {f"shards{number}": split.count, f"sharded_dim{number}": split.tensor_dim}
    return described


def stack_shards(parameter: Any, tensor: torch.Tensor, capacity: int) -> torch.Tensor:
    """Return a DTensor with one row of bytes per shard: the shard's number, then `tensor`.

    Checkpoint tools take a plain tensor to be the same on all ranks and would keep only one. Rows
    are padded to `capacity` bytes so that no rank need ask another for its size, and are bytes
    because NCCL cannot gather 16-bit integers.
    """
    from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

    cuts = splits(parameter)
    row = tensor.new_zeros(_HEADER_BYTES + capacity, dtype=torch.uint8)
    row[:_HEADER_BYTES].view(torch.int64).fill_(shard_index(parameter))
    row[_HEADER_BYTES : _HEADER_BYTES + tensor.nbytes].view(tensor.dtype).copy_(tensor)
    placements: list[Placement] = [Replicate()] * parameter.device_mesh.ndim
    for number, split in enumerate(cuts):
        placements[split.mesh_dim] = Shard(number)
    return DTensor.from_local(row.view(*[1] * len(cuts), -1), parameter.device_mesh, placements)


def unstack_shard(
    parameter: torch.Tensor, stacked: Any, nbytes: int, dtype: torch.dtype
) -> torch.Tensor:
    """Return this rank's tensor from the result of `stack_shards`, or from its gathered form."""
    cuts = splits(parameter)
    row = local(stacked)
    if not is_distributed(stacked) and row.shape[:-1] == tuple(split.count for split in cuts):
        row = row[tuple(split.index for split in cuts)]
    if row.dtype != torch.uint8 or row.ndim == 0 or row.numel() != row.shape[-1]:
        raise ValueError(f"it is a {row.dtype} tensor of shape {list(row.shape)}, not one shard")
    if row.numel() < _HEADER_BYTES + nbytes:
        raise ValueError(f"it has {row.numel()} bytes, not the {_HEADER_BYTES + nbytes} needed")
    row = row.reshape(-1).clone()
    saved = int(row[:_HEADER_BYTES].view(torch.int64))
    if saved != shard_index(parameter):
        raise ValueError(f"it is shard {saved}, but this rank holds shard {shard_index(parameter)}")
    return row[_HEADER_BYTES : _HEADER_BYTES + nbytes].view(dtype)


def live_instances[Kind](kind: type[Kind]) -> list[Kind]:
    """Search the whole process, which takes a while, for objects that leave no other trace."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def find_ddp(
    parameters: Iterable[torch.Tensor], key: Callable[[object], int] = id
) -> dict[torch.Tensor, DistributedDataParallel]:
    """Return the DistributedDataParallel wrapper of each parameter that has one.

    DDP leaves no mark on parameters, and that a process group exists does not say that they are
    replicated over it. So this searches the live objects, which `DDPWatch` does only when it must.
    Of several wrappers, the greatest by `key` counts.
    """
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return {}
    wanted = set(parameters)
    return {
        parameter: wrapper
        for wrapper in sorted(live_instances(DistributedDataParallel), key=key)
        for name, parameter in wrapper.module.named_parameters()
        if parameter in wanted and name not in wrapper.parameters_to_ignore
    }
