"""A small potential, and what each rank runs in LKF's tests."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector

from lkf import KFOptimizerWrapper, LKFOptimizer
from support.data import assert_same, distance
from support.distributed_cases import assert_same_on_all_ranks
from support.optimizers import random_gradients

SHAPES = [(4, 3), (4,), (4,), (1,), (3, 4)]


class Potential(torch.nn.Module):
    def __init__(self, values=None, device="cpu"):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        values = values or [torch.randn(s, generator=generator).double() for s in SHAPES]
        self.tensors = torch.nn.ParameterList(value.to(device, copy=True) for value in values)

    def forward(self, coord, atype, skip_loss):
        weight, bias, v, offset, back = self.tensors
        x = coord.clone().requires_grad_()
        z = torch.tanh(x @ weight.T + bias)
        energy = (z @ v + offset).sum(1, keepdim=True)
        force = -torch.autograd.grad(energy.sum(), x, create_graph=True)[0]
        virial = (force.mT @ x).flatten(1)
        outputs = {"energy": energy, "force": force, "virial": virial}
        return outputs | {"updated_coord": x + z @ back.T}, None, None


def inputs_for(coord):
    return {"coord": coord, "atype": coord.new_zeros(coord.shape[:2], dtype=torch.int64)}


def frames(seed, device="cpu"):
    """Return inputs, energies and forces."""
    coord = torch.randn(3, 7, 3, generator=torch.Generator().manual_seed(seed)).double().to(device)
    return inputs_for(coord), coord.cos().sum((1, 2)) / 10, coord.sin() / 10


def steps(optimizer, numbers):
    for step in numbers:
        random_gradients(optimizer.weights, step)
        optimizer.step(0.5 - step % 3)


def pair(block_size):
    """Return a filter on all ranks, and one on this rank alone."""
    alone, _ = dist.new_subgroups(1)
    return [
        LKFOptimizer(Potential().parameters(), block_size=block_size, process_group=group)
        for group in (None, alone)
    ]


def assert_alike(shared, single):
    assert distance(*(parameters_to_vector(o.weights) for o in (shared, single))) < 1e-12
    assert_same_on_all_ranks(shared.weights)


def equals_one_process(block_size):
    shared, single = pair(block_size)
    for optimizer in shared, single:
        steps(optimizer, range(40))
    assert_alike(shared, single)
    held = torch.tensor(shared.memory_usage()["covariance"])
    dist.all_reduce(held)
    assert held == single.memory_usage()["covariance"]

    x = torch.randn(1 + dist.get_rank(), 3).double()
    assert distance(*(o.uncertainty(x @ o.weights[0].T) for o in (shared, single))) < 1e-12

    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        shared.state_dict()
    shared.consolidate_state_dict(to=1)
    if dist.get_rank() == 1:
        shared.consolidate_state_dict(to=1)
        torch.testing.assert_close(shared.covariance(), single.covariance(), rtol=0, atol=1e-12)
    else:
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            shared.state_dict()
    shared.consolidate_state_dict()
    kept = shared.state_dict()["state"]
    as_it_was = copy.deepcopy(kept)
    steps(shared, [0])
    assert_same(kept, as_it_was)
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        shared.state_dict()


def ranks_average_their_measurements():
    shared, single = pair(8)
    own, count = dist.get_rank(), dist.get_world_size()
    for optimizer, scale in (shared, own + 1), (single, (count + 1) / 2):
        random_gradients(optimizer.weights)
        for weight in optimizer.weights:
            weight.grad *= scale
        optimizer.step(scale)
    assert_alike(shared, single)
    before = parameters_to_vector(shared.weights)
    with pytest.warns(RuntimeWarning, match="1 updates were skipped"):
        shared.step(float("nan") if own == 0 else 1.0)
    assert_same(parameters_to_vector(shared.weights), before)
    with pytest.raises(ValueError, match="one rank"):
        KFOptimizerWrapper(Potential(), single, 2, 1, is_distributed=True)


def the_wrapper_works_with_and_without_ddp():
    results = []
    for wrap in False, True:
        model = Potential()
        if wrap:
            model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        wrapper = KFOptimizerWrapper(
            model, LKFOptimizer(model.parameters(), block_size=8), 4, 2, True
        )
        for step in range(3):
            inputs, energy, force = frames(10 * step + dist.get_rank())
            wrapper.update_energy(inputs, energy)
            wrapper.update_force(inputs, force)
        results.append(wrapper.optimizer)
    assert_alike(*results)


def ranks_start_alike():
    weight = torch.nn.Parameter(torch.full((5,), float(dist.get_rank())))
    with pytest.raises(ValueError, match="kalman_lambda is"):
        steps(LKFOptimizer([weight], kalman_lambda=1 / (1 + dist.get_rank())), [0])
    steps(LKFOptimizer([weight], seed=dist.get_rank()), [0])
    assert_same_on_all_ranks([weight])


def shared_cases(folder):
    ranks_start_alike()
    for block_size in 8, 100:
        equals_one_process(block_size)
    ranks_average_their_measurements()
    the_wrapper_works_with_and_without_ddp()
    layer = fully_shard(
        torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    )
    with pytest.raises(ValueError, match="FSDP2"):
        LKFOptimizer(layer.parameters())
    go_on(folder)


def go_on(folder):
    """Load the checkpoint that some other number of ranks left, take steps, and leave another."""
    model, path = Potential(), folder / "filter.pt"
    optimizer = LKFOptimizer(model.parameters(), block_size=8)
    if path.exists():
        weights, saved = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(saved)
    steps(optimizer, range(optimizer.updates, optimizer.updates + 21))
    optimizer.consolidate_state_dict()
    saved = model.state_dict(), optimizer.state_dict()
    if optimizer.ranks.rank == 0:
        torch.save(saved, path)
    return optimizer
