"""Which calls K-FAC's hooks see, and what they leave alone."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from kfac_dist import KFACPreconditioner
from support.data import assert_same, distance, through_a_file
from support.kfac_cases import gradients_of
from support.kfac_loop import EVERY_STEP, factors, preconditioned, stepped
from support.optimizers import loss_of, make_model


def test_heads_that_take_turns_are_all_observed_also_after_a_restart():
    def run(steps, saved=None):
        torch.manual_seed(0)
        heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))
        kfac = KFACPreconditioner(heads, factor_update_steps=2, inv_update_steps=6)
        if saved:
            kfac.load_state_dict(through_a_file(saved))
        for step in steps:
            heads.zero_grad()
            heads[step % 2](torch.arange(4.0) * step / 9).square().sum().backward()
            kfac.step()
        return kfac.state_dict()

    early, late = run(range(41)), run(range(90))
    assert_same(run(range(41, 90), early)["layers"], late["layers"])
    for name in "01":
        assert early["layers"][name]["seen"]
        assert not early["layers"][name]["A"].equal(late["layers"][name]["A"])


def test_a_graph_that_was_compiled_without_hooks_is_not_reused():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x).sin()

    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        for model in Wrapper(), Wrapper():
            compiled = torch.compile(model, backend="eager")
            compiled(torch.ones(4))
            kfac = KFACPreconditioner(compiled)
            compiled(torch.ones(4)).sum().backward()
            kfac.step()
            assert kfac.state_dict()["layers"]["layer"]["seen"]


def test_pruned_and_parametrized_layers_are_left_as_they_are():
    model = nn.Sequential(*(nn.Linear(30, 30) for _ in range(3)))
    prune.l1_unstructured(model[0], "bias", 0.5)
    nn.utils.parametrizations.spectral_norm(model[1])
    before = copy.deepcopy(model.state_dict())
    assert KFACPreconditioner(model).state_dict()["layers"].keys() == {"2"}
    assert_same(model.state_dict(), before)


def test_loading_under_inference_mode_leaves_ordinary_tensors():
    kfac = KFACPreconditioner(layer := nn.Linear(4, 4), factor_update_steps=1)
    for _ in range(2):
        layer(torch.randn(8, 4)).square().mean().backward()
        kfac.step()
        with torch.inference_mode():
            kfac.load_state_dict(kfac.state_dict())
    assert kfac.steps == 2


def test_a_frozen_bias_inference_inputs_and_functorch_do_no_harm():
    layer = nn.Linear(4, 4)
    kfac = KFACPreconditioner(layer)
    layer.bias.requires_grad_(False)
    torch.func.vmap(torch.func.jacrev(layer))(torch.ones(3, 4))
    with torch.inference_mode():
        x = torch.randn(8, 4)
    with torch.autocast("cpu"):
        layer(x).square().mean().backward()
    raw = layer.weight.grad.clone()
    kfac.step()
    assert torch.cosine_similarity(layer.weight.grad.flatten(), raw.flatten(), 0) > 0
    assert distance(layer.weight.grad, raw) > 0.01


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_rows_that_get_a_gradient_count(real_device, reentrant):
    (model, kfac), (twin, plain) = (preconditioned(device=real_device) for _ in range(2))
    x = torch.randn(300, 67, device=real_device, requires_grad=True)
    model(x + 5).sum().backward()
    model.zero_grad()
    kfac.reset_batch()
    with torch.no_grad():
        model(x + 1)
    model(x + 2)
    checkpoint(model, x, use_reentrant=reentrant).square().mean().backward()
    twin(x).square().mean().backward()
    kfac.step()
    plain.step()
    assert_same(factors(kfac), factors(plain))
    assert_same(gradients_of(model), gradients_of(twin))


def test_checkpointed_activations_are_not_held():
    model, _kfac = preconditioned()
    hidden = []
    model[1].register_forward_hook(
        lambda *call: hidden.append(weakref.ref(call[2].untyped_storage()))
    )
    loss = checkpoint(model, torch.randn(300, 67), use_reentrant=False).sum()
    assert loss.requires_grad
    assert hidden[0]() is None


def test_an_input_that_changes_after_its_use_under_autocast():
    layer, x = nn.Linear(30, 30, bias=False), torch.randn(2, 30)
    kfac, before = KFACPreconditioner(layer, factor_decay=0), x.clone()
    with torch.autocast("cpu"):
        x += layer(x)
        x.sum().backward()
        kfac.step()
    assert distance(kfac.state_dict()["layers"][""]["A"], before.T @ before / 2) < 1e-6


def test_copies_of_the_model_are_not_observed_and_hooks_go_with_the_preconditioner():
    (model, kfac), (twin, plain) = preconditioned(), preconditioned()
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        loss_of(clone, 5).backward()
    assert_same(stepped(model, kfac, [0]), stepped(twin, plain, [0]))
    entries = sum(n * (n + 1) // 2 for n in (68, 131, 132, 1))
    assert kfac.memory_usage() == {"factors": 4 * entries, "decompositions": 8 * entries}
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(kfac)
    plain.remove()
    del kfac
    assert not model[0]._forward_hooks
    assert not twin[0]._forward_hooks


def test_a_compiled_model():
    model = make_model()
    compiled = torch.compile(model, backend="aot_eager")
    kfac = KFACPreconditioner(compiled, **EVERY_STEP)
    assert distance(stepped(compiled, kfac, range(3)), stepped(*preconditioned(), range(3))) < 1e-5
    assert list(kfac.state_dict()["layers"]) == ["0", "2"]
