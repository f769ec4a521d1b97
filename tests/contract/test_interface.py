"""Every optimizer is a real torch.optim.Optimizer, for tensors as models have them."""

import copy
import math
import pickle

import pytest
import torch

from support.data import LAYOUTS, assert_same
from support.optimizers import (
    assert_same_snapshot,
    loss_of,
    make_model,
    random_gradients,
    snapshot,
    train,
)


def test_it_learns(make, real_device, dtype):
    model = make_model(dtype, real_device)
    first = loss_of(model, 0).item()
    assert train(model, make(model.parameters()), range(200)) < 0.1 * first


def test_groups_keep_their_own_rates_and_can_be_added(make, real_device):
    model = make_model(device=real_device)
    start = copy.deepcopy(model)
    optimizer = make([{"params": [model[0].weight], "lr": 0}])
    train(model, optimizer, range(2))
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(2))
    assert_same(model[0].weight, start[0].weight)
    assert not torch.equal(model[2].weight, start[2].weight)


def test_lazy_modules_even_if_one_never_runs(make):
    layers = torch.nn.ModuleList(torch.nn.LazyLinear(9) for _ in range(2))
    optimizer = make(layers.parameters())
    layers[0](torch.randn(4, 7)).sum().backward()
    before = layers[0].weight.clone()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert not layers[0].weight.equal(before)
    assert sum(optimizer.memory_usage().values())


def test_named_parameters(make):
    model = make_model()
    optimizer = make(model.named_parameters())
    train(model, optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["param_names"] == list(model.state_dict())


@pytest.mark.parametrize("lr", [0.125, torch.tensor(0.125)], ids=["float", "tensor"])
def test_a_scheduler_sets_the_rate(make, lr):
    scheduled, by_hand = make_model(), make_model()
    first, second = make(scheduled.parameters(), lr=copy.deepcopy(lr)), make(by_hand.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    for step in range(3):
        second.param_groups[0]["lr"] = 0.125 * 0.5**step
        train(scheduled, first, [step])
        train(by_hand, second, [step])
        scheduler.step()
    assert_same(scheduled.state_dict(), by_hand.state_dict())


def test_a_schedule_that_ends_below_zero_loses_nothing(make):
    model = make_model()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, 5, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(5):
        train(model, optimizer, [step])
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    (resumed := make(model.parameters())).load_state_dict(optimizer.state_dict())
    assert_same_snapshot(snapshot(resumed), snapshot(optimizer))


def test_a_closure_runs_with_gradients_enabled(make):
    model, twin = make_model(), make_model()

    def closure():
        loss = loss_of(model, 0)
        loss.backward()
        return loss

    with torch.no_grad():
        loss = make(model.parameters()).step(closure)
    assert loss.item() == train(twin, make(twin.parameters()), [0])
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike_and_apart(make, real_device, clone):
    model = make_model(device=real_device)
    optimizer = make(model.parameters())
    train(model, optimizer, range(3))
    other_model, other = clone((model, optimizer))
    train(model, optimizer, range(3, 6))
    train(other_model, other, range(3, 6))
    assert_same(other_model.state_dict(), model.state_dict())


def test_grad_scaler_unscales_and_its_skipped_step_changes_nothing(make, real_device):
    model, twin = make_model(device=real_device), make_model(device=real_device)
    optimizer = make(model.parameters())
    scaler = torch.amp.GradScaler(real_device.type, init_scale=1024)
    for step, factor in [(0, 1), (5, math.inf), (1, 1)]:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    unscaled = make(twin.parameters())
    train(twin, unscaled, range(2))
    assert_same_snapshot(snapshot(optimizer), snapshot(unscaled))


def test_missing_gradients_and_unusual_shapes(make, real_device, dtype):
    shapes = [(0,), (3, 0), (), (1,), (4097,), (3, 5, 7), (9,)]
    weights = [torch.nn.Parameter(torch.ones(s, dtype=dtype, device=real_device)) for s in shapes]
    frozen = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    optimizer = make([*weights, frozen], lr=1)
    random_gradients(weights[:-1])
    optimizer.step()
    assert [bool((weight != 1).any()) for weight in weights] == [0, 0, 1, 1, 1, 1, 0]
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_matter(make, real_device, dtype, layout):
    values = torch.randn(64 * 96).to(real_device, dtype)
    arranged = torch.nn.Parameter(LAYOUTS[layout](values))
    plain = torch.nn.Parameter(values.view(arranged.shape))
    strides = arranged.stride()
    optimizers = make([arranged]), make([plain])
    for step in range(3):
        random_gradients([plain], step)
        arranged.grad = LAYOUTS[layout](plain.grad.flatten())
        for optimizer in optimizers:
            optimizer.step()
    assert_same(arranged, plain)
    assert arranged.stride() == strides


def test_weights_that_start_at_an_odd_byte(make, dtype):
    """Transformers maps them so from some safetensors files."""
    aligned = torch.nn.Parameter(torch.randn(100, 70).to(dtype))
    mapped = torch.frombuffer(bytearray(aligned.nbytes + 1), dtype=dtype, offset=1).view(100, 70)
    mapped = torch.nn.Parameter(mapped.copy_(aligned.detach()))
    for weight in aligned, mapped:
        random_gradients([weight])
        make([weight]).step()
    assert_same(mapped, aligned)


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"lr": math.nan}, {"lr": "1e-3"}, {"weight_decay": -1}]
)
def test_a_bad_option_raises_with_its_value(make, option):
    [(name, value)] = option.items()
    model = make_model()
    with pytest.raises(ValueError, match=f"{name} must be .* not {value!r}"):
        make(model.parameters(), **option)
    optimizer = make(model[0].parameters())
    with pytest.raises(ValueError, match=f"{name} must be"):
        optimizer.add_param_group({"params": model[2].parameters(), **option})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("bad", [torch.float64, torch.complex64])
def test_an_unsupported_dtype_raises_at_construction(make, bad):
    with pytest.raises(TypeError, match=f"float32, bfloat16 or float16, not {bad}"):
        make([torch.nn.Parameter(torch.ones(3, dtype=bad))])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_repeated_parameter_is_refused(make):
    with pytest.raises(ValueError, match="twice"):
        make([torch.nn.Parameter(torch.ones(3))] * 2)


def test_state_that_cannot_fit_raises_at_construction(make):
    vast = torch.nn.Parameter(torch.ones(1, 1).expand(1 << 40, 16))
    with pytest.raises(ValueError, match=r"would need [\d,]+ bytes of state on cpu"):
        make([vast])


def test_a_sparse_gradient_is_refused_before_anything_moves(make):
    model, table = make_model(), torch.nn.Embedding(5, 3, sparse=True)
    optimizer = make([*model.parameters(), table.weight])
    (loss_of(model, 0) + table(torch.tensor([1])).sum()).backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        optimizer.step()
    assert_same(model.state_dict(), make_model().state_dict())


def test_a_resized_parameter_is_named_as_the_cause(make):
    weight = torch.nn.Parameter(torch.ones(70, 80))
    optimizer = make([weight])
    random_gradients([weight], 0)
    optimizer.step()
    weight.data = torch.ones(90, 80)
    random_gradients([weight], 1)
    with pytest.raises(ValueError, match="was resized"):
        optimizer.step()
    assert weight.eq(1).all()


def test_memory_usage_counts_every_tensor(make, real_device):
    model = make_model(device=real_device)
    optimizer = make(model.parameters())
    assert sum(optimizer.memory_usage().values()) == 0
    train(model, optimizer, [0])
    held = [v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)]
    assert sum(optimizer.memory_usage().values()) == sum(t.untyped_storage().nbytes() for t in held)
    assert {tensor.device for tensor in held} == {real_device}


def test_a_compiled_training_step(make):
    model, twin = make_model(), make_model()
    optimizer = make(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for batch in range(3):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        step()
    train(twin, make(twin.parameters()), range(3))
    assert_same(model.state_dict(), twin.state_dict())
