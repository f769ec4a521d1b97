"""The filter: its numerics, its part of the contract, and its checkpoints."""

import copy
import math
import pickle
import re

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

from cuda_tools import NonFiniteGradientWarning
from lkf import LKFOptimizer
from support import lkf_cases
from support.data import LAYOUTS, assert_same, distance, threads, through_a_file
from support.lkf_cases import steps
from support.optimizers import assert_refused, assert_same_snapshot, random_gradients, snapshot
from support.ranks import run_ranks


def network(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    layers = torch.nn.Linear(2, 13), torch.nn.Tanh(), torch.nn.Linear(13, 1)
    return torch.nn.Sequential(*layers).to(device, dtype)


def stepped(count, dtype=torch.float32, device="cpu", block_size=20, **options):
    optimizer = LKFOptimizer(network(dtype, device).parameters(), block_size=block_size, **options)
    steps(optimizer, range(count))
    return optimizer


def fit(model, optimizer, updates):
    for update in range(updates):
        x = torch.randn(4, 2).to(model[0].weight)
        if update % 7 == 6:
            optimizer.zero_grad()
            optimizer.step(1.0)
        else:
            optimizer.update(model(x), x[:, 0].sin() * x[:, 1].cos())
    x = torch.randn(500, 2).clamp(-2, 2).to(model[0].weight)
    return (model(x)[:, 0] - x[:, 0].sin() * x[:, 1].cos()).float().square().mean().sqrt()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_it_fits_a_function(real_device, dtype):
    model = network(dtype, real_device)
    assert fit(model, LKFOptimizer(model.parameters()), 1500) < 0.1


@pytest.mark.parametrize("nue", [0.9987, 0.9999])
def test_the_covariance_stays_positive_definite_for_20000_updates(nue):
    model = network()
    idle = torch.nn.Parameter(torch.zeros(1))
    optimizer = LKFOptimizer([*model.parameters(), idle], kalman_nue=nue)
    assert fit(model, optimizer, 20_000) < 0.1
    [covariance] = optimizer.covariance()
    assert torch.linalg.eigvalsh(covariance)[0] > 0
    assert covariance[-1, -1].item() == pytest.approx(5.19e6 if nue == 0.9987 else 1e8, rel=1e-2)


def test_update_and_uncertainty_follow_their_formulas(real_device):
    model = network(torch.float64, real_device)
    optimizer = LKFOptimizer(model.parameters(), p0_weight=0.01)
    optimizer.set_grad_prefactor(7)
    assert_same(optimizer.covariance()[0], 0.01 * torch.eye(53).double().fill_diagonal_(1))
    steps(optimizer, range(35))
    x, target = torch.randn(5, 2).double().to(real_device), torch.randn(5).double().to(real_device)

    def flat(tensors):
        return torch.cat([tensor.detach().t().flatten() for tensor in tensors])

    weights, prediction, before = optimizer.weights, model(x), snapshot(optimizer)
    jacobian = torch.stack(
        [flat(torch.autograd.grad(y, weights, retain_graph=True)) for y in prediction]
    )
    [p], gradients = optimizer.covariance(), [weight.grad.clone() for weight in weights]
    assert (
        distance(optimizer.uncertainty(prediction), (jacobian @ p * jacobian).sum(1, True)) < 1e-12
    )
    assert_same_snapshot(snapshot(optimizer), before)
    assert_same([weight.grad for weight in weights], gradients)

    residual = target - prediction[:, 0].detach()
    h, error = residual.sign() @ jacobian / 5**0.5, residual.abs().sum() / 5**0.5
    forgetting = before["saved"]["state"][0]["scalars"][0]
    optimizer.update(prediction, target)
    change = flat(weights) - flat(before["weights"])
    assert distance(change, error * p @ h / (forgetting + h @ p @ h)) < 1e-12
    assert optimizer.param_groups[0]["grad_prefactor"] == 7


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_of_any_dtype_and_layout_change_in_place(real_device, layout):
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float32]
    values = [torch.ones(n, device=real_device) for n in (24, 12, 6, 6, 0)]
    odd = [LAYOUTS[layout](v.to(d)) if len(v) else v for v, d in zip(values, dtypes, strict=True)]
    weights = [torch.nn.Parameter(value) for value in odd]
    plain = [torch.nn.Parameter(value.double().contiguous().clone()) for value in odd]
    described = [(w.data_ptr(), w.stride(), w.dtype) for w in weights]
    random_gradients(weights)
    for weight, twin in zip(weights, plain, strict=True):
        twin.grad = weight.grad.double().clone()
    for some in weights, plain:
        LKFOptimizer(some, block_size=7, stochastic_rounding=False).step(3)
    assert [(w.data_ptr(), w.stride(), w.dtype) for w in weights] == described
    assert_same(weights, [twin.to(w.dtype) for w, twin in zip(weights, plain, strict=True)])
    assert_same([w.grad.double() for w in weights], [twin.grad for twin in plain])


def test_a_sparse_gradient_counts_like_a_dense_one():
    tables = [torch.nn.Embedding.from_pretrained(torch.ones(5, 2), False, sparse=s) for s in (0, 1)]
    for table in tables:
        table.sparse = bool(table.sparse)
        LKFOptimizer(table.parameters()).update(table(torch.tensor([1, 3])), torch.zeros(2, 2))
    assert_same(tables[0].weight, tables[1].weight)


def test_small_changes_to_bfloat16_weights_count_on_average(real_device):
    def moved(dtype, **options):
        weight = torch.nn.Parameter(torch.ones(20_000, dtype=dtype, device=real_device))
        weight.grad = torch.ones_like(weight)
        LKFOptimizer([weight], block_size=50, **options).step(-20)
        return 1 - weight.double().mean().item()

    assert moved(torch.bfloat16) == pytest.approx(moved(torch.float32), rel=0.05)
    assert moved(torch.bfloat16, stochastic_rounding=False) == 0


def test_a_tensor_frozen_mid_run_stays_and_its_stale_gradient_is_ignored():
    optimizer, twin = stepped(5, block_size=100), stepped(5, block_size=100)
    frozen = optimizer.weights[1].requires_grad_(False)
    before, twin.weights[1].grad = frozen.clone(), None
    optimizer.step(1.0)
    twin.step(1.0)
    assert not torch.equal(twin.weights[1], before)
    assert_same(optimizer.weights, [twin.weights[0], before, *twin.weights[2:]])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["error", "gradient"])
def test_a_non_finite_update_is_skipped_and_reported(device, where, bad):
    optimizer, twin = stepped(31, device=device), stepped(31, device=device)
    if where == "gradient":
        optimizer.weights[2].grad[0, 3] = bad

    def step_and_save():
        optimizer.step(bad if where == "error" else 1.0)
        optimizer.state_dict()

    with pytest.warns(NonFiniteGradientWarning, match="^1 updates were skipped"):
        step_and_save()
    assert_same(optimizer.weights, twin.weights)
    assert_same(optimizer.covariance(), twin.covariance())


def test_a_covariance_that_is_not_positive_never_moves_the_weights():
    optimizer = stepped(1)
    saved, before = through_a_file(optimizer.state_dict()), snapshot(optimizer)
    saved["state"][0]["covariance"] *= -1
    optimizer.load_state_dict(saved)
    with pytest.warns(NonFiniteGradientWarning, match="gain not positive"):
        optimizer.step(1.0)
    assert_same(optimizer.weights, before["weights"])


def test_results_do_not_depend_on_the_thread_count():
    results = []
    for count in 1, 3:
        optimizer = LKFOptimizer([torch.nn.Parameter(torch.ones(30, 50).double())], block_size=1200)
        with threads(count):
            steps(optimizer, range(35))
        results.append(snapshot(optimizer))
    assert_same_snapshot(*results)


def test_a_step_is_silent_takes_an_attached_error_and_tells_autograd(capfd):
    model = network()
    prediction, random_state = model(torch.ones(2)), torch.get_rng_state()
    prediction.backward(retain_graph=True)
    LKFOptimizer(model.parameters()).step(1 - prediction)
    assert_same(torch.get_rng_state(), random_state)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        prediction.backward()


@pytest.mark.parametrize("stop", [0, 5, 32, 45])
def test_a_resumed_run_is_bit_identical(real_device, dtype, stop):
    optimizer = stepped(stop, dtype, real_device, kalman_nue=0.9)
    optimizer.set_grad_prefactor(3)
    resumed = stepped(2, dtype, real_device)
    saved = through_a_file(optimizer.state_dict())
    before = copy.deepcopy(saved["state"])
    resumed.load_state_dict(saved)
    for ours, theirs in zip(resumed.weights, optimizer.weights, strict=True):
        ours.detach().copy_(theirs.detach())
    copies = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for each in optimizer, *copies:
        steps(each, range(stop, 70))
        assert_same(snapshot(each)["weights"], snapshot(optimizer)["weights"])
    assert_same(resumed.covariance(), optimizer.covariance())
    assert resumed.covariance()[0].dtype == torch.float64
    tensors = "covariance", "deferred", "scalars"
    assert_same(
        *(
            [s[name] for s in state.values() for name in tensors]
            for state in (saved["state"], before)
        )
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda group, state: group.update(format_version=2), "upgrade"),
        (lambda group, state: group.update(block_size=21), "block_size is 21 there and 20 here"),
        (lambda group, state: state["layout"].update({"tensor 0": [2, 13]}), r"\[2, 13\] there"),
        (
            lambda group, state: state.update(covariance=state["covariance"].float()),
            "covariance does",
        ),
        (
            lambda group, state: state.update(deferred=state["deferred"][1:]),
            "deferred does not fit",
        ),
        (lambda group, state: state["covariance"].fill_(math.nan), "covariance holds a NaN"),
        (lambda group, state: state["scalars"].zero_(), "forgetting of 0"),
        (lambda group, state: state.update(step=-1), "step must be"),
        (lambda group, state: state.update(extra=1), "would drop"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(damage, message):
    saved = through_a_file(stepped(5).state_dict())
    damage(saved["param_groups"][0], saved["state"][0])
    assert_refused(stepped(2), saved, message)


def test_another_optimizers_checkpoint_is_refused():
    assert_refused(stepped(2), torch.optim.SGD(network().parameters()).state_dict(), "another kind")


@pytest.mark.parametrize(
    "option", [{"kalman_lambda": 0}, {"kalman_nue": 1.5}, {"block_size": 0}, {"p0_weight": -1}]
)
def test_bad_options(option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name} must be .* not {value}"):
        stepped(0, **option)


def test_bad_calls_change_nothing():
    model = network()
    optimizer, x = LKFOptimizer(model.parameters()), torch.ones(3, 2)
    steps(optimizer, range(2))
    before = snapshot(optimizer)
    for call, message in [
        (lambda: optimizer.add_param_group({"params": torch.ones(1)}), "one parameter group"),
        (lambda: optimizer.step(torch.ones(2)), "one number"),
        (lambda: optimizer.set_grad_prefactor(0), "grad_prefactor must be"),
        (lambda: optimizer.update(model(x), x), r"shape \[3, 2\] and the prediction \[3, 1\]"),
        (lambda: optimizer.update(model(x).detach(), x[:, 0]), "no graph"),
        (lambda: optimizer.update(model(x[:0]), x[:0, 0]), "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_snapshot(snapshot(optimizer), before)


def test_a_covariance_that_cannot_fit_is_refused_with_a_block_size_that_would():
    weight = torch.nn.Parameter(torch.ones(1).expand(5 * 10**6))
    with pytest.raises(ValueError, match=r"would need 2,001,300,000,016 bytes") as caught:
        LKFOptimizer([weight], block_size=100_000)
    advised = int(re.search(r"block_size=(\d+) would fit", str(caught.value))[1])
    assert LKFOptimizer([weight], block_size=advised).memory_usage() == {}
    with pytest.raises(ValueError, match="no block_size fits"):
        LKFOptimizer([torch.nn.Parameter(torch.ones(1).expand(10**13))])


def test_memory_usage():
    entries = 20 * 21 // 2 + 6 * 7 // 2 + 13 * 14 // 2 + 14 * 15 // 2
    assert stepped(1).memory_usage() == {"covariance": 8 * entries, "deferred": 8 * (32 * 53 + 2)}


def test_two_and_three_ranks_equal_one_and_pass_checkpoints_on(tmp_path):
    lkf_cases.go_on(tmp_path)
    run_ranks(2, tmp_path, lkf_cases.shared_cases, tmp_path)
    run_ranks(3, tmp_path, lkf_cases.shared_cases, tmp_path)
    passed_on = lkf_cases.go_on(tmp_path)
    single = LKFOptimizer(lkf_cases.Potential().parameters(), block_size=8)
    steps(single, range(84))
    assert distance(*(parameters_to_vector(o.weights) for o in (passed_on, single))) < 1e-12


def test_weights_may_be_out_of_reach_but_not_hidden_by_checkpointing():
    body, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    optimizer = LKFOptimizer([*body.parameters(), *head.parameters()])
    x = torch.ones(2, requires_grad=True)
    for call in optimizer.uncertainty, lambda y: optimizer.update(y, torch.ones(1)):
        with pytest.raises(ValueError, match="use_reentrant=False"):
            call(head(checkpoint(body, x, use_reentrant=True)))
        call(x[:1] * 2)
    assert optimizer.updates == 1
