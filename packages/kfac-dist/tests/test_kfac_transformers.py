"""Hugging Face's models."""

import pytest
import torch
import transformers

from kfac_dist import KFACPreconditioner

MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=16)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
        )
    ),
}
EXPECTED = {
    "gpt2": ["transformer.h.1.attn.c_attn", "tied across roles in transformer.wte, lm_head"],
    "llama": [
        "(as model.layers.1.self_attn.q_proj)",
        "(as model.layers.1.mlp.gate_proj)",
        "32000 (diagonal)",
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_with_autocast_accumulation_and_checkpointing(name):
    model, scaler = MODELS[name]().train(), torch.amp.GradScaler("cpu")
    model.activation_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    kfac = KFACPreconditioner(model, optimizer=optimizer, grad_scaler=scaler)
    batches, losses = torch.randint(20, (2, 4, 16)), []
    for _ in range(25):
        optimizer.zero_grad()
        for tokens in batches:
            with torch.autocast("cpu"):
                loss = model(tokens, labels=tokens).loss
            scaler.scale(loss / 2).backward()
        scaler.unscale_(optimizer)
        kfac.step()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert all(text in kfac.summary() for text in EXPECTED[name])
    assert "no call" not in kfac.summary()
