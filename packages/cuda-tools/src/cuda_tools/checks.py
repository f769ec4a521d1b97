"""Argument checks whose errors give the value and what would be accepted."""

import contextlib
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch

from cuda_tools import _core
from cuda_tools.backends import call_options, runs_cpu_kernels

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALL_FLOAT_DTYPES = (torch.float64, *FLOAT_DTYPES)
WIDE_FLOAT_DTYPES = (torch.float32, torch.float64)
MAX_BLOCK_SIZE = 1 << 16
_TOO_LARGE = 1e18  # products of two options must fit in float32


def integer(name: str, value: Any, least: int, most: int) -> int:
    """Return `value` as an int, or raise unless it is an integer from `least` to `most`."""
    whole = type(value) is int or (isinstance(value, numbers.Integral) and value is not True)
    if not whole or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def _unwrapped(value: Any) -> Any:
    single = type(value) is not float and isinstance(value, torch.Tensor) and value.numel() == 1
    return value.item() if single else value


def real(name: str, value: Any, least: float = 0, below: float = _TOO_LARGE) -> float:
    """Return a number or one-element tensor as a float, or raise unless it is in the range."""
    value = _unwrapped(value)
    if not isinstance(value, float | numbers.Real) or not least <= float(value) < below:
        raise ValueError(
            f"{name} must be a number, at least {least} and below {below}, not {value!r}"
        )
    return float(value)


def rate(value: Any) -> float:
    """As `real`, for a learning rate. PyTorch's linear schedules can end just below zero."""
    return real("lr", value, -_TOO_LARGE)


def positive(name: str, value: Any, most: float = _TOO_LARGE) -> float:
    """As `real`, for a number above zero and up to `most`."""
    value = _unwrapped(value)
    if not isinstance(value, float | numbers.Real) or not 0 < float(value) <= most:
        raise ValueError(f"{name} must be a number above 0 and at most {most}, not {value!r}")
    return float(value)


def seed(value: Any) -> int:
    return integer("seed", value, 0, (1 << 64) - 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def betas(value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"betas must be a pair such as (0.9, 0.999), not {value!r}")
    return real("betas[0]", value[0], below=1), real("betas[1]", value[1], below=1)


def density(name: str, value: Any) -> float:
    if not isinstance(value, float | numbers.Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be a fraction in (0, 1], such as 0.01, not {value!r}")
    return float(value)


def even_block_size(name: str, value: Any) -> int:
    size = integer(name, value, 2, 1 << 60)
    if size % 2:
        raise ValueError(
            f"{name} must be even, as two codes share a byte; use {size + 1}, not {size}"
        )
    return size


def float_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    """Raise unless `value` is a dense tensor of a dtype that the kernels take."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        *most, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must be {', '.join(most)} or {last}, not {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")


def plain_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    """As `float_tensor`, and raise unless the tensor's memory holds its values as they are."""
    float_tensor(name, value, dtypes)
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(value).__name__}; pass the plain tensor inside it")
    if value.is_neg():
        raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if value.numel() and not value.untyped_storage().nbytes():
        raise ValueError(f"{name} has no memory, as its storage was freed")


def has_values(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is a {'meta' if tensor.is_meta else 'sparse'} tensor")


def device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return float("inf")


def fits(owner: str, needed: int, device: torch.device, advice: str) -> None:
    """Raise if `needed` bytes exceed all the memory of a device."""
    if needed > (memory := device_memory(device)):
        raise ValueError(
            f"{owner} would need {needed:,} bytes of state on {device}, "
            f"which has {memory:,.0f}; {advice}"
        )


def is_not_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Return whether a tensor that is not empty holds a NaN or an infinity. It copies nothing."""
    if tensor.is_cpu:
        return tensor.new_full((), not all_finite(tensor), dtype=torch.bool)
    least, most = tensor.aminmax()
    return (least - least).add_(most - most).isnan()


def all_finite(*tensors: torch.Tensor) -> bool:
    """Return whether no tensor on a device holds a NaN or an infinity. This waits for a GPU."""
    if tensors and runs_cpu_kernels(tensors[0]) and tensors[0].dtype in FLOAT_DTYPES:
        with contextlib.suppress(TypeError, ValueError):  # a later one may be of another kind
            return _core.all_finite(call_options(tensors[0].device), tensors)
    values = (tensor._values() if tensor.is_sparse else tensor for tensor in tensors)
    ends = [end for tensor in values if tensor.numel() for end in tensor.aminmax()]
    return not ends or all(map(math.isfinite, torch.stack(ends).tolist()))


def finite(name: str, tensor: torch.Tensor) -> None:
    """Raise if a tensor holds a NaN or an infinity. This waits for a GPU."""
    if not all_finite(tensor):
        raise ValueError(f"{name} holds a NaN or an infinity")
