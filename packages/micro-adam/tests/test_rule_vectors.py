"""Replays of bitsandbytes' and galore-torch's recorded steps."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import cuda_tools
import micro_adam
from micro_adam import importing


def load(name):
    with safe_open(Path(__file__).parent / "vectors" / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["cases"])


BLOCKWISE, BLOCKWISE_CASES = load("blockwise")
GALORE, GALORE_CASES = load("galore")


def assert_near(actual, expected, tolerance=1e-5):
    assert (actual.detach().cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def bitsandbytes_checkpoint(data, case, step, shape):
    """What bitsandbytes had saved after `step` steps."""
    state = {"step": step}
    for number in (1, 2):
        if step and f"{case}.code{number}" in data:
            state[f"state{number}"] = data[f"{case}.code{number}"][step - 1].view(shape)
            state[f"absmax{number}"] = data[f"{case}.scale{number}"][step - 1]
    return {"state": {0: state} if step else {}, "param_groups": [{"params": [0]}]}


@pytest.mark.parametrize("kind", ["signed", "unsigned"])
def test_the_dynamic_code(kind):
    data, _ = load("codec")
    table, scales = importing.dynamic_code(signed=kind == "signed"), data[f"{kind}.scale"]
    torch.testing.assert_close(table, data[f"{kind}.map"], rtol=1e-6, atol=0)
    for encoding in ("nearest", "grid"):
        codes = data[f"{kind}.{encoding}"]
        expected = data[f"{kind}.map"][codes.long()] * scales.repeat_interleave(256)
        torch.testing.assert_close(importing.decode_dynamic(codes, scales, table), expected)


@pytest.mark.parametrize("case", BLOCKWISE_CASES)
def test_bitsandbytes_steps(device, case):
    options = dict(BLOCKWISE_CASES[case])
    make, dtype = getattr(micro_adam, options.pop("cls")), getattr(torch, options.pop("dtype"))
    del options["rule"]
    weight = torch.nn.Parameter(BLOCKWISE["p0"].to(device, dtype, copy=True))
    optimizer = make([weight], state_bits=32, stochastic_rounding=False, **options)
    stored = BLOCKWISE.get(f"{case}.p")
    for step, gradient in enumerate(BLOCKWISE["grad"]):
        if stored is not None and step:
            weight.data.copy_(stored[step - 1])
            optimizer.load_state_dict(bitsandbytes_checkpoint(BLOCKWISE, case, step, weight.shape))
        weight.grad = gradient.to(device, dtype)
        optimizer.step()
        if dtype == torch.bfloat16:
            assert (
                weight.cpu().view(torch.int16) - stored[step].view(torch.int16)
            ).abs().max() <= 1
        elif stored is not None:
            assert_near(weight, stored[step])
    if stored is None:
        assert_near(weight, BLOCKWISE[f"{case}.p_final"])


@pytest.mark.parametrize("case", GALORE_CASES)
def test_galore_torch_steps(device, case):
    options = dict(GALORE_CASES[case])
    source, rates = options.pop("input"), options.pop("lrs")
    weight = torch.nn.Parameter(GALORE[f"{source}.w0"].to(device, copy=True))
    optimizer = micro_adam.GaLoreAdamW([weight], refresh="svd", **options)
    keys = {"left": f"{case}.P", "right": f"{case}.Q"}
    recorded = {side: GALORE[key] for side, key in keys.items() if key in GALORE}
    for step, rate in enumerate(rates):
        refresh, since = divmod(step, options["update_proj_gap"])
        if recorded and since == 0 and case != "one_basis":
            optimizer.set_bases(
                weight, **{side: bases[refresh] for side, bases in recorded.items()}
            )
        optimizer.param_groups[0]["lr"] = rate
        weight.grad = GALORE[f"{source}.grad"][step].to(device)
        optimizer.step()
        assert_near(weight, GALORE[f"{case}.w"][step], 1e-3 if case == "full" else 1e-5)
    second = cuda_tools.read_rule_state(optimizer.state[weight], "exp_avg_sq")
    assert_near(second, GALORE[f"{case}.v"].flatten())
    if case != "one_basis":
        assert_near(optimizer.state[weight]["exp_avg"], GALORE[f"{case}.m"].flatten())


def test_returned_updates_and_their_back_projection(device):
    data, cases = load("updates8")
    options = dict(cases["c"])
    projection = {name: options.pop(name) for name in ("rank", "scale")}
    image = torch.nn.Parameter(torch.ones(40, 8, device=device))
    weight = torch.nn.Parameter(torch.ones(40, 14, device=device))
    inner = micro_adam.AdamW8bit([image], state_bits=32, **options)
    outer = micro_adam.GaLoreAdamW8bit([weight], state_bits=32, **options, **projection)
    outer.set_bases(weight, right=data["c.Q"])
    for step, gradient in enumerate(data["grad"]):
        inner.load_state_dict(bitsandbytes_checkpoint(data, "c", step, image.shape))
        for name in ("exp_avg", "exp_avg_sq") if step else ():
            cuda_tools.write_rule_state(outer.state[weight], name, inner.state[image][name])
        image.grad, weight.grad = (gradient @ data["c.Q"]).to(device), gradient.to(device)
        update, delta = torch.empty_like(image), torch.empty_like(weight)
        inner.step(return_updates={image: update})
        outer.step(return_updates={weight: delta})
        assert_near(update, data["c.update"][step])
        assert_near(delta, data["c.delta"][step])
