"""What each rank runs in M-FAC's tests."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils import parameters_to_vector

import cuda_tools
from sparse_mfac import DenseMFAC, SparseMFAC
from support.data import distance
from support.distributed_cases import assert_same_on_all_ranks, wholes
from support.optimizers import loss_of, make_model, train

OPTIONS = {"lr": 0.02, "m": 6, "damp": 1e-6}


def whole(tensors):
    return parameters_to_vector(wholes(tensors))


def equals_one_process(make, partly):
    model, single = make_model(), make_model()
    start = whole(single.parameters())
    fully_shard(model[0] if partly else model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, twin = make(model.parameters()), make(single.parameters())
    train(model, optimizer, range(15))
    train(single, twin, range(15))
    assert distance(whole(model.parameters()) - start, whole(single.parameters()) - start) < 1e-4
    assert optimizer.memory_usage()["window"] < 0.52 * twin.memory_usage()["window"]


def sparse_rows_share_one_system():
    model = make_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = SparseMFAC(model.parameters(), **OPTIONS, k_init=0.05)
    train(model, optimizer, range(dist.get_rank(), 16, 2))
    loss_of(model, 0).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        optimizer.step()
    sent = [event for event in profile.events() if event.name.startswith("gloo:")]
    assert [(event.name, event.input_shapes) for event in sent] == [("gloo:all_reduce", [[6]])]

    state = optimizer.state[model[0].weight]
    rows = cuda_tools.BlockSparseRows(
        state["window_offsets"], state["window_values"], len(state["error"]), 6, 0.05, 4096
    )
    own = torch.zeros(6, rows.length).scatter_(1, rows.positions(), rows.row_values()).double()
    gram = own @ own.T
    dist.all_reduce(gram)
    assert distance(state["gram"], gram.flatten()) < 1e-14
    assert_same_on_all_ranks(state["factor"])


def flat_shards_are_refused():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match="FullyShardedDataParallel"):
            DenseMFAC(model.parameters())


def sharded_cases():
    for partly in (False, True):
        equals_one_process(lambda weights: DenseMFAC(weights, **OPTIONS), partly)
    equals_one_process(lambda weights: SparseMFAC(weights, **OPTIONS, k_init=1), partly=False)
    sparse_rows_share_one_system()
    flat_shards_are_refused()
