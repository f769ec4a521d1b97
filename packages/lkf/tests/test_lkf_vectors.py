"""Runs recorded from DeePMD-kit replay, and its checkpoints load."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from lkf import KFOptimizerWrapper, LKFOptimizer, layout
from support.lkf_cases import Potential, inputs_for
from support.optimizers import assert_refused


class Recording:
    def __init__(self, name, device="cpu"):
        with safe_open(Path(__file__).parent / f"vectors/{name}.safetensors", "pt") as file:
            self.data = {key: tensor.to(device) for key, tensor in file.get_tensors().items()}
            self.config = json.loads(file.metadata()["json"])
        self.tolerance = 1e-5 if self.config.get("dtype") == "float32" else 1e-11

    def each(self, prefix):
        count = len(self.config["blocks" if prefix == "P" else "shapes"])
        return [self.data[f"{prefix}.{number}"] for number in range(count)]

    def optimizer(self, weights=None):
        options = (self.config[key] for key in ("kalman_lambda", "kalman_nue", "block_size"))
        return LKFOptimizer(
            weights or [torch.nn.Parameter(w.clone()) for w in self.each("w0")], *options
        )

    def step(self, optimizer, update):
        for number, (weight, gradients) in enumerate(
            zip(optimizer.weights, self.each("grad"), strict=True)
        ):
            present = "has_grad" not in self.data or self.data["has_grad"][update, number]
            weight.grad = gradients[update] if present else None
        optimizer.set_grad_prefactor(self.data["prefactor"][update])
        optimizer.step(self.data["error"][update])

    def assert_near(self, actual, expected):
        actual, expected = (torch.cat([x.flatten() for x in some]) for some in (actual, expected))
        assert (actual - expected).abs().max() <= self.tolerance * expected.abs().max()


def test_blocks():
    cases = Recording("partition").config["cases"]
    assert cases
    for case in cases:
        assert layout.block_sizes(case["sizes"], case["block_size"]) == case["blocks"]
        entries = sum(size * (size + 1) // 2 for size in case["blocks"])
        assert layout.covariance_entries(case["sizes"], case["block_size"], 1) == entries


@pytest.mark.parametrize(
    "name", ["step_f32", "step_f64", "step_long", "step_one_block", "wrapper_denoise"]
)
def test_steps(device, name):
    recording = Recording(name, device)
    optimizer, updates = recording.optimizer(), range(len(recording.data["error"]))
    kept = recording.config.get("kept", updates)
    for update in updates:
        recording.step(optimizer, update)
        if update in kept:
            place = kept.index(update)
            recording.assert_near(optimizer.weights, [w[place] for w in recording.each("w")])
            if "lambda" in recording.data:
                forgetting = optimizer.state_dict()["state"][0]["scalars"][0]
                assert abs(forgetting - recording.data["lambda"][place]) < 1e-14
    recording.assert_near(optimizer.covariance(), recording.each("P"))


def test_energy_and_force(real_device):
    recording = Recording("wrapper_energy_force", real_device)
    data, model = recording.data, Potential(recording.each("w0"), real_device)
    optimizer = recording.optimizer(list(model.parameters()))

    def check_update(_, arguments, keywords):
        update = optimizer.updates - 1
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in optimizer.weights]
        recording.assert_near([arguments[1]], [data["error"][update]])
        recording.assert_near(gradients, [gradient[update] for gradient in recording.each("grad")])
        recording.assert_near(optimizer.weights, [w[update] for w in recording.each("w")])
        assert optimizer.param_groups[0]["grad_prefactor"] == data["prefactor"][update]

    optimizer.register_step_post_hook(check_update)
    for number, call in enumerate(recording.config["calls"]):
        wrapper, prefix = KFOptimizerWrapper(model, optimizer, 24, 6), f"call.{number}."
        arguments = inputs_for(data[prefix + "coord"]), data[prefix + "label"], call["p"]
        if call["op"] == "energy":
            energy = wrapper.update_energy(*arguments)
            returned = call["p"] * (arguments[1] - energy).sign() * energy
        else:
            energy, returned = wrapper.update_force(*arguments, atoms=data[prefix + "atoms"])
            recording.assert_near([energy], [data[prefix + "returned_energy"]])
        recording.assert_near([returned], [data[prefix + "returned"]])
    assert optimizer.updates == len(data["error"])
    recording.assert_near(optimizer.covariance(), recording.each("P"))


@pytest.mark.parametrize("name", ["step_f32", "step_long"])
def test_a_checkpoint_in_deepmds_layout_goes_on_alike(real_device, name):
    recording = Recording(name, real_device)
    config, whole = recording.config, recording.optimizer()
    for update in range(config["steps"]):
        recording.step(whole, update)
    state = {
        "kalman_lambda": recording.data["lambda"][-1].item(),
        "P": recording.each("P"),
        "weights_num": len(config["blocks"]),
        "params_packed_index": config["blocks"],
    }
    group = {key: config[key] for key in ("kalman_nue", "block_size")}
    group |= {"lr": 0.1, "params": list(range(len(config["shapes"])))}
    resumed = recording.optimizer([torch.nn.Parameter(w[-1].clone()) for w in recording.each("w")])
    resumed.load_state_dict({"state": {0: state}, "param_groups": [group]})
    for update in range(12):
        recording.step(whole, update)
        recording.step(resumed, update)
    recording.assert_near(resumed.weights, whole.weights)
    recording.assert_near(resumed.covariance(), whole.covariance())
    for damage, message in [
        ({"P": state["P"][:2]}, "only the first rank's"),
        ({"params_packed_index": [13]}, r"sizes \[13\]"),
    ]:
        assert_refused(resumed, {"state": {0: state | damage}, "param_groups": [group]}, message)
