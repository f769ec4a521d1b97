"""Runs recorded from the published implementations replay."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import cuda_tools
from sparse_mfac import DenseMFAC, InverseFisher, SparseMFAC
from support.data import assert_same, distance


def read(name, device):
    with safe_open(Path(__file__).parent / f"vectors/mfac_{name}.safetensors", "pt") as file:
        tensors = {key: tensor.to(device) for key, tensor in file.get_tensors().items()}
        return json.loads(file.metadata()["hyper"]), tensors


def replay(hyper, data, make, tolerance, penalty=0):
    """Yield the optimizer's first state after each step."""
    sizes = [math.prod(shape) for shape in hyper["shapes"]]
    parts = zip(data["init"].split(sizes), hyper["shapes"], strict=True)
    weights = [torch.nn.Parameter(part.view(shape).clone()) for part, shape in parts]
    optimizer = make(weights)
    recorded = dict(zip(hyper["weight_at"], data["weight"], strict=True))
    for step, gradient in enumerate(data["grad"].float(), 1):
        for weight, part in zip(weights, gradient.split(sizes), strict=True):
            weight.grad = part.view(weight.shape) + penalty * weight.detach()
        optimizer.step()
        if step in recorded:
            moved = torch.nn.utils.parameters_to_vector(weights) - data["init"]
            assert distance(moved, recorded.pop(step) - data["init"]) < tolerance
        yield optimizer.state[weights[0]]
    assert not recorded


def test_products_in_float64(device):
    hyper, data = read("dense_f64", device)
    fisher = InverseFisher(len(data["x"]), hyper["m"], hyper["damp"], device=device)
    for gradient, update in zip(data["grad"].double(), data["update"], strict=True):
        assert distance(fisher.precondition(gradient), update) < 1e-10
    for route in ("solve_x", "solve_x_naive"):
        assert distance(fisher.solve(data["x"]), data[route]) < 1e-10


@pytest.mark.parametrize("name", ["dense_f32", "dense_momentum"])
def test_dense(device, name):
    hyper, data = read(name, device)
    lr, decay, momentum = hyper["lr"], hyper["weight_decay"], hyper.get("momentum", 0)

    def make(weights):
        options = {"momentum": momentum} if momentum else {"weight_decay": decay / lr}
        return DenseMFAC(weights, lr, damp=hyper["damp"], m=hyper["ngrads"], **options)

    states = list(replay(hyper, data, make, 1e-4, penalty=decay if momentum else 0))
    assert len(states) == hyper["steps"]


@pytest.mark.parametrize(("name", "tolerance"), [("sparse_f32", 1e-4), ("sparse_bf16", 3e-2)])
def test_sparse(device, name, tolerance):
    hyper, data = read(name, device)
    options = {k: v for k, v in hyper.items() if k not in ("shapes", "steps", "weight_at")}
    form = len(data["init"]), hyper["m"], hyper["k_init"], hyper["topk_block_size"]
    for step, state in enumerate(
        replay(hyper, data, lambda w: SparseMFAC(w, **options), tolerance)
    ):
        rows = cuda_tools.BlockSparseRows(state["window_offsets"], state["window_values"], *form)
        assert_same(rows.positions()[step % hyper["m"]], data["index"][step].long())
        assert_same(rows.row_values()[step % hyper["m"]], data["value"][step])
    assert_same(state["error"], data["error"])
