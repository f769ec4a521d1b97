"""A short run of each method that communicates, on the device that the back end serves."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import comm_compressors as cc
import cuda_tools
from kfac_dist import KFACPreconditioner
from lkf import LKFOptimizer
from support.data import assert_same, through_a_file
from support.distributed_cases import assert_same_on_all_ranks, own_batches
from support.optimizers import OPTIMIZERS, loss_of, make_model

SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.5)


def replicated(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.01)


def in_fixed_buckets(model):
    """DDP's own sums of over two ranks depend on its buckets, which it reorders after one step."""
    return DistributedDataParallel(model, bucket_cap_mb=0.01, find_unused_parameters=True)


def sharded(model):
    mesh = init_device_mesh(model[0].weight.device.type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh)


def optimizing(wrap, make, model):
    model = wrap(model)
    return model, make(model.parameters())


def compressing(wrap, compressor, model, **options):
    model, optimizer = optimizing(wrap, SGD, model)
    compress = cc.compress_ddp if wrap is replicated else cc.compress_fsdp
    return model, optimizer, compress(model, compressor, min_size=100, **options)


def preconditioning(model, **options):
    model, optimizer = optimizing(in_fixed_buckets, SGD, model)
    intervals = {"factor_update_steps": 1, "inv_update_steps": 2, "damping": 0.1}
    return model, optimizer, KFACPreconditioner(model, optimizer=optimizer, **intervals, **options)


def centralized(kind, model, **options):
    return model, kind(model.parameters(), lr=2e-3, momentum=0.5, **options)


def gossiping(kind, model, **options):
    return model, kind(SGD(model.parameters()), topology="ring", **options)


def filtering(model):
    return model, LKFOptimizer(model.parameters(), block_size=300)


CODES = cc.Sign(), cc.TopK(0.1), cc.RandomK(0.3), cc.QSGD(8), cc.LowRank(2), cc.Half()
JOBS = {
    **{f"DDP, {code}": partial(compressing, replicated, code) for code in CODES},
    "DDP, two stages": partial(compressing, replicated, cc.Sign(), exchange="two_stage"),
    **{f"FSDP2, {code}": partial(compressing, sharded, code) for code in CODES[:2]},
    **{
        f"FSDP2, {name}": partial(optimizing, sharded, OPTIMIZERS[name])
        for name in ("MicroAdam", "AdamW8bit", "GaLoreAdamW", "DenseMFAC", "SparseMFAC")
    },
    "DDP, GaLoreAdamW": partial(optimizing, in_fixed_buckets, OPTIMIZERS["GaLoreAdamW"]),
    "DDP, K-FAC": preconditioning,
    "DDP, K-FAC, inverse": partial(preconditioning, compute_method="inverse", half_transfers=True),
    "DDP, K-FAC, overlapped": partial(preconditioning, reduce_factors="overlapped"),
    "LKF": filtering,
    "EFSignSGD": partial(centralized, cc.EFSignSGD),
    "SignSGD": partial(centralized, cc.SignSGD),
    "DGC": partial(centralized, cc.DGC, compressor=cc.TopK(0.1)),
    "gossip, DPSGD": partial(gossiping, cc.DPSGD),
    "gossip, Choco": partial(gossiping, cc.Choco, compressor=cc.Sign()),
    "gossip, DeepSqueeze": partial(gossiping, cc.DeepSqueeze, compressor=cc.TopK(0.3)),
    "gossip, DCD": partial(gossiping, cc.DCD, compressor=cc.QSGD(12)),
    "gossip, ECD": partial(gossiping, cc.ECD, compressor=cc.TopK(0.9)),
}


def _train(job, start, stop):
    model, optimizer, *others = job
    preconditioners = [each for each in others if isinstance(each, KFACPreconditioner)]
    for batch in own_batches(start, stop):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        if isinstance(optimizer, LKFOptimizer):
            optimizer.update(loss[None], torch.zeros_like(loss)[None])
            continue
        loss.backward()
        for each in *preconditioners, optimizer:
            each.step()
    for each in job:
        getattr(each, "consolidate_state_dict", tuple)()


def _own_weights(model):
    return torch.cat([cuda_tools.sharding.local(p).detach().flatten() for p in model.parameters()])


def _change_in(name, make):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    job, resumed = make(make_model(device=device)), make(make_model(device=device))
    first = _own_weights(job[0])
    _train(job, 0, 3)
    dcp_state.set_model_state_dict(resumed[0], dcp_state.get_model_state_dict(job[0]))
    for theirs, ours in zip(job[1:], resumed[1:], strict=True):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    for each in job, resumed:
        _train(each, 3, 6)
        getattr(each[1], "finish", tuple)()
    last = _own_weights(job[0])
    assert_same(_own_weights(resumed[0]), last)
    if not name.startswith(("FSDP2", "gossip")):
        assert_same_on_all_ranks(last.cpu())
    return last - first


def all_resume_exactly(file):
    """Save what each method did to the last rank's weights."""
    changes = {}
    for name, make in JOBS.items():
        try:
            changes[name] = _change_in(name, make)
        except Exception as error:
            raise AssertionError(f"{name} failed") from error
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(changes, file)
