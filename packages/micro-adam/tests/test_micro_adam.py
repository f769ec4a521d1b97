"""What is particular to MicroAdam. The contract suite covers what all optimizers must do."""

import copy
import math

import pytest
import torch

import cuda_tools
from micro_adam import MicroAdam
from support.data import assert_same
from support.optimizers import assert_same_snapshot, random_gradients, snapshot, step_all


def parameter(*shape, device="cpu", dtype=torch.float32):
    return torch.nn.Parameter((0.02 * torch.randn(*shape)).to(device, dtype))


def test_keeping_everything_is_adamw(real_device):
    ours = parameter(500, device=real_device)
    theirs = copy.deepcopy(ours)
    options = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-3}
    optimizers = (
        MicroAdam([ours], k_init=1, m=12, **options),
        torch.optim.AdamW([theirs], **options),
    )
    for _ in range(12):
        ours.grad = theirs.grad = torch.randn_like(ours).bfloat16().float()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-7)


def test_state_is_under_a_byte_per_parameter():
    optimizer = MicroAdam([parameter(1024, 1024)])
    step_all([optimizer], [0])
    usage = {part: size / 2**20 for part, size in optimizer.memory_usage().items()}
    assert usage == {"window": 40 * 41 / 4096, "error_codes": 0.5, "error_bounds": 4 / 64}


def test_unsent_gradient_is_sent_later(real_device):
    weight = torch.nn.Parameter(torch.zeros(4, device=real_device))
    optimizer = MicroAdam([weight], k_init=0.25, m=1)
    for gradient in ([8.0, 0, 3, 0], [0.0, 1, 0, 0]):
        weight.grad = torch.tensor(gradient, device=real_device)
        optimizer.step()
    assert (weight < 0).tolist() == [True, False, True, False]


def test_without_eps_untouched_weights_stay(device):
    weight = parameter(5000, device=device)
    start = weight.detach().clone()
    optimizer = MicroAdam([weight], eps=0)
    weight.grad = torch.zeros_like(weight)
    weight.grad[7] = 1
    optimizer.step()
    assert (weight != start).nonzero().tolist() == [[7]]


def test_each_tensor_ages_its_window_by_its_own_steps(real_device):
    often, seldom = parameter(600, device=real_device), parameter(600, device=real_device)
    alone = copy.deepcopy(seldom)
    both, single = MicroAdam([often, seldom], m=3), MicroAdam([alone], m=3)
    for step in range(12):
        random_gradients([often, seldom], step)
        seldom.grad = alone.grad = None if step % 3 else seldom.grad
        both.step()
        single.step()
    assert_same(seldom, alone)
    assert [state["step"] for state in both.state_dict()["state"].values()] == [12, 4]


@pytest.mark.parametrize(
    "option",
    [
        {"alpha": 0.5},
        {"alpha": -2},
        {"eps": 0.5},
        {"betas": (0.5, 0.6)},
        {"m": 1},
        {"k_init": 0.2},
        {"quant_block_size": 2},
        {"topk_block_size": 50},
        {"seed": 5},
        {"stochastic_rounding": False},
    ],
    ids=str,
)
def test_an_option_on_a_group_equals_the_same_default(option):
    weights = [parameter(600, dtype=torch.bfloat16)]
    weights += copy.deepcopy(weights) + copy.deepcopy(weights)
    step_all([MicroAdam([{"params": weights[0], **option}])], range(4))
    step_all([MicroAdam([weights[1]], **option)], range(4))
    step_all([MicroAdam([weights[2]])], range(4))
    assert_same(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize(("alpha", "moves"), [(0, False), (0.5, False), (-2, True)])
def test_only_alpha_minus_two_ignores_the_learning_rate(alpha, moves):
    weight = parameter(600)
    start = weight.detach().clone()
    step_all([MicroAdam([weight], lr=0, alpha=alpha)], range(2))
    assert torch.equal(weight, start) != moves


@pytest.mark.parametrize(("alpha", "invariant"), [(0, True), (0.5, False), (-2, False)])
def test_alpha_depends_on_the_loss_scale(alpha, invariant):
    weights = torch.nn.Parameter(torch.zeros(600)), torch.nn.Parameter(torch.zeros(600))
    gradient = torch.randn(600)
    weights[0].grad, weights[1].grad = gradient, 1024 * gradient
    MicroAdam(weights, alpha=alpha, eps=0).step()
    assert torch.equal(*weights) == invariant


@pytest.mark.parametrize(
    "option",
    [
        {"m": 0},
        {"m": 2.5},
        {"quant_block_size": 63},
        {"quant_block_size": 0},
        {"k_init": 0},
        {"k_init": 1.5},
        {"alpha": 1},
        {"alpha": -1},
        {"alpha": math.nan},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1},
        {"topk_block_size": 65537},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* must be"):
        MicroAdam([parameter(4)], **option)


def test_a_window_that_cannot_fit_is_refused(real_device):
    with pytest.raises(ValueError, match=r"need 1,679,3\d\d,\d\d\d,\d\d\d bytes.*lower m"):
        MicroAdam([parameter(4096, 1024, device=real_device)], m=10**7)


RESHAPING = [{"m": 5}, {"k_init": 0.0101}, {"quant_block_size": 2048}, {"topk_block_size": 8192}]


@pytest.mark.parametrize("option", RESHAPING, ids=str)
def test_options_that_shape_the_state_cannot_change(option):
    weight = parameter(550)
    optimizer = MicroAdam([weight], quant_block_size=1024)
    step_all([optimizer], [0])
    other = MicroAdam([weight], **{"quant_block_size": 1024, **option})
    with pytest.raises(cuda_tools.CheckpointError, match=next(iter(option))):
        other.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0].update(option)
    with pytest.raises(ValueError, match="cannot change"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "entry", "value", "message"),
    [
        ("window_offsets", 40, 4096, "offset 4096 is out of range"),
        ("window_offsets", -1, 904, "block of 904"),
        ("window_offsets", 5, 0, "ascend"),
        ("window_values", 0, math.inf, "infinity"),
        ("error_lo", 0, math.nan, "finite ranges"),
        ("error_hi", 0, -1e9, "finite ranges"),
    ],
)
def test_impossible_state_is_refused(real_device, name, entry, value, message):
    optimizer = MicroAdam([parameter(5000, device=real_device)])
    step_all([optimizer], range(3))
    before = snapshot(optimizer)
    damaged = copy.deepcopy(before["saved"])
    damaged["state"][0][name][entry] = value
    with pytest.raises(cuda_tools.CheckpointError, match=message):
        optimizer.load_state_dict(damaged)
    assert_same_snapshot(snapshot(optimizer), before)


def test_rounding_differs_by_tensor_and_step():
    weights = [torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16)) for _ in range(2)]
    optimizer = MicroAdam(weights, lr=1, weight_decay=2**-9)
    moved = []
    for _ in range(2):
        for weight in weights:
            weight.data.fill_(1)
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        moved += [(weight < 1).float() for weight in weights]
    moved += [moved[0].roll(shift) for shift in (1, 2, 16, 64)]
    assert (torch.stack(moved).mean(1) - 0.5).abs().max() < 0.04
    assert (torch.corrcoef(torch.stack(moved)) - torch.eye(8)).abs().max() < 0.08


class TestDiagnostics:
    def test_values(self, device):
        weights = [parameter(5000, device=device), parameter(30, 7, device=device)]
        start = torch.cat([weight.detach().flatten() for weight in weights])
        optimizer = MicroAdam(weights, lr=0.5)
        with optimizer.diagnostics() as measured:
            step_all([optimizer], [0])
        settings = optimizer.read_settings(optimizer.defaults)
        errors = [
            cuda_tools.decode4(settings.error(optimizer.state[w], w.numel())) for w in weights
        ]
        error = torch.cat(errors)
        gradient = torch.cat([weight.grad.flatten() for weight in weights])
        update = (start - torch.cat([weight.detach().flatten() for weight in weights])) / 0.5
        residue = gradient * (update == 0) - error
        expected = {
            "gradient_norm": gradient.norm(),
            "update_norm": update.norm(),
            "error_norm": error.norm(),
            "residue_norm": residue.norm(),
            "update_sparsity": (update == 0).float().mean(),
            "residue_sparsity": (residue == 0).float().mean(),
        }
        torch.testing.assert_close(measured, expected, rtol=1e-5, atol=0)

    def test_asking_changes_nothing_and_ends_with_the_block(self, device, dtype):
        plain = MicroAdam([parameter(5000, device=device, dtype=dtype)])
        watched = copy.deepcopy(plain)
        with watched.diagnostics() as measured:
            step_all([watched], [0])
        first = dict(measured)
        step_all([watched], [1])
        step_all([plain], [0, 1])
        assert_same(snapshot(watched)["weights"], snapshot(plain)["weights"])
        assert_same(watched.state_dict()["state"], plain.state_dict()["state"])
        assert_same(measured, first)
