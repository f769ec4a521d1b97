"""The 4-bit block codec."""

import math

import torch
from torch.nn import functional

from cuda_tools.formats import Coded4
from cuda_tools.reference.rounding import floor_bfloat16

LARGEST_CODED = 2.0**126


def _blocks(flat: torch.Tensor, block_size: int) -> torch.Tensor:
    """Cut into rows. Repeating the last element to fill the last row changes no extreme."""
    size = min(block_size, len(flat))
    return torch.cat([flat, flat[-1:].expand(-len(flat) % size)]).view(-1, size)


def _step(lo: torch.Tensor, hi: torch.Tensor) -> torch.Tensor:
    # On a GPU, PyTorch would turn a division by a scalar into a product with its inverse.
    return (hi - lo) / torch.full_like(lo, 15)


def encode4(x: torch.Tensor, coded: Coded4) -> None:
    if x.numel() == 0:
        return
    flat = x.reshape(-1).float()
    flat = torch.where(flat.isfinite(), flat.clamp(-LARGEST_CODED, LARGEST_CODED), math.inf)
    blocks = _blocks(flat, coded.block_size)
    lo = floor_bfloat16(blocks.amin(1, keepdim=True)) + 0
    hi = 0 - floor_bfloat16(-blocks.amax(1, keepdim=True))
    scaled = ((blocks - lo) / _step(lo, hi) + 0.5).nan_to_num(nan=0, posinf=0)
    codes = scaled.floor().clamp(0, 15).to(torch.uint8).view(-1)[: len(flat)]
    codes = functional.pad(codes, (0, len(flat) % 2))
    coded.codes.copy_(codes[0::2] << 4 | codes[1::2])
    coded.lo.copy_(lo.view(-1))
    coded.hi.copy_(hi.view(-1))


def _levels(lo: torch.Tensor, hi: torch.Tensor) -> torch.Tensor:
    """Return code * step + lo for the sixteen codes of each block, rounded once to float32."""
    step = _step(lo, hi).double()
    lo = lo.double()
    # The float64 sum is exact unless lo can do no more than break a tie; keep it large enough to.
    raised = lo.sign() * torch.maximum(lo.abs(), step * 2.0**-30)
    codes = torch.arange(16, device=lo.device)
    return (codes * step + torch.where(codes == 0, lo, raised)).float()


def decode4(coded: Coded4, out: torch.Tensor) -> None:
    length = out.numel()
    if length == 0:
        return
    codes = torch.stack([coded.codes >> 4, coded.codes & 15], dim=1).view(-1)[:length]
    host = "cpu" if out.is_mps else out.device  # Apple's GPUs have no float64
    levels = _levels(coded.lo.to(host).float()[:, None], coded.hi.to(host).float()[:, None])
    if out.dtype == torch.float16:
        levels = levels.clamp(-65504, 65504).where(levels.abs() < 65537, levels)
    decoded = levels.to(out.device).gather(1, _blocks(codes, coded.block_size).long())
    out.copy_(decoded.view(-1)[:length].view(out.shape))
