"""Counter-based random bits, and roundings that PyTorch lacks."""

import torch

_MASK32, _MASK64 = (1 << 32) - 1, (1 << 64) - 1


def mix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _MASK64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK64
    return x ^ x >> 31


def random_key(seed: int, stream: int, step: int) -> int:
    return mix64(mix64(mix64(seed) ^ stream) ^ step) >> 32


def random_bits16(key: int, like: torch.Tensor) -> torch.Tensor:
    """Return an int32 below 2**16 for each position of a flat tensor."""
    x = (torch.arange(like.numel(), device=like.device) * 0x9E3779B1 + key) & _MASK32
    return (((x ^ x >> 15) * 0x2C1B3C6D & _MASK32) >> 16).int()


def _truncate(x: torch.Tensor, increment: torch.Tensor) -> torch.Tensor:
    truncated = ((x.view(torch.int32) + increment) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, truncated)


def floor_bfloat16(x: torch.Tensor) -> torch.Tensor:
    """Round float32 values towards minus infinity, to bfloat16 precision."""
    return _truncate(x, (x < 0).int() * 0xFFFF)


def round_bfloat16_stochastically(x: torch.Tensor, key: int) -> torch.Tensor:
    """Round flat float32 values away from zero with a probability equal to the fraction cut off."""
    return _truncate(x, random_bits16(key, x))


def exact_sqrt(x: torch.Tensor) -> torch.Tensor:
    """Return correctly rounded float32 roots. PyTorch's own may be one unit off on a CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()
