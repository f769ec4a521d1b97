import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from micro_adam import MicroAdam
from support.data import assert_same, reference

CASES = ["bf16", "f32_weights", "alpha", "alpha_minus2"]


def replay(case, device):
    path = Path(__file__).parent / "vectors" / f"micro_adam_{case}.safetensors"
    with safe_open(path, "pt") as file:
        hyper = json.loads(file.metadata()["hyper"])
        data = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    steps, count = hyper.pop("steps"), hyper.pop("params")
    weights = [torch.nn.Parameter(data[f"p{i}.init"].to(device, copy=True)) for i in range(count)]
    optimizer = MicroAdam(weights, stochastic_rounding=False, **hyper)
    settings = optimizer.read_settings(optimizer.param_groups[0])
    for step in range(steps):
        for i, weight in enumerate(weights):
            weight.grad_dtype = torch.bfloat16
            weight.grad = data[f"p{i}.grad"][step].to(device)
        optimizer.step()
        for i, weight in enumerate(weights):
            state = optimizer.state[weight]
            window, row = settings.window(state, weight.numel()), step % settings.m
            assert_same(window.positions()[row].int(), data[f"p{i}.index"][step])
            assert_same(window.row_values()[row], data[f"p{i}.value"][step])
            for part in ("codes", "lo", "hi"):
                assert_same(state[f"error_{part}"], data[f"p{i}.{part}"][step])
            expected = data[f"p{i}.weight"][step].double()
            moved = (expected - data[f"p{i}.init"].double()).norm()
            assert (weight.detach().cpu().double() - expected).norm() <= 1e-5 * moved


@pytest.mark.parametrize("case", CASES)
def test_kernels_replay_the_authors_steps(device, case):
    replay(case, device)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_replays_the_authors_steps(case):
    with reference():
        replay(case, "cpu")
