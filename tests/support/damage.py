"""Damaging one random place in nested containers."""

import dataclasses
import math

import torch

_ANYTHING = [None, "text", -1, 1 << 70, math.nan, []]
_NUMBERS = [0, 1, -1, 7, 65537, (1 << 31) + 5, 1 << 62, 0.5, math.inf, -math.inf, math.nan]


def _overwritten(tensor, draw):
    copy = tensor.clone(memory_format=torch.contiguous_format)
    floats = tensor.is_floating_point()
    values = [math.nan, math.inf] if floats else [-1, 127] if tensor.is_signed() else [255]
    copy.view(-1)[draw.randrange(len(copy.view(-1)) or 1) :][:1] = draw.choice(values)
    return copy


_TENSORS = [
    lambda t, draw: t.reshape(-1)[: draw.randrange(t.numel() or 1)].clone(),
    lambda t, draw: t.reshape(-1).repeat(2),
    lambda t, draw: t[None],
    lambda t, draw: t.to(draw.choice([torch.float64, torch.float16, torch.int64, torch.uint8])),
    lambda t, draw: t.new_zeros(()).expand(t.shape),
    lambda t, draw: t.to("meta"),
    lambda t, draw: t.to_sparse(),
    _overwritten,
    _overwritten,
]


def _children(value):
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _rebuilt(value, children):
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **children)
    if hasattr(value, "_fields"):
        return type(value)(*children.values())
    return children if isinstance(value, dict) else type(value)(children.values())


def places(value, path=()):
    """Yield the path and value of everything inside."""
    for key, child in _children(value).items():
        yield (*path, key), child
        yield from places(child, (*path, key))


def tensors_in(value):
    return [child for _, child in places(value) if isinstance(child, torch.Tensor)]


def replaced(value, path, new=dataclasses.MISSING):
    """Return a copy with `new` at a path, or without that entry."""
    children, (key, *rest) = dict(_children(value)), path
    if rest:
        children[key] = replaced(children[key], rest, new)
    elif new is dataclasses.MISSING:
        del children[key]
    else:
        children[key] = new
    return _rebuilt(value, children)


def damaged(value, draw, *, keep_types=False):
    """Return a damaged copy, which shares all else with the original, and a description."""
    kinds = torch.Tensor | int | float if keep_types else object
    found = [(path, old) for path, old in places(value) if isinstance(old, kinds)]
    tensors = [(path, old) for path, old in found if isinstance(old, torch.Tensor)]
    path, old = draw.choice(draw.choice([found, tensors or found]))
    if not keep_types and draw.random() < 0.3:
        if draw.random() < 0.4 and isinstance(path[-1], str):
            return replaced(value, path), f"{path} is missing"
        new = draw.choice(_ANYTHING)
    elif isinstance(old, torch.Tensor):
        new = draw.choice(_TENSORS)(old, draw)
    else:
        new = draw.choice(_NUMBERS)
    return replaced(value, path, new), f"{path} is {str(new)[:200]}"
