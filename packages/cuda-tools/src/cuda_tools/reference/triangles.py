"""Packing and unpacking triangles, through a mask."""

import torch


def copy_triangles(
    matrices: torch.Tensor, triangles: torch.Tensor, packs: bool, weight: float
) -> None:
    lower = torch.ones(matrices.shape[-2:], dtype=torch.bool, device=matrices.device).tril_()
    if packs:
        triangles += matrices[..., lower].view_as(triangles) * weight
    else:
        matrices.masked_scatter_(lower, triangles)
        matrices.copy_(matrices.where(lower, matrices.mT))
