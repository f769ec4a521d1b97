"""A small model under K-FAC, in one process."""

import torch

from kfac_dist import KFACPreconditioner
from support.kfac_cases import gradients_of
from support.optimizers import loss_of, make_model

EVERY_STEP = {"factor_update_steps": 1, "inv_update_steps": 1, "factor_decay": 0.5}


def preconditioned(dtype=torch.float32, device="cpu", **options):
    model = make_model(dtype, device)
    return model, KFACPreconditioner(model, **EVERY_STEP | options)


def factors(kfac):
    layers = kfac.state_dict()["layers"].values()
    return torch.cat([layer[name].flatten() for layer in layers for name in "AG"])


def stepped(model, kfac, steps):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        kfac.step()
    return gradients_of(model)
