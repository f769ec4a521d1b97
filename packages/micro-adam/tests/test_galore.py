"""What is particular to GaLore."""

import copy

import pytest
import torch
from torch import nn

import cuda_tools
import micro_adam as ma
from support.data import assert_same, distance
from support.optimizers import random_gradients

TYPES = ["std", "reverse_std", "left", "right", "full"]


def stepped(gradient, make=ma.GaLoreAdamW, **options):
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    optimizer = make([weight], **options)
    optimizer.step()
    return weight, optimizer


def with_spectrum(rows, columns, power):
    left, right = (torch.linalg.qr(torch.randn(n, min(rows, columns))).Q for n in (rows, columns))
    values = torch.arange(1, min(rows, columns) + 1) ** -power
    return left * values @ right.T, values


@pytest.mark.parametrize("proj_type", TYPES)
@pytest.mark.parametrize(("refresh", "least"), [("randomized", 0.98), ("svd", 0.9999)])
@pytest.mark.parametrize("shape", [(300, 200), (200, 300), (300, 40)])
def test_bases_are_orthonormal_signed_and_keep_the_energy(
    real_device, proj_type, refresh, least, shape
):
    gradient, values = with_spectrum(*shape, 0.5)
    weight, optimizer = stepped(
        gradient.to(real_device), rank=16, proj_type=proj_type, refresh=refresh
    )
    image = gradient
    for side, basis in optimizer.bases(weight).items():
        basis = basis.cpu()
        torch.testing.assert_close(basis.T @ basis, torch.eye(16), rtol=0, atol=1e-4)
        assert (basis.amax(0) >= -basis.amin(0)).all()
        image = basis.T @ image if side == "left" else image @ basis
    assert image.square().sum() >= least * values[:16].square().sum()


@pytest.mark.parametrize("proj_type", TYPES)
@pytest.mark.parametrize("shape", [(2500, 1100), (700, 2100), (300, 40, 3, 3)], ids=str)
def test_any_inner_rule_follows_the_formula(real_device, dtype, proj_type, shape):
    weight = nn.Parameter(torch.randn(shape, device=real_device))
    weight.grad_dtype = dtype
    weight.grad = torch.randn_like(weight).to(dtype)
    before, matrix = weight.detach().flatten(1).double(), weight.grad.flatten(1).double()
    options = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.2, "scale": 3.0}
    optimizer = ma.GaLore([weight], ma.SGD8bit, rank=20, proj_type=proj_type, **options)
    optimizer.step()
    for side, basis in optimizer.bases(weight).items():
        basis = basis.double()
        matrix = basis @ (basis.T @ matrix) if side == "left" else matrix @ basis @ basis.T
    expected = (before - 3 * 0.5 * matrix) * (1 - 0.5 * 0.2)
    torch.testing.assert_close(weight.flatten(1), expected.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("proj_type", ["left", "right", "full"])
def test_tensor_cores_err_as_little_as_bfloat16_does(real_device, proj_type, monkeypatch):
    if real_device.type == "cpu":  # it stands in for a GPU, though it has no such product
        mm = torch.mm
        monkeypatch.setattr(ma.galore.optimizer, "suits_tensor_cores", lambda *_: True)
        monkeypatch.setattr(torch, "mm", lambda a, b, **_: mm(a.float(), b.float()))
    gradient = torch.randn(5000, 2100, device=real_device).bfloat16()
    weight = nn.Parameter(torch.zeros_like(gradient))
    options = {"lr": 1, "momentum": 0.9, "scale": 1, "rank": 32, "proj_type": proj_type}
    optimizer = ma.GaLore([weight], ma.SGD8bit, **options)
    bases = {side: torch.linalg.qr(b.normal_()).Q for side, b in optimizer.bases(weight).items()}
    optimizer.set_bases(weight, **bases)
    weight.grad, gradient[7, 9] = gradient.clone(), 0
    weight.grad[7, 9] = torch.nan
    with pytest.warns(cuda_tools.NonFiniteGradientWarning, match="^1 "):
        optimizer.step(), optimizer.state_dict()
    expected = -gradient.float()
    for side, basis in bases.items():
        expected = basis @ (basis.T @ expected) if side == "left" else expected @ basis @ basis.T
    assert distance(weight, expected) < 2**-7


@pytest.mark.parametrize(
    ("shape", "proj_type", "sides"),
    [((9, 9), "std", ["right"]), ((3, 9), "std", ["left"]), ((3, 9), "reverse_std", ["right"])],
)
def test_a_rank_beyond_the_matrix_is_clamped(shape, proj_type, sides):
    weight, optimizer = stepped(torch.randn(shape), rank=100, proj_type=proj_type)
    assert {s: b.shape[1] for s, b in optimizer.bases(weight).items()} == dict.fromkeys(
        sides, shape[0]
    )
    assert weight.all()


def test_state_is_compact_float32_under_bfloat16_weights():
    weight, optimizer = stepped(torch.randn(512, 256).bfloat16(), rank=8, refresh="svd")
    held = [value for value in optimizer.state[weight].values() if torch.is_tensor(value)]
    assert {tensor.dtype for tensor in held} == {torch.float32}
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 4 * 8 * (2 * 512 + 256)
    assert optimizer.memory_usage() == {"float32": 8 * 8 * 512, "bases": 4 * 8 * 256}


def test_the_images_size_decides_on_eight_bits():
    sizes = [
        stepped(torch.randn(512, 256), ma.GaLoreAdamW8bit, rank=r)[1].memory_usage() for r in (7, 8)
    ]
    assert ["codes" in usage for usage in sizes] == [False, True]


def test_vectors_and_groups_without_a_rank_take_the_inner_step():
    weights = [nn.Parameter(torch.randn(shape)) for shape in ((5000,), (), (70, 70))]
    twins = copy.deepcopy(weights)
    options = {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.3}
    groups = [{"params": weights[:2], "rank": 4}, {"params": weights[2:]}]
    for optimizer in ma.GaLoreAdamW8bit(groups, **options), ma.AdamW8bit(twins, **options):
        for step in range(3):
            random_gradients([p for group in optimizer.param_groups for p in group["params"]], step)
            optimizer.step()
    assert_same(weights, twins)


@pytest.mark.filterwarnings("ignore::cuda_tools.NonFiniteGradientWarning")
@pytest.mark.parametrize("refresh", ["randomized", "svd"])
@pytest.mark.parametrize(
    "spoil", [torch.zeros_like, lambda g: g.index_fill(0, g.new_ones(1).long(), torch.nan)]
)
def test_a_useless_gradient_puts_the_refresh_off_by_one_step(real_device, refresh, spoil):
    weight = nn.Parameter(torch.zeros(30, 20, device=real_device))
    optimizer = ma.GaLoreAdamW([weight], rank=4, update_proj_gap=3, refresh=refresh)
    changed = []
    for step in range(8):
        before = optimizer.bases(weight)["right"]
        random_gradients([weight], step)
        weight.grad = spoil(weight.grad) if step in (0, 3) else weight.grad
        optimizer.step()
        changed.append(not torch.equal(optimizer.bases(weight)["right"], before))
    assert changed == [False, True, False, False, True, False, True, False]
    assert weight.isfinite().all()


@pytest.mark.filterwarnings("ignore::cuda_tools.NonFiniteGradientWarning")
@pytest.mark.parametrize("gap", [1, 5])
def test_a_lasting_nan_does_not_stop_training(gap):
    gradient = torch.randn(30, 20).fill_diagonal_(torch.nan)
    weight, optimizer = stepped(gradient, rank=4, update_proj_gap=gap)
    assert not weight.any()
    optimizer.step()
    assert (weight.abs() > 0).all()


def test_a_gradient_of_low_rank_still_gives_a_full_basis():
    weight, optimizer = stepped(torch.randn(50, 1) * torch.randn(1, 40), rank=8)
    basis = optimizer.bases(weight)["right"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(8))


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_moments_stay_or_turn_with_the_basis(rotate, side):
    weight, optimizer = stepped(torch.randn(30, 30), rank=4, proj_type=side, rotate_moments=rotate)
    state = optimizer.state[weight]
    first, second = state["exp_avg"].clone(), state["exp_avg_sq"].clone()
    optimizer.set_bases(weight, **{side: optimizer.bases(weight)[side].roll(1, 1)})
    turned = first.view(4, 30).roll(1, 0) if side == "left" else first.view(30, 4).roll(1, 1)
    torch.testing.assert_close(state["exp_avg"], turned.flatten() if rotate else first)
    assert_same(state["exp_avg_sq"], second)


def test_autocast_does_not_reach_the_step():
    gradient = torch.randn(300, 200)
    with torch.autocast("cpu"):
        inside, _ = stepped(gradient, rank=8)
    assert_same(inside, stepped(gradient, rank=8)[0])


@pytest.mark.parametrize(
    "option",
    [{"rank": 0}, {"update_proj_gap": 0}, {"scale": -1}, {"proj_type": "up"}, {"refresh": "qr"}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        ma.GaLoreAdamW([nn.Parameter(torch.ones(4, 4))], **option)


def test_bad_inner_rules_bases_and_checkpoints_are_refused():
    weight, optimizer = stepped(torch.randn(20, 20), rank=4)
    with pytest.raises(TypeError, match="inner must be"):
        ma.GaLore([weight], torch.optim.AdamW)
    with pytest.raises(ValueError, match=r"needs bases of the shapes \{'right': \(20, 4\)\}"):
        optimizer.set_bases(weight, left=torch.ones(20, 4))
    with pytest.raises(ValueError, match="does not project"):
        optimizer.bases(torch.ones(2, 2))
    for other in {"rank": 5}, {"rank": 4, "proj_type": "left"}:
        with pytest.raises(cuda_tools.CheckpointError, match=list(other)[-1]):
            ma.GaLoreAdamW([weight], **other).load_state_dict(optimizer.state_dict())


def test_fsdp1s_flat_shards_are_refused():
    from torch.distributed.fsdp import FlatParameter

    with pytest.raises(ValueError, match="FSDP1"):
        ma.GaLoreAdamW([FlatParameter(torch.ones(100))], rank=4)


def group_names(model, **options):
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = ma.galore_groups(model, **options)
    return groups, [[names[parameter] for parameter in group["params"]] for group in groups]


def test_groups_leave_embeddings_heads_and_vectors_alone():
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(10, 8),
            "head": nn.Linear(8, 10, bias=False),
            "multihead": nn.MultiheadAttention(8, 2, bias=False),
            "conv": nn.Conv2d(8, 8, 3),
            "router": nn.Linear(8, 8, bias=False),
            "frozen": nn.Linear(8, 8).requires_grad_(False),
        }
    )
    model.positions = nn.Parameter(torch.ones(4, 8))
    groups, names = group_names(model, rank=2, scale=1.0, exclude=["router"])
    assert names == [
        ["multihead.in_proj_weight", "multihead.out_proj.weight", "conv.weight"],
        ["tokens.weight"],
        ["positions", "head.weight", "conv.bias", "router.weight"],
    ]
    optimizer = ma.GaLoreAdamW8bit(groups, rank=5)
    settings = [(g["rank"], g["state_bits"], g["scale"]) for g in optimizer.param_groups]
    assert settings == [(2, 8, 1.0), (None, 32, 0.25), (None, 8, 0.25)]


def test_an_unnamed_head_is_the_last_layer():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False), nn.Softmax(1))
    assert group_names(model)[1] == [["0.weight"], ["1.weight"]]


def test_a_whole_network_is_no_head():
    network = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 4, bias=False))
    model = nn.ModuleDict({"classifier": network})
    assert group_names(model)[1] == [["classifier.0.weight"], ["classifier.1.weight"]]
