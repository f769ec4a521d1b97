"""Each layer's factors and gradient equal those built row by row from the definition."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from kfac_dist import KFACPreconditioner
from support.data import distance


class Conv1D(nn.Module):
    """The interface of Hugging Face's layer. test_kfac_transformers.py runs the real one."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.nf, self.weight = outputs, nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


LAYERS = {
    "linear": (lambda: nn.Linear(5, 4), (6, 5)),
    "linear_on_tokens": (lambda: nn.Linear(5, 4), (2, 3, 2, 5)),
    "linear_on_a_vector": (lambda: nn.Linear(5, 4, bias=False), (5,)),
    "hugging_face": (lambda: Conv1D(4, 5), (2, 3, 5)),
    "convolution": (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 2, 5, 4)),
    "strided_and_dilated": (lambda: nn.Conv2d(2, 3, (3, 2), (2, 1), (2, 0), 2), (2, 2, 6, 5)),
    "same_with_an_even_kernel": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same"), (2, 2, 4, 5)),
    "valid_and_unbatched": (lambda: nn.Conv2d(2, 3, 2, padding="valid", bias=False), (2, 4, 4)),
    "reflected": (lambda: nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="reflect"), (2, 2, 4, 4)),
    "circular_same": (
        lambda: nn.Conv2d(2, 3, 2, padding="same", padding_mode="circular"),
        (2, 2, 3, 3),
    ),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), (2, 4, 3, 3)),
    "depthwise": (lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False), (2, 3, 4, 4)),
    "one_dimension": (lambda: nn.Conv1d(2, 3, 3, 2, 2, padding_mode="replicate"), (2, 2, 7)),
    "one_dimension_unbatched": (lambda: nn.Conv1d(2, 3, 2, padding="same"), (2, 7)),
    "embedding": (lambda: nn.Embedding(7, 4), (3, 5)),
    "padded_embedding": (lambda: nn.Embedding(7, 4, padding_idx=2), (3, 5)),
}


def as_matrix(layer, weight, bias=None):
    if isinstance(layer, Conv1D | nn.Embedding):
        weight = weight.T
    matrix = weight.flatten(1) if bias is None else torch.cat([weight.flatten(1), bias[:, None]], 1)
    return matrix.unflatten(0, (getattr(layer, "groups", 1), -1)).double().cpu()


def by_row(layer, output):
    """Arrange outputs as [row, group, channel]."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        output = output.movedim(-1 - len(layer.stride), -1)
    return output.reshape(-1, output.shape[-1]).unflatten(1, (getattr(layer, "groups", 1), -1))


def input_rows(layer, x):
    """A row's a is the gradient of one of its outputs by that output's weights."""
    if isinstance(layer, nn.Embedding):
        return nn.functional.one_hot(x.flatten().cpu(), 7)[:, None].double()
    outputs = by_row(layer, layer(x))[..., 0].sum(1)
    gradients = (
        torch.autograd.grad(y, list(layer.parameters()), retain_graph=True) for y in outputs
    )
    return torch.stack([as_matrix(layer, *gradient)[:, 0] for gradient in gradients])


def solved(a, g, gradient, method, damping):
    identity = [torch.eye(len(factor)) for factor in (a, g)]
    if method == "eigen":
        curvature = torch.kron(g, a) + damping * torch.kron(*identity)
    else:
        pi = (a.diag().mean() / g.diag().mean()).sqrt()
        shifts = (
            (damping**0.5 * pi, damping**0.5 / pi) if method == "inverse_pi" else (damping, damping)
        )
        curvature = torch.kron(g + shifts[1] * identity[1], a + shifts[0] * identity[0])
    return torch.linalg.solve(curvature, gradient.flatten()).view_as(gradient)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("limit", [8192, 3])
@pytest.mark.parametrize("method", ["eigen", "inverse", "inverse_pi"])
@pytest.mark.parametrize("kind", LAYERS)
def test_against_the_definition(real_device, kind, method, limit):
    make, shape = LAYERS[kind]
    layer = make().to(real_device)
    x = (torch.randint(7, shape) if "embedding" in kind else torch.randn(shape)).to(real_device)
    if x.ndim == 4 and method == "inverse":
        x, layer = (
            x.to(memory_format=torch.channels_last),
            layer.to(memory_format=torch.channels_last),
        )
    elif x.ndim > 1 and method == "inverse_pi":
        x = x.mT.contiguous().mT
    with torch.backends.cudnn.flags(allow_tf32=False):
        a_rows = input_rows(layer, x)
        options = {"damping": 0.1, "factor_decay": 0, "kl_clip": None, "max_factor_size": limit}
        kfac = KFACPreconditioner(layer, compute_method=method, **options)
        output = layer(x)
        slopes = torch.randn(output.shape).to(output)
        g = slopes * (output.detach() > 0) / len(a_rows)
        ((output.relu_() * slopes).sum() / len(a_rows)).backward()
    if kind == "padded_embedding":
        g[x == 2] = 0
    g_rows = by_row(layer, g).double().cpu()
    factors = [torch.einsum("rgi,rgj->gij", rows, rows) for rows in (a_rows, g_rows)]
    factors = [factors[0] / len(a_rows), factors[1] * len(a_rows)]
    gradient = as_matrix(layer, *(weight.grad for weight in layer.parameters())).clone()
    assert distance(torch.einsum("rgi,rgj->gij", g_rows, a_rows), gradient) < 1e-5

    kfac.step()
    for number, name in enumerate("AG"):
        expected = factors[number]
        if expected.shape[1] > limit or (name == "A" and "embedding" in kind):
            expected = expected.diagonal(dim1=1, dim2=2)
            factors[number] = expected.diag_embed()
        actual = kfac.state_dict()["layers"][""][name]
        assert actual.shape == expected.squeeze(0).shape
        assert distance(actual, expected) < 1e-5
    expected = torch.stack(
        [solved(*group, method, 0.1) for group in zip(*factors, gradient, strict=True)]
    )
    assert (
        distance(as_matrix(layer, *(weight.grad for weight in layer.parameters())), expected) < 1e-4
    )


def test_uses_of_one_weight_are_pooled():
    first, second, single = (nn.Linear(4, 3) for _ in range(3))
    second.weight, second.bias = first.weight, first.bias
    single.load_state_dict(first.state_dict())
    pooled, alone = KFACPreconditioner(nn.ModuleList([first, second])), KFACPreconditioner(single)
    x = torch.randn(9, 4)
    torch.cat([first(x[:2]), second(input=x[2:5]), first(x[5:])]).square().mean().backward()
    single(x).square().mean().backward()
    pooled.step()
    alone.step()
    assert list(pooled.state_dict()["layers"]) == ["0"]
    assert distance(first.weight.grad, single.weight.grad) < 1e-5


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_is_left_alone_keeps_its_gradient_and_is_listed():
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(8, 8),
            "block": nn.TransformerEncoderLayer(8, 2, 16),
            "skipped": nn.Linear(8, 8),
            "frozen": nn.Linear(8, 8),
            "scaled": Scaled(8, 8),
            "normed": parametrizations.weight_norm(nn.Linear(8, 8)),
            "head": nn.Linear(8, 8, bias=False),
        }
    )
    model.head.weight = model.tokens.weight
    model.frozen.weight.requires_grad_(False)
    model.block.linear2.bias.requires_grad_(False)
    kfac = KFACPreconditioner(model, skip_layers=["^skip"])
    nn.Sequential(*model.values())(torch.randint(8, (5, 2))).square().mean().backward()
    before = {name: w.grad.clone() for name, w in model.named_parameters() if w.requires_grad}
    kfac.step()
    changed = {
        name for name, grad in before.items() if not model.get_parameter(name).grad.equal(grad)
    }
    assert changed == {"block.linear1.weight", "block.linear1.bias", "block.linear2.weight"}
    table, listed = kfac.summary().split("\n\nLeft alone:\n")
    assert table.splitlines()[1].split() == ["block.linear1", "9", "16", "0", "0.00"]
    reasons = dict(line.split(": ") for line in listed.splitlines())
    assert reasons.keys() == dict(model.named_parameters()).keys() - changed
    for name, reason in {
        "tokens.weight": "tied across roles in tokens, head",
        "block.self_attn.in_proj_weight": "MultiheadAttention is not",
        "block.self_attn.out_proj.bias": "no call",
        "block.norm1.weight": "LayerNorm is not",
        "skipped.bias": "skip_layers",
        "frozen.weight": "frozen",
        "scaled.weight": "Scaled is not",
        "normed.bias": "computed from other",
    }.items():
        assert reason in reasons[name]


def test_a_sparse_input_counts_as_its_dense_form():
    x, gradients = torch.randn(6, 8).relu(), []
    for given in x, x.to_sparse():
        torch.manual_seed(0)
        kfac = KFACPreconditioner(model := nn.Linear(8, 4))
        model(given).square().mean().backward()
        kfac.step()
        gradients.append(model.weight.grad)
    assert distance(*gradients) < 1e-5


def test_a_model_can_be_exported_while_it_is_observed():
    kfac, x = KFACPreconditioner(model := nn.Linear(8, 4)), torch.randn(2, 8)
    assert torch.export.export(model, (x,)).module()(x).equal(model(x))
    kfac.remove()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_or_resized_weight_is_an_error(in_place):
    kfac = KFACPreconditioner(table := nn.Embedding(5, 3))
    if in_place:
        table.weight.data = torch.ones(6, 3)
    else:
        table.weight = nn.Parameter(torch.ones(5, 3))
    with pytest.raises(RuntimeError, match="was replaced"):
        table(torch.tensor([1]))
    kfac.remove()
