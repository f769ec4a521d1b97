"""The optimizers that the contract suite covers, and a model to try them on."""

import copy
import functools

import pytest
import torch

import micro_adam
import sparse_mfac
from cuda_tools import CheckpointError
from support.data import assert_same

_LOW_RANK = {"rank": 8, "update_proj_gap": 4, "scale": 1.0}


def _preset(optimizer, **options):
    return functools.partial(optimizer, **{"lr": 1e-2, "weight_decay": 0.01, **options})


# Each entry takes parameters and keyword options, and trains the model below within 200 steps.
PER_PARAMETER = {
    "MicroAdam": _preset(micro_adam.MicroAdam, k_init=0.05, m=4),
    "AdamW8bit": _preset(micro_adam.AdamW8bit),
    "Adam8bit": _preset(micro_adam.Adam8bit, amsgrad=True),
    "SGD8bit": _preset(micro_adam.SGD8bit, momentum=0.9),
    "RMSprop8bit": _preset(micro_adam.RMSprop8bit, lr=1e-3, momentum=0.5, centered=True),
    "Adagrad8bit": _preset(micro_adam.Adagrad8bit, lr=0.03),
    "Lion8bit": _preset(micro_adam.Lion8bit, lr=1e-3),
    "GaLoreAdamW": _preset(micro_adam.GaLoreAdamW, **_LOW_RANK),
    "GaLoreAdamW8bit": _preset(
        micro_adam.GaLoreAdamW8bit, proj_type="left", min_8bit_size=256, **_LOW_RANK
    ),
    "GaLoreLion8bit": _preset(
        micro_adam.GaLore,
        inner=micro_adam.Lion8bit,
        proj_type="full",
        rotate_moments=True,
        min_8bit_size=64,
        **_LOW_RANK,
    ),
}
OPTIMIZERS = PER_PARAMETER | {
    "DenseMFAC": _preset(sparse_mfac.DenseMFAC, lr=0.05, m=8, damp=0.1, use_bf16=True),
    "SparseMFAC": _preset(sparse_mfac.SparseMFAC, lr=0.05, m=8, damp=0.1, k_init=0.1, momentum=0.5),
}


def make_model(dtype=torch.float32, device="cpu"):
    """Its sizes are odd, and its last layer leaves one of two ranks an empty shard."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(67, 131), torch.nn.Tanh(), torch.nn.Linear(131, 1)
    return torch.nn.Sequential(*layers).to(device, dtype)


def loss_of(model, step):
    weight = next(model.parameters())
    x = torch.randn(32, 67, generator=torch.Generator().manual_seed(step))
    x = x.to(weight.device, weight.dtype)
    return (model(x) - x[:, :3].sum(1, keepdim=True)).float().square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
    return loss.item()


def random_gradients(parameters, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)


def step_all(optimizers, steps):
    for step in steps:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                random_gradients(group["params"], step)
            optimizer.step()


def snapshot(optimizer):
    """Copy everything that a step may change."""
    weights = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return {"weights": weights, "saved": copy.deepcopy(optimizer.state_dict())}


def assert_same_snapshot(actual, expected):
    assert_same(actual["weights"], expected["weights"])
    assert_same(actual["saved"]["state"], expected["saved"]["state"])
    assert actual["saved"]["param_groups"] == expected["saved"]["param_groups"]


def assert_refused(optimizer, checkpoint, message):
    before = snapshot(optimizer)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same_snapshot(snapshot(optimizer), before)
