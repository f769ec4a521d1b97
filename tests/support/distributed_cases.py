"""What each rank runs in the distributed contract tests."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

import cuda_tools
from support.data import assert_same
from support.optimizers import OPTIMIZERS, loss_of, make_model, train


def own_batches(start, stop):
    return [step * dist.get_world_size() + dist.get_rank() for step in range(start, stop)]


def assert_same_on_all_ranks(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    assert_same(gathered[1:], gathered[:-1])


def wholes(tensors):
    """Gather DTensors that are sharded by rows. On gloo, `full_tensor` can corrupt the heap."""
    tensors = list(tensors)
    meshes = [t.device_mesh for t in tensors if isinstance(t, DTensor)]
    if not meshes:
        return tensors
    group = meshes[0].get_group(meshes[0].ndim - 1)
    everyones = [None] * group.size()
    own = [cuda_tools.sharding.local(t).detach().clone() for t in tensors]
    dist.all_gather_object(everyones, own, group)
    pieces = zip(tensors, *everyones, strict=True)
    return [torch.cat(rows) if isinstance(t, DTensor) else t for t, *rows in pieces]


def for_each_optimizer(case, *args):
    """Starting ranks takes seconds, so one start serves all optimizers."""
    for name in OPTIMIZERS:
        try:
            case(name, *args)
        except BaseException as error:
            raise AssertionError(f"{case.__name__} failed for {name}") from error


def ddp(name):
    for dtype in (torch.float32, torch.bfloat16):
        model = torch.nn.parallel.DistributedDataParallel(make_model(dtype))
        torch.manual_seed(dist.get_rank())
        torch.set_num_threads(1 + dist.get_rank())
        optimizer = OPTIMIZERS[name](model.parameters())
        first = loss_of(model.module, 0).item()
        assert train(model, optimizer, own_batches(0, 60)) < 0.5 * first
        assert_same_on_all_ranks(model.state_dict())


def sharded(name, dtype=torch.bfloat16, mesh=None):
    model = make_model(dtype)
    fully_shard(model, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, OPTIMIZERS[name](model.parameters())


def shards(model):
    return [weight.detach().to_local().clone() for weight in model.parameters()]


def fsdp_steps(name):
    """A rank's step is the ordinary step on its shards, and communicates nothing."""
    if "GaLore" in name or "MFAC" in name:  # these couple the shards, and have cases of their own
        return
    model, optimizer = sharded(name, torch.float32)
    plain = [torch.nn.Parameter(shard) for shard in shards(model)]
    assert (plain[-1].numel() == 0) == (dist.get_rank() == 1)
    twin = OPTIMIZERS[name](plain)
    for batch in own_batches(0, 8):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        # Each shard has random bits of its own, and a plain tensor has the first shard's.
        as_first = mock.patch.object(cuda_tools.sharding, "shard_index", return_value=0)
        with as_first, torch.profiler.profile() as profile:
            optimizer.step()
        assert not [event.name for event in profile.events() if "c10d" in event.name]
        for copied, weight in zip(plain, model.parameters(), strict=True):
            copied.grad = weight.grad.to_local()
        twin.step()
    assert_same(shards(model), plain)
    assert optimizer.memory_usage() == twin.memory_usage()

    # Tensor parallelism leaves replicated weights with partial gradients.
    mesh = next(model.parameters()).device_mesh
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.tensor([3.0 - 4 * dist.get_rank()]), mesh, [Partial()])
    OPTIMIZERS[name]([weight]).step()
    assert weight.to_local() < 0
    with pytest.raises(TypeError, match="DTensor"):
        cuda_tools.encode4(weight.grad)


def save(model, optimizer, folder):
    weights, state = dcp_state.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = dcp_state.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    dcp_state.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def fsdp_resume(name, folder, mesh_shape):
    folder /= name
    folder.mkdir(exist_ok=True)
    names = ("replicas", "shards")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    model, optimizer = sharded(name, mesh=mesh)
    train(model, optimizer, own_batches(0, 6))
    save(model, optimizer, folder / "dcp")
    torch.save(optimizer.state_dict(), folder / f"rank{dist.get_rank()}.pt")
    full = dcp_state.StateDictOptions(full_state_dict=True)
    gathered = copy.deepcopy(dcp_state.get_optimizer_state_dict(model, optimizer, options=full))
    weights = copy.deepcopy(model.state_dict())
    train(model, optimizer, own_batches(6, 10))

    def from_file(rank):
        return torch.load(folder / f"rank{rank}.pt", weights_only=True)

    for restore in (
        lambda m, o: load(m, o, folder / "dcp"),
        lambda m, o: o.load_state_dict(from_file(dist.get_rank())),
        lambda m, o: dcp_state.set_optimizer_state_dict(m, o, gathered, options=full),
    ):
        resumed_model, resumed = sharded(name, mesh=mesh)
        resumed_model.load_state_dict(weights)
        restore(resumed_model, resumed)
        train(resumed_model, resumed, own_batches(6, 10))
        assert_same(shards(resumed_model), shards(model))
    assert_same_on_all_ranks(wholes(model.parameters()))

    with pytest.raises(cuda_tools.CheckpointError, match="but this rank holds shard"):
        optimizer.load_state_dict(from_file(dist.get_rank() ^ 1))
    whole = make_model(torch.bfloat16)
    with pytest.raises(cuda_tools.CheckpointError, match=r"shards0 is 2 there.*world size"):
        OPTIMIZERS[name](whole.parameters()).load_state_dict(from_file(dist.get_rank()))


def fsdp_load_at_another_size(name, folder):
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*optimizer\.state"):
        load(*sharded(name), folder / name / "dcp")
