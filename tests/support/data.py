"""Awkward tensors for property tests."""

import contextlib
import io
import math

import torch

import cuda_tools

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

PATTERNS = {
    "normal": lambda n: torch.randn(n),
    "heavy_tailed": lambda n: torch.randn(n) * (3 * torch.randn(n)).exp().clamp(max=1e3),
    "ties": lambda n: torch.randint(-2, 3, (n,)).float(),
    "constant": lambda n: torch.full((n,), -0.3),
    "zeros": lambda n: torch.zeros(n),
    "mostly_zero": lambda n: torch.randn(n) * (torch.rand(n) < 0.004),
    "sorted": lambda n: torch.randn(n).sort().values,
    "one_loud_run": lambda n: torch.randn(n) * torch.where(torch.arange(n) % 4096 < 300, 100, 1),
    "subnormal": lambda n: torch.randn(n) * 1e-39,
    "wide_range": lambda n: (-80 * torch.rand(n)).exp(),
}


def with_non_finite(x):
    x = x.clone()
    for value in (math.nan, math.inf, -math.inf):
        x.view(-1)[torch.randint(x.numel(), (2,))] = value
    return x


def _transposed(x):
    rows = next(d for d in (64, 7, 5, 3, 2, 1) if len(x) % d == 0)
    return x.clone().view(rows, -1).T.contiguous().T


def _permuted(x):
    outer, inner = next((a, b) for a, b in ((4, 8), (2, 3), (1, 1)) if len(x) % (a * b) == 0)
    return x.clone().view(outer, -1, inner, 1).contiguous(memory_format=torch.channels_last)


# Each keeps the values and their row-major order, and changes where they lie in memory.
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "misaligned": lambda x: torch.cat([x[:1], x])[1:],
    "gaps": lambda x: torch.stack([x, x], 1)[:, 0],
    "transposed": _transposed,
    "channels_last": _permuted,
}


def assert_same(actual, expected):
    """Require equal values, dtypes and shapes, on any devices. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def distance(actual, expected):
    """Return the norm of the difference over that of `expected`."""
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def reference():
    return cuda_tools.use_cpu_backend("reference")


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
