"""What each rank runs in the test of packages used together."""

from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel

import comm_compressors as cc
from kfac_dist import KFACPreconditioner
from micro_adam import AdamW8bit, Lion8bit, MicroAdam
from support.data import assert_same, through_a_file
from support.distributed_cases import assert_same_on_all_ranks, own_batches
from support.optimizers import loss_of, make_model


def compressed(kind, compressor):
    model = DistributedDataParallel(make_model())
    return model, kind(model.parameters()), cc.compress_ddp(model, compressor)


def preconditioned(compressor=None):
    model = DistributedDataParallel(make_model())
    optimizer = AdamW8bit(model.parameters(), 1e-2)
    kfac = KFACPreconditioner(model, optimizer=optimizer, factor_update_steps=1, inv_update_steps=7)
    return model, optimizer, kfac, *([cc.compress_ddp(model, compressor)] if compressor else [])


def gossiping():
    model = make_model()
    inner = AdamW8bit(model.parameters(), 1e-2)
    return model, cc.Choco(inner, compressor=cc.Sign(), topology="ring")


JOBS = [
    partial(compressed, partial(MicroAdam, lr=1e-2, k_init=0.05), cc.Sign()),
    partial(compressed, partial(AdamW8bit, lr=1e-2), cc.TopK(0.1)),
    partial(compressed, partial(Lion8bit, lr=3e-3), cc.LowRank(2)),
    preconditioned,
    partial(preconditioned, cc.Half()),
    gossiping,
]


def _train(job, start, stop):
    model, optimizer, *others = job
    preconditioners = [each for each in others if isinstance(each, KFACPreconditioner)]
    for batch in own_batches(start, stop):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for each in *preconditioners, optimizer:
            each.step()
    for each in preconditioners:
        each.consolidate_state_dict()


@torch.no_grad()
def _held_out_loss(model):
    return sum(loss_of(model, -batch).item() for batch in range(1, 5))


def they_train_and_resume_exactly():
    for make in JOBS:
        job, resumed = make(), make()
        first = _held_out_loss(job[0])
        _train(job, 0, 30)
        for theirs, ours in zip(job, resumed, strict=True):
            ours.load_state_dict(through_a_file(theirs.state_dict()))
        for each in job, resumed:
            _train(each, 30, 80)
        assert_same(resumed[0].state_dict(), job[0].state_dict())
        assert _held_out_loss(job[0]) < 0.5 * first, make
        if make is not gossiping:
            assert_same_on_all_ranks(job[0].state_dict())
