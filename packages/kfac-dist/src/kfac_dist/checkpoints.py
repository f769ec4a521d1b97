"""A layer's entry in a checkpoint. It is the same at any number of ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cuda_tools import checkpoint, checks
from kfac_dist.decomposition import Decomposition
from kfac_dist.factor import Factor, FactorForm
from kfac_dist.layers import Layer
from kfac_dist.options import Options


def layer_entry(
    layer: Layer, seen: bool, seen_last: bool, held: Mapping[Factor, Decomposition]
) -> dict[str, Any]:
    # Defaults are left out, as torch.distributed.checkpoint demands each key of a new state.
    entry: dict[str, Any] = {"seen": seen} | ({} if seen_last else {"seen_last": False})
    for name, factor in layer.factors.items():
        entry[name] = factor.form.to_dense(factor.on(layer.device))
        if factor in held:
            entry[f"{name}_decomposed"] = held[factor]._asdict()
    return entry


class Restored(NamedTuple):
    seen: bool
    seen_last: bool
    averages: dict[Factor, torch.Tensor]
    decompositions: dict[Factor, Decomposition]


def restore_layers(
    layers: list[Layer], saved: Mapping[str, Any], options: Options, *, decomposed: bool
) -> tuple[dict[Layer, Restored], float | None]:
    """Also return the damping of the decompositions, or None if they are not taken over."""
    if (entries := saved.get("layers")) is None:
        return {}, None
    if odd := entries.keys() ^ {layer.name for layer in layers}:
        raise ValueError(f"only one side has the layers {sorted(odd)}")
    decomposed &= saved.get("decomposed", {}).get("method") == options.compute_method
    damping = checks.positive("damping", saved["decomposed"]["damping"]) if decomposed else None
    restored = {}
    for layer in layers:
        with checkpoint.explained(f"the layer {layer.name!r} does not fit"):
            restored[layer] = _restore_layer(
                layer, entries[layer.name], options, decomposed=decomposed
            )
    return restored, damping


def _restore_layer(
    layer: Layer, entry: Mapping[str, Any], options: Options, *, decomposed: bool
) -> Restored:
    """Return checked copies on the layer's device."""
    seen_last = checks.flag("seen_last", entry.get("seen_last", True))
    restored = Restored(checks.flag("seen", entry["seen"]), seen_last, {}, {})
    for name, factor in layer.factors.items():
        _check_tensor(name, entry[name], factor.form.dense_shape)
        restored.averages[factor] = factor.form.from_dense(entry[name].to(layer.device))
        if decomposed and entry.keys() & {"A_decomposed", "G_decomposed"}:
            saved = Decomposition(**entry[f"{name}_decomposed"])
            _check_decomposition(f"{name}_decomposed", saved, factor.form, options)
            restored.decompositions[factor] = saved.to(layer.device).to(
                options.inv_dtype, copy=True
            )
    return restored


def _check_tensor(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    checks.plain_tensor(name, tensor, checks.WIDE_FLOAT_DTYPES)
    checks.has_values(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {list(tensor.shape)} there and {list(shape)} here")
    checks.finite(name, tensor)


def _check_decomposition(
    name: str, saved: Decomposition, form: FactorForm, options: Options
) -> None:
    cuts = form.blocks(len(saved.blocks)) if saved.blocks else []
    for block, rows in zip(saved.blocks, cuts, strict=True):
        _check_tensor(name, block, (form.groups, len(rows), len(rows)))
    if options.compute_method == "eigen" or not saved.blocks:
        _check_tensor(f"the values of {name}", saved.values, (form.groups, form.size))
    elif saved.values is not None:
        raise ValueError(f"{name} has eigenvalues, though it is an inverse")
