"""Choosing, for a device, between a native kernel and its plain-PyTorch reference."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from cuda_tools import _core


class FallbackWarning(UserWarning):
    """A device has no kernels, so the slow plain-PyTorch references run on it."""


def cpu_backends() -> list[str]:
    """Return the back ends that can serve CPU tensors here, the fastest first."""
    return [*_core.cpu_backends(), "reference"]


def _checked(name: str, source: str) -> str:
    if name not in cpu_backends():
        raise ValueError(f"{source} is {name!r}, but this machine offers only {cpu_backends()}")
    return name


_cpu_backend = _checked(os.environ.get("CUDA_TOOLS_CPU") or cpu_backends()[0], "CUDA_TOOLS_CPU")


def cpu_backend() -> str:
    """Return the back end that serves CPU tensors."""
    return _cpu_backend


def runs_cpu_kernels(tensor: torch.Tensor) -> bool:
    """Return whether the kernels that exist only for CPUs serve a tensor."""
    return tensor.is_cpu and _cpu_backend not in ("emulated", "reference")


@contextlib.contextmanager
def use_cpu_backend(name: str) -> Iterator[None]:
    """Serve CPU tensors, in all threads, with one of `cpu_backends()`."""
    global _cpu_backend
    previous, _cpu_backend = _cpu_backend, _checked(name, "the back end")
    try:
        yield
    finally:
        _cpu_backend = previous


@functools.cache
def _warn_of_fallback(device_type: str) -> None:
    remedy = " Reinstall cuda-tools with nvcc on the PATH." if device_type == "cuda" else ""
    warnings.warn(
        f"cuda-tools has no kernels for {device_type} tensors, so it uses plain PyTorch, which is "
        f"much slower and needs temporary memory.{remedy}",
        FallbackWarning,
        stacklevel=2,
    )


def _tensors_in(arguments: object) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors_in(vars(leaf))


def call_options(device: torch.device) -> tuple[object, ...]:
    """Return the first argument of a native call."""

    def allocate(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    return _cpu_backend, torch.get_num_threads(), allocate


def dispatch[Result, **Arguments](
    device: torch.device,
    kernel: Callable[..., Result],
    reference: Callable[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Result:
    """Run an operation by its kernel or, where the device has none, by its reference."""
    options = call_options(device)
    if device.type == "cpu" and _cpu_backend != "reference":
        return kernel(options, *args, **kwargs)
    if device.type == "cuda" and _core.CUDA_VERSION:
        with torch.cuda.device(device):
            return kernel(options, *args, **kwargs)
    if others := {tensor.device for tensor in _tensors_in((args, kwargs))} - {device}:
        raise ValueError(f"the tensors must be on one device, not {device} and {others.pop()}")
    if device.type != "cpu":
        _warn_of_fallback(device.type)
    with torch.no_grad():
        return reference(*args, **kwargs)
