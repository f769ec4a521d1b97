"""Choosing which of a model's parameters GaLore projects."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

_HEAD_NAME = re.compile(r"(^|[._])(head|heads|classifier|score|qa_outputs)$")


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _last_layer(model: nn.Module) -> list[nn.Module]:
    layers = [m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))]
    return layers[-1:]


def _heads(model: nn.Module) -> list[nn.Module]:
    """Return the output layers: those so named, or else the last layer that has a matrix."""
    heads: list[nn.Module] = []
    nearly_all = 0.99 * _size(model)
    for name, module in model.named_modules():
        if _HEAD_NAME.search(name):
            # A wrapper may give that name to the whole network.
            heads += _last_layer(module) if _size(module) > nearly_all else [module]
        if callable(getter := getattr(module, "get_output_embeddings", None)) and getter():
            heads.append(getter())
    return heads or _last_layer(model)


def galore_groups(
    model: nn.Module, rank: int = 128, *, exclude: Sequence[str] = (), **options: Any
) -> list[dict[str, Any]]:
    """Return parameter groups that project the hidden layers' weight matrices, and nothing else.

    Embeddings get float32 state, as 8-bit state is reported to be unstable for them in pretraining.
    Output layers, vectors, and tensors whose names lack "weight" are not projected either. Frozen
    parameters are left out, and so are groups that would be empty.

    Args:
        exclude: Parameters whose names contain any of these are not projected.
        options: Further keys of the projected group, such as `scale` or `weight_decay`.
    """
    exclude = [exclude] if isinstance(exclude, str) else exclude
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    embeddings = {parameter for table in tables for parameter in table.parameters()}
    heads = {parameter for head in _heads(model) for parameter in head.parameters()}
    groups: list[dict[str, Any]] = [
        {"params": [], "rank": rank, **options},
        {"params": [], "rank": None, "state_bits": 32},
        {"params": [], "rank": None},
    ]
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()
        wanted = "weight" in name.rpartition(".")[2] and not any(part in name for part in exclude)
        projected = is_matrix and wanted and parameter not in heads
        if parameter.requires_grad:
            groups[1 if parameter in embeddings else 0 if projected else 2]["params"].append(
                parameter
            )
    return [group for group in groups if group["params"]]
