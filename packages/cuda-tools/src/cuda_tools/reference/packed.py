"""Packed symmetric blocks, by unpacking each."""

import torch

from cuda_tools.packed_format import KalmanSettings, PackedSymmetric
from cuda_tools.triangles import pack_triangle, unpack_triangle


def packed_matvec(
    packed: PackedSymmetric, x: torch.Tensor, low_rank: torch.Tensor, out: torch.Tensor
) -> None:
    for (start, size), triangle in zip(packed.blocks, packed.triangles(), strict=True):
        part, u = x.narrow(0, start, size), low_rank.narrow(1, start, size)
        out[start : start + size] += unpack_triangle(triangle) @ part - u @ part @ u


def packed_downdate(packed: PackedSymmetric, low_rank: torch.Tensor) -> None:
    for (start, size), triangle in zip(packed.blocks, packed.triangles(), strict=True):
        u = low_rank.narrow(1, start, size)
        triangle -= pack_triangle(u.T @ u)


def kalman_update(
    measurement: torch.Tensor,
    product: torch.Tensor,
    new_row: torch.Tensor,
    scalars: torch.Tensor,
    skipped: torch.Tensor,
    settings: KalmanSettings,
) -> None:
    (forgetting, growth), (blocks, nue, most_growth) = scalars, settings
    gain = growth / (blocks * forgetting + growth * (measurement[:-1] @ product))
    step = gain * measurement[-1]
    valid = (gain > 0) & step.isfinite()
    skipped += ~valid
    new_row.copy_((product * gain.sqrt()).where(valid, 0))
    product.copy_((product * step).where(valid, 0))
    advanced = [nue * forgetting + (1 - nue), (growth / forgetting).clamp(max=most_growth)]
    scalars.copy_(torch.stack(advanced).where(valid, scalars))
