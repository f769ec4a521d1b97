"""The 8-bit root code."""

import math

import torch
from torch.nn import functional

from cuda_tools.formats import Coded8
from cuda_tools.reference.rounding import exact_sqrt, random_bits16

NEGLIGIBLE = 2.0**-100
DITHERED_BELOW = 32


def floored_sqrt(x: torch.Tensor) -> torch.Tensor:
    return exact_sqrt(x.clamp(min=NEGLIGIBLE))


def _blocks(x: torch.Tensor) -> torch.Tensor:
    flat = x.reshape(-1).float()
    return functional.pad(flat, (0, -len(flat) % Coded8.BLOCK_SIZE)).view(-1, Coded8.BLOCK_SIZE)


def _unblock(blocks: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(blocks.view(-1)[: out.numel()].view(out.shape))


def encode8(x: torch.Tensor, coded: Coded8, key: int) -> None:
    blocks = _blocks(x)
    blocks = torch.where(blocks.isfinite() & ((blocks >= 0) | coded.signed), blocks, math.nan)
    largest = blocks.abs().amax(1, keepdim=True)
    usable = largest >= NEGLIGIBLE
    uniform = random_bits16(key, blocks).view(blocks.shape) / 2**16
    if coded.signed:
        factor = torch.full_like(largest, 127**2) / largest
        square = blocks.abs() * factor
        offset = torch.where((square >= 0.5**2) & (square < DITHERED_BELOW**2), uniform, 0.5)
        codes = (exact_sqrt(square) + offset).floor().copysign(blocks)
    else:
        scaled = floored_sqrt(blocks) * (torch.full_like(largest, 255**2) / exact_sqrt(largest))
        codes = torch.where(blocks > 0, (exact_sqrt(scaled) + uniform).clamp(1, 255).floor(), 0)
    _unblock(torch.where(usable, codes, 0), coded.codes)
    coded.scales.copy_(torch.where(largest < NEGLIGIBLE, 0, largest).view(-1))


def in_units(coded: Coded8) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two flat factors of the values: what the codes stand for, and their blocks' units."""
    q = coded.codes.reshape(-1).float()
    units = coded.scales * (1 / 127**2 if coded.signed else 1 / 255**4)
    counts = q * q.abs() if coded.signed else (q * q) * (q * q)
    return counts, units.repeat_interleave(Coded8.BLOCK_SIZE)[: len(q)]


def decode8(coded: Coded8, out: torch.Tensor) -> None:
    _unblock(torch.mul(*in_units(coded)), out)
