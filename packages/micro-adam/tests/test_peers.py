"""Live comparisons with other packages. `./run peers:test` installs them."""

import copy
import io

import pytest
import torch
from torch import nn

import micro_adam as ma
from support.optimizers import make_model, step_all

RULES = {
    "AdamW8bit": {"weight_decay": 0.1},
    "SGD8bit": {"momentum": 0.9, "weight_decay": 0.1},
    "RMSprop8bit": {},
    "Adagrad8bit": {},
    "Lion8bit": {"weight_decay": 0.1},
}


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes").optim


@pytest.mark.parametrize("name", RULES)
def test_float32_state_follows_bitsandbytes(bnb, name):
    ours, theirs = (make_model()[0].weight for _ in range(2))
    options = {"lr": 1e-3, "min_8bit_size": 10**6, **RULES[name]}
    step_all(
        [getattr(ma, name)([ours], **options), getattr(bnb, name)([theirs], **options)], range(20)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("state_bits", "tolerance"), [(32, 1e-4), (8, 0.02)])
def test_a_bitsandbytes_run_can_be_taken_over(bnb, name, state_bits, tolerance):
    model = make_model()
    theirs = getattr(bnb, name)(model.parameters(), lr=1e-2, **RULES[name])
    step_all([theirs], range(10))
    file, start, twin = io.BytesIO(), copy.deepcopy(model), copy.deepcopy(model)
    torch.save(theirs.state_dict(), file)
    ours = getattr(ma, name)(twin.parameters(), lr=5.0, state_bits=state_bits, **RULES[name])
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    step_all([ours, theirs], [10])
    for got, wanted, before in zip(*(m.parameters() for m in (twin, model, start)), strict=True):
        assert (got - wanted).abs().mean() <= tolerance * (wanted - before).abs().mean()


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right"])
@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
def test_galore_follows_galore_torch_through_a_window(proj_type, shape):
    authors = pytest.importorskip("galore_torch")
    ours, theirs = (nn.Parameter(torch.ones(shape)) for _ in range(2))
    group = {"rank": 6, "update_proj_gap": 50, "scale": 0.25, "proj_type": proj_type}
    options = {"lr": 0.01, "weight_decay": 0.1, "no_deprecation_warning": True}
    optimizers = [
        ma.GaLoreAdamW([{"params": [ours], **group}], refresh="svd", **options),
        authors.GaLoreAdamW([{"params": [theirs], **group}], **options),
    ]
    step_all(optimizers, range(50))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_galore_groups_on_language_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for config, matrices in (
        (transformers.LlamaConfig(intermediate_size=32, **sizes), 7),
        (transformers.GPT2Config(**sizes), 4),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config)
        projected, embeddings, _ = ma.galore_groups(model)
        assert len(projected["params"]) == matrices
        assert embeddings["params"][0] is model.get_input_embeddings().weight


def test_the_update_is_closer_to_adamws_than_bitsandbytes_is(bnb):
    """A float32 run supplies 1000 real gradients, and both 8-bit optimizers see the same ones."""
    from pydoc_data.topics import topics

    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 9, 1)
    hidden = nn.Linear(8 * 24, 128), nn.GELU(), nn.Linear(128, 256)
    model = nn.Sequential(nn.Embedding(256, 24), nn.Flatten(), *hidden)
    weights = [weight for weight in model.parameters() if weight.ndim == 2]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    followers = [
        make([nn.Parameter(torch.zeros_like(weight)) for weight in weights], lr=1.0, weight_decay=0)
        for make in (torch.optim.AdamW, ma.AdamW8bit, bnb.AdamW8bit)
    ]
    for _ in range(1000):
        batch = windows[torch.randint(len(windows), (64,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1]).backward()
        for follower in followers:
            for update, weight in zip(follower.param_groups[0]["params"], weights, strict=True):
                update.data.zero_()
                update.grad = weight.grad.clone()
            follower.step()
        optimizer.step()
    for exact, *others in zip(*(f.param_groups[0]["params"] for f in followers), strict=True):
        ours, theirs = (((other - exact).norm() / exact.norm()).item() for other in others)
        print(f"{list(exact.shape)}: {ours:.1%} off, against {theirs:.1%}")
        assert ours < theirs
