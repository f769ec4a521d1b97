"""What each rank runs in micro-adam's distributed tests."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import micro_adam as ma
from support.data import assert_same
from support.distributed_cases import assert_same_on_all_ranks, own_batches, sharded, shards, wholes
from support.optimizers import PER_PARAMETER, loss_of, make_model, random_gradients, train


def galore_on_shards_equals_one_process():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    types = "std", "reverse_std", "full"
    for proj_type, refresh, rotate in itertools.product(
        types, ("randomized", "svd"), (False, True)
    ):
        whole = [torch.nn.Parameter(torch.ones(s)) for s in ((41, 20), (9, 6, 3), (1, 7), (5,))]
        parts = [
            torch.nn.Parameter(distribute_tensor(w.detach().clone(), mesh, [Shard(0)]))
            for w in whole
        ]
        # A large eps keeps Adam from magnifying the round-off in an image's zeros.
        options = {"lr": 0.1, "eps": 1e-2, "rank": 3, "update_proj_gap": 3, "weight_decay": 0.1}
        options |= {"proj_type": proj_type, "refresh": refresh, "rotate_moments": rotate}
        optimizers = ma.GaLoreAdamW(whole, **options), ma.GaLoreAdamW(parts, **options)
        for step in range(7):
            random_gradients(whole, step)
            for weight, part in zip(whole, parts, strict=True):
                part.grad = distribute_tensor(weight.grad, mesh, [Shard(0)])
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(wholes(parts), whole, rtol=0, atol=1e-4)

    columns = torch.nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(1)]))
    with pytest.raises(ValueError, match="sharded once by rows"):
        ma.GaLoreAdamW([columns], rank=2)


def galore_shares_bases_among_replicas_alone():
    """Each rank draws other random vectors, as if its solver had other round-off."""
    for wrap, shared in (DistributedDataParallel, True), (lambda model: model, False):
        model = wrap(make_model())
        optimizer = ma.GaLoreAdamW(model.parameters(), rank=4, seed=dist.get_rank())
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            train(model, optimizer, own_batches(0, 2))
        assert broadcast.called == shared
        if shared:
            assert_same_on_all_ranks(model.state_dict())


def galore_under_zero_equals_galore_without():
    results = []
    for make in ma.GaLoreAdamW, partial(ZeroRedundancyOptimizer, optimizer_class=ma.GaLoreAdamW):
        model = DistributedDataParallel(make_model())
        train(model, make(model.parameters(), rank=4, refresh="svd"), own_batches(0, 3))
        results.append(model.state_dict())
    assert_same(*results)


def stepping_in_backward_equals_ordinary_steps():
    for name in "MicroAdam", "AdamW8bit", "GaLoreAdamW8bit":
        replicas, parts = [], []
        for inside in (False, True):
            replica = DistributedDataParallel(make_model())
            optimizer = PER_PARAMETER[name](replica.parameters())
            model, on_shards = sharded(name)
            if inside:
                ma.step_in_backward(optimizer), ma.step_in_backward(on_shards)
            for batch in own_batches(0, 6):
                with replica.no_sync():
                    loss_of(replica, batch + 100).backward()
                loss_of(replica, batch).backward()
                loss_of(model, batch).backward()
                for each in () if inside else (optimizer, on_shards):
                    each.step()
                    each.zero_grad()
            assert all(p.grad is None for p in (*replica.parameters(), *model.parameters()))
            replicas.append(replica.state_dict())
            parts.append(shards(model))
        assert_same(*replicas)
        assert_same(*parts)


class Recomputed(torch.nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def stepping_in_backward_waits_for_whichever_ddp_there_is():
    results = []
    for inside in False, True:
        model = torch.nn.Sequential(*make_model(), Recomputed(1, 5), Recomputed(5, 1))
        optimizer = ma.AdamW8bit(model.parameters())
        if inside:
            ma.step_in_backward(optimizer)
        train(model, optimizer, [0])
        wrappers = []
        for step in 1, 2:
            wrappers.append(replica := DistributedDataParallel(model))
            optimizer.zero_grad()
            with replica.no_sync():
                loss = loss_of(replica, 100 + dist.get_rank())
            loss.backward()
            assert model[0].weight.grad is not None
            loss = loss_of(replica, 10 * step + dist.get_rank())
            with torch.no_grad():
                loss_of(replica, 0)
            loss.backward()
            assert (model[0].weight.grad is None) == inside
            optimizer.step()
        results.append(model.state_dict())
    assert_same(*results)


def sharded_adamw_can_be_taken_over():
    (model, _), (twin, _) = sharded("AdamW8bit", torch.float32), sharded("AdamW8bit", torch.float32)
    theirs = torch.optim.AdamW(twin.parameters())
    train(twin, theirs, own_batches(0, 3))
    model.load_state_dict(twin.state_dict())
    ours = ma.AdamW8bit(model.parameters(), state_bits=32)
    ours.load_state_dict(theirs.state_dict())
    train(twin, theirs, own_batches(3, 6))
    train(model, ours, own_batches(3, 6))
    torch.testing.assert_close(shards(model), shards(twin))
