import dataclasses
import random

import pytest
import torch

import cuda_tools as ct
from support.data import assert_same


def rows_on(device):
    return ct.block_topk(torch.randn(1000, device=device), 0.1, 300)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1.0], TypeError, "must be a tensor, not list"),
        (lambda: torch.ones(8, dtype=torch.float64), TypeError, "not torch.float64"),
        (lambda: torch.ones(8, dtype=torch.int32), TypeError, "not torch.int32"),
        (lambda: torch.ones(8).to_sparse(), TypeError, "dense"),
        (lambda: torch.ones(8, dtype=torch.cfloat).conj().imag, ValueError, "resolve_neg"),
        (lambda: torch.ones([2] * 7).permute(*range(6, -1, -1)), ValueError, "more than 6 dim"),
    ],
)
def test_wrong_dense_tensors(make, error, message):
    with pytest.raises(error, match=message):
        ct.block_topk(make(), 0.5)
    with pytest.raises(error, match=message):
        ct.encode4(make())


@pytest.mark.parametrize("start", [0, 5000])
def test_a_tensor_whose_storage_was_freed(real_device, start):
    x = torch.ones(10000, device=real_device)[start:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory"):
        ct.encode4(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ct.block_topk(x), "density must be"),
        (lambda x: ct.block_topk(x, 0), "density must be"),
        (lambda x: ct.block_topk(x, 1.5), "density must be"),
        (lambda x: ct.block_topk(x, float("nan")), "density must be"),
        (lambda x: ct.block_topk(x, 0.1, 0), "block_size must be"),
        (lambda x: ct.block_topk(x, 0.1, 65537), "to 65536, not 65537"),
        (lambda x: ct.block_topk(x, 0.1, out=ct.block_topk(x, 0.1)), "either density or out"),
        (lambda x: ct.encode4(x, 63), "must be even"),
        (lambda x: ct.encode4(x, 0), "block_size must be"),
    ],
)
def test_wrong_numbers(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(8))


@pytest.mark.parametrize("row", [-1, 1, 1 << 32])
def test_a_wrong_row(device, row):
    with pytest.raises(IndexError, match=f"no row {row}"):
        ct.block_topk(torch.ones(1000, device=device), out=rows_on(device), row=row)


def test_a_wrong_length(device):
    x = torch.ones(999, device=device)
    with pytest.raises(ValueError, match="999 elements, but the rows span 1000"):
        ct.gather_rows(x, rows_on(device))
    with pytest.raises(ValueError, match="999 elements, but the rows span 1000"):
        ct.scatter_rows(rows_on(device), x)


@pytest.mark.parametrize(
    ("entry", "offset", "message"),
    [(29, 300, "offset 300 is out of range"), (-1, 100, "block of 100"), (5, 0, "ascend")],
)
def test_wrong_offsets(device, entry, offset, message):
    rows, x = rows_on(device), torch.zeros(1000, device=device)
    rows.offsets[entry] = offset
    with pytest.raises(IndexError, match=message):
        ct.gather_rows(x, rows)
    with pytest.raises(IndexError, match=message):
        ct.scatter_rows(rows, x)
    assert not x.any()


def test_unvalidated_offsets_cannot_reach_other_memory(device):
    rows, memory = rows_on(device), torch.zeros(70000, device=device)
    rows.offsets[-1] = -1
    ct.scatter_rows(rows, memory[:1000], validate=False)
    assert not memory[1000:].any()


def test_an_output_that_overlaps_itself(device):
    with pytest.raises(ValueError, match="share memory"):
        ct.scatter_rows(rows_on(device), torch.zeros(10, device=device).expand(100, 10))


def test_tensors_on_different_devices(real_device):
    other = "meta" if real_device.type == "cpu" else "cpu"
    with pytest.raises(ValueError, match="coefficients"):
        ct.scatter_rows(
            rows_on(real_device), torch.ones(1000, device=real_device), torch.ones(1, device=other)
        )


DAMAGE = [
    lambda t: t[:-1],
    lambda t: torch.cat([t, t]),
    lambda t: t.double(),
    lambda t: t[:1].expand(t.shape),
    lambda t: t.tolist(),
]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", ["codes", "lo", "hi"])
def test_damaged_codes(real_device, part, damage):
    coded = ct.encode4(torch.randn(300, device=real_device))
    with pytest.raises((ValueError, TypeError), match=part):
        ct.decode4(dataclasses.replace(coded, **{part: damage(getattr(coded, part))}))


@pytest.mark.parametrize("seed", range(30))
def test_a_step_with_one_bad_argument_changes_nothing(real_device, seed):
    draw = random.Random(seed)
    settings = ct.MicroAdamSettings()
    weights, gradients = torch.randn(2, 2, 5000, device=real_device)
    states = [ct.allocate_state(settings.state_specs(5000), real_device) for _ in weights]
    second = {"gradient": gradients[1], **states[1]}
    if seed % 3:
        part = draw.choice(list(settings.state_specs(0)))
        second[part] = draw.choice(DAMAGE)(second[part])
        other = settings
    else:
        name = draw.choice(["m", "k_init", "quant_block_size", "topk_block_size"])
        other = settings._replace(**{name: draw.choice([0, -1, 3, 1 << 62])})
    groups = [
        (settings, [(weights[0], gradients[0], states[0], 0)]),
        (other, [(weights[1], gradients[1], second, 1)]),
    ]
    before = weights.clone()
    with pytest.raises((ValueError, TypeError), match="must"):
        ct.micro_adam_step(groups, torch.zeros((), dtype=torch.int64, device=real_device))
    assert_same(weights, before)
    assert_same(states[0], ct.allocate_state(settings.state_specs(5000), real_device))


def test_a_gradient_of_another_shape(real_device):
    settings = ct.MicroAdamSettings()
    weight = torch.ones(2, 3, device=real_device)
    item = (weight, weight.T, ct.allocate_state(settings.state_specs(6), real_device), 0)
    counter = torch.zeros((), dtype=torch.int64, device=real_device)
    with pytest.raises(ValueError, match=r"\[3, 2\] does not fit its weight of shape \[2, 3\]"):
        ct.micro_adam_step([(settings, [item])], counter)
