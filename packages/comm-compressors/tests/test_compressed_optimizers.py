"""The centralized and decentralized optimizers in one process."""

import copy
import math
import pickle
import weakref
from fractions import Fraction

import pytest
import torch

import comm_compressors as cc
import cuda_tools
from benchmarks.harness import peak_bytes
from support import gossip_cases
from support.data import LAYOUTS, assert_same, through_a_file
from support.optimizers import loss_of, make_model, random_gradients, step_all, train


@pytest.mark.parametrize(
    "options", [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}]
)
def test_without_compression_it_is_sgd_with_each_groups_options(real_device, options):
    models = make_model(device=real_device), make_model(device=real_device)
    for model, kind in zip(models, (cc.EFSignSGD, torch.optim.SGD), strict=True):
        groups = [
            {"params": model[0].parameters(), "min_size": 10**6},
            {"params": model[2].parameters(), "lr": 0.003},
        ]
        train(model, kind(groups, 0.01, weight_decay=0.1, **options), range(10))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_dgcs_warm_up():
    weight = torch.nn.Parameter(torch.zeros(1024))
    optimizer, moved = cc.DGC([weight], 1, compressor=cc.TopK(0.01), warmup_steps=6, min_size=0), []
    for _ in range(8):
        weight.detach().zero_()
        weight.grad = torch.randn(1024)
        optimizer.step()
        moved.append(weight.count_nonzero().item())
    assert moved == [256, 256, 64, 64, 16, 16, 10, 10]


@pytest.mark.parametrize("method", gossip_cases.METHODS)
def test_each_method_is_a_real_optimizer(real_device, method):
    model = make_model(device=real_device)
    model[0].weight.data = (
        LAYOUTS["transposed"](model[0].weight.data.flatten()).reshape(131, 67).T.contiguous().T
    )
    optimizer = gossip_cases.METHODS[method](model[0].parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    first = optimizer.param_groups[0]["lr"]
    train(model, optimizer, range(2))
    scheduler.step()
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.param_groups[0]["lr"] == first / 2
    twin, copied = copy.deepcopy((model, optimizer))
    train(twin, copied, range(3))
    for step in range(3):

        def closure(step=step):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            return step

        assert optimizer.step(closure) == step
    assert_same(model.state_dict(), twin.state_dict())
    assert not model[2].weight.equal(make_model(device=real_device)[2].weight)
    assert sum(optimizer.memory_usage().values()) > 0 or method == "dpsgd"
    with pytest.raises(cuda_tools.CheckpointError):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())


@pytest.mark.parametrize("method", ["ef_sign", "choco"])
def test_checkpoint_hooks_see_the_whole_state(method):
    model, calls = make_model(), []
    train(model, optimizer := gossip_cases.METHODS[method](model.parameters()), [0])
    plain = optimizer.state_dict()
    optimizer.register_state_dict_pre_hook(calls.append)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved.pop("wrapped"))
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert saved["wrapped"].keys() == plain.keys()
    assert calls == [optimizer, optimizer]


def test_gossip_state_follows_its_weight_through_the_groups():
    weights = [torch.nn.Parameter(torch.full((200,), float(n))) for n in range(3)]
    optimizer = gossip_cases.METHODS["ecd"]([{"params": [weight]} for weight in weights])
    optimizer.step()
    del optimizer.param_groups[0]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert [weight.unique().item() for weight in weights] == [0, 1, 2]
    weights[2].data = torch.full((300,), 5.0)
    optimizer.step()
    assert [weight.unique().item() for weight in weights] == [0, 1, 5]


def test_choco_rolls_back_after_diverging():
    model = make_model()
    train(model, optimizer := gossip_cases.METHODS["choco"](model.parameters()), [0])
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    model[0].bias.detach()[3] = math.inf
    optimizer.step()
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["gossip"]["state"], saved["gossip"]["state"])


@pytest.mark.parametrize("method", gossip_cases.METHODS)
def test_inference_mode_leaves_no_trace(method):
    results = []
    for inferring in False, True:
        model = make_model()
        train(model, optimizer := gossip_cases.METHODS[method](model.parameters()), [0])
        with torch.inference_mode(inferring):
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
        train(model, optimizer, range(2))
        results.append(model.state_dict())
    assert_same(*results)


def test_ecd_refuses_noise_that_outgrows_the_weights():
    weight = torch.nn.Parameter(torch.ones(256, 256))
    with pytest.raises(ValueError, match=r"more noise .* \[256, 256\]"):
        gossip_cases.around(cc.ECD, compressor=cc.QSGD(8))([weight]).step()
    assert weight.eq(1).all()


def test_diverged_weights_are_an_error_before_they_spread():
    model = make_model()
    optimizer = gossip_cases.METHODS["dpsgd"](model.parameters())
    model[0].bias.detach()[3] = math.inf
    with pytest.raises(FloatingPointError, match="non-finite weights"):
        optimizer.step()


@pytest.mark.parametrize("option", [{"warmup_steps": 6}, {"mask_momentum": True}])
def test_a_later_group_has_its_own_options(option):
    def stepped(groups_of):
        weights = [torch.nn.Parameter(torch.zeros(1024)) for _ in range(2)]
        optimizer = cc.DGC(
            groups_of(weights), 1, compressor=cc.TopK(0.01), momentum=0.5, min_size=0
        )
        step_all([optimizer], [0, 0, 1])
        return weights

    first, second = stepped(lambda w: [{"params": w[:1]}, {"params": w[1:], **option}])
    assert_same(
        stepped(lambda w: [{"params": w[:1], **option}, {"params": w[1:]}]), [second, first]
    )
    assert not first.equal(second)


@pytest.mark.parametrize("method", gossip_cases.METHODS)
def test_a_step_follows_changes_to_the_model(method):
    """A copy has no plan from earlier steps."""
    model = make_model()
    optimizer = gossip_cases.METHODS[method](model.parameters())
    for change in (
        lambda: model[0].bias.requires_grad_(False),
        lambda: model[0].bias.requires_grad_(True),
        lambda: setattr(model[0].weight, "data", model[0].weight.data.T.contiguous().T),
        model.bfloat16,
        lambda: optimizer.param_groups[0].update(seed=5),
        lambda: setattr(getattr(optimizer, "compressor", cc.Sign()), "density", Fraction(1, 2)),
        lambda: setattr(getattr(optimizer, "compressor", cc.Sign()), "density", Fraction(1, 4)),
    ):
        train(model, optimizer, [0])
        change()
        twin, copied = copy.deepcopy((model, optimizer))
        train(model, optimizer, [1, 2])
        train(twin, copied, [1, 2])
        assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("method", ["ef_sign", "dgc", "dpsgd", "deep_squeeze", "dcd"])
def test_a_step_holds_no_copy_of_the_model(method):
    weights = [torch.nn.Parameter(torch.zeros(300, 100)) for _ in range(40)]
    random_gradients(weights)
    with gossip_cases.small_batches():
        optimizer = gossip_cases.METHODS[method](weights)
        optimizer.step()
    assert peak_bytes(optimizer.step, torch.device("cpu")) < 8 * weights[0].nbytes
    assert optimizer.memory_usage()["scratch"] == 0


@pytest.mark.parametrize("method", ["dpsgd", "choco", "deep_squeeze", "dcd"])
def test_gossip_keeps_what_was_done_to_the_weights_between_steps(method):
    weight = torch.nn.Parameter(torch.randn(1000))
    optimizer = gossip_cases.METHODS[method]([weight])
    optimizer.step()
    weight.detach().clamp_(-0.5, 0.5)
    optimizer.step()
    assert weight.abs().max() < 0.6


def test_kept_buffers_fit_their_messages_and_are_counted():
    first, *others = (torch.nn.Parameter(torch.zeros(192)) for _ in range(9))
    inner = torch.optim.SGD([{"params": first, "min_size": 999}, {"params": others}])
    optimizer = cc.Choco(inner, compressor=cc.TopK(k=2), topology="ring", min_size=0)
    with gossip_cases.small_batches():
        for _ in range(3):
            optimizer.step()
    assert optimizer.memory_usage()["scratch"] == 4 * 192 + (16 + 4 * 192) + 8 * (16 + 16)


def test_ecd_keeps_weights_whose_mean_overflows():
    weight = torch.nn.Parameter(torch.full((1,), 3e38))
    optimizer = cc.ECD(torch.optim.SGD([weight], 1), compressor=cc.Half(), topology="ring")
    optimizer.step()
    weight.detach().zero_()
    weight.grad = torch.full((1,), -3e38)
    with pytest.raises(FloatingPointError, match="non-finite weights"):
        optimizer.step()
    assert weight == 3e38


def test_gossip_keeps_the_largest_weights(real_device, dtype):
    values = torch.tensor([1, torch.finfo(dtype).min], dtype=dtype, device=real_device)
    weight = torch.nn.Parameter(values.clone())
    gossip_cases.METHODS["dpsgd"]([weight]).step()
    assert_same(weight.detach(), values)


def test_a_value_beyond_its_code_counts_as_zero(real_device):
    weight = torch.nn.Parameter(torch.zeros(2, device=real_device))
    optimizer = cc.DGC([weight], 1, compressor=cc.Half(torch.float16), min_size=0)
    weight.grad = weight.new_tensor([1e5, 1])
    with pytest.warns(cuda_tools.NonFiniteGradientWarning):  # noqa: PT031
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    weight.grad.fill_(1)
    optimizer.step()
    assert weight.tolist() == [-1, -2]


@pytest.mark.parametrize("method", ["ef_sign", "deep_squeeze"])
def test_a_refused_step_moves_nothing(method):
    model = make_model()
    with gossip_cases.small_batches():
        train(model, optimizer := gossip_cases.METHODS[method](model.parameters()), [0])
        model[2].double()
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(TypeError, match="float64"):
            optimizer.step()
    assert_same(model.state_dict(), before)


def test_loading_frees_the_old_residuals():
    model = make_model()
    train(model, optimizer := gossip_cases.METHODS["ef_sign"](model.parameters()), [0])
    old = weakref.ref(optimizer.state[model[0].weight]["residual"])
    optimizer.load_state_dict(optimizer.state_dict())
    assert old() is None


def test_a_pickle_holds_each_joined_state_once():
    weights = [torch.nn.Parameter(torch.zeros(1000)) for _ in range(50)]
    optimizer = gossip_cases.around(cc.DCD, compressor=cc.Half())(weights)
    optimizer.step()
    for pickled in optimizer, optimizer.state_dict():
        assert len(pickle.dumps(pickled)) < 4 * 50 * weights[0].nbytes


def test_gossip_wraps_an_optimizer_that_needs_the_closure():
    weight, calls = torch.nn.Parameter(torch.zeros(3)), []
    optimizer = cc.DPSGD(inner := torch.optim.LBFGS([weight]), topology="ring")

    def closure():
        optimizer.zero_grad()
        calls.append(loss := (weight - 2).square().sum())
        loss.backward()
        return loss

    assert optimizer.step(closure) == 12
    assert len(calls) == inner.state[weight]["func_evals"]
    torch.testing.assert_close(weight.detach(), torch.full((3,), 2.0))


def test_ecd_follows_a_new_min_size():
    weight = torch.nn.Parameter(torch.randn(200))
    optimizer = gossip_cases.METHODS["ecd_sparse"]([weight])
    optimizer.step()
    optimizer.param_groups[0]["min_size"] = 999
    before = weight.detach().clone()
    for _ in range(3):
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    torch.testing.assert_close(weight.detach(), before)


def test_frozen_tensors_keep_only_their_own_state():
    weights = [torch.nn.Parameter(torch.zeros(100)) for _ in range(20)]
    optimizer = gossip_cases.around(cc.Choco, compressor=cc.Half())(weights)
    for weight in weights[1:]:
        weight.requires_grad_(False)
        optimizer.step()
    tensors = (tensor for state in optimizer._states.values() for tensor in state.values())
    storages = {its.data_ptr(): its.nbytes() for its in map(torch.Tensor.untyped_storage, tensors)}
    assert sum(storages.values()) == optimizer.memory_usage()["gossip"]
    weights[0].requires_grad_(False)
    with pytest.raises(ValueError, match="no weights to train"):
        optimizer.step()


def test_a_step_that_cannot_move_the_weights_is_not_counted():
    weight = torch.nn.Parameter(torch.zeros(1).expand(5))
    optimizer = cc.EFSignSGD([weight], 1)
    weight.grad = torch.ones(5)
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert optimizer.state[weight]["step"] == 0
