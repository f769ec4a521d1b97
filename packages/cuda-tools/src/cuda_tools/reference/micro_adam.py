"""MicroAdam's step (Modoranu et al., 2024), one tensor at a time."""

from collections.abc import Sequence

import torch

from cuda_tools.formats import BlockSparseRows, Coded4
from cuda_tools.micro_adam_format import MicroAdamSettings
from cuda_tools.reference.codec4 import LARGEST_CODED, decode4, encode4
from cuda_tools.reference.rounding import exact_sqrt, random_key, round_bfloat16_stochastically
from cuda_tools.reference.sparse_rows import block_topk
from cuda_tools.state import Item


def micro_adam(
    groups: list[tuple[MicroAdamSettings, Sequence[Item]]],
    non_finite: torch.Tensor,
    statistics: torch.Tensor | None,
) -> None:
    for settings, items in groups:
        for item in items:
            if item[0].numel():
                non_finite += item[1].isfinite().logical_not().sum()
                _step(settings, item, statistics)


def _levels(error: Coded4) -> torch.Tensor:
    levels = torch.empty(error.shape, dtype=torch.float32, device=error.codes.device)
    decode4(error, levels)
    return levels


def _update(settings: MicroAdamSettings, window: BlockSparseRows, step: int) -> torch.Tensor:
    """Rebuild both moments from the window, newest row first, and return their ratio."""
    positions, values = window.positions(), window.row_values().float()
    first, second = values.new_zeros(2, window.length)
    betas = torch.tensor(settings.betas, dtype=torch.float32, device="cpu")
    weights = betas.new_tensor([(1 - beta) / (1 - beta**step) for beta in settings.betas])
    for age in range(min(step, settings.m)):
        row = (step - 1 - age) % settings.m
        first.index_add_(0, positions[row], values[row] * weights[0])
        second.index_add_(0, positions[row], values[row] * weights[1] * values[row])
        weights = weights * betas
    denominator = exact_sqrt(second) + settings.eps
    return torch.where(denominator > 0, first / denominator, 0)


def _step(settings: MicroAdamSettings, item: Item, statistics: torch.Tensor | None) -> None:
    weight, gradient, state, stream = item
    step, alpha = state["step"] + 1, settings.alpha
    window, error = settings.window(state, weight.numel()), settings.error(state, weight.numel())
    stochastic = settings.stochastic_rounding and weight.dtype == torch.bfloat16

    def like_gradient(x: torch.Tensor) -> torch.Tensor:
        return x.bfloat16().float() if gradient.dtype == torch.bfloat16 else x

    def like_weight(x: torch.Tensor) -> torch.Tensor:
        return x if stochastic else x.to(weight.dtype).float()

    finite = gradient.reshape(-1).float().nan_to_num(nan=0, posinf=0, neginf=0)
    exact = like_gradient(finite + like_gradient(_levels(error))).clamp(
        -LARGEST_CODED, LARGEST_CODED
    )
    row = (step - 1) % settings.m
    block_topk(exact, window, row)
    exact.index_fill_(0, window.positions()[row], 0)
    encode4(exact, error)
    levels = _levels(error)
    decoded = like_gradient(levels)

    update = like_gradient(_update(settings, window, step))
    new = like_weight(weight.reshape(-1).float() * (1 - settings.lr * settings.weight_decay))
    if alpha > 0:
        update = like_gradient(update + like_gradient(levels * alpha))
        encode4(like_gradient(levels * (1 - alpha)), error)
    elif alpha == -2:
        new = like_weight(like_weight(new - exact) + decoded)
    new = new - update * settings.lr
    if stochastic:
        new = round_bfloat16_stochastically(new, random_key(settings.seed, stream, step))
    weight.copy_(new.view(weight.shape))

    if statistics is not None:
        residue = exact - decoded
        squares = [x.square().sum() for x in (finite, update, decoded, residue)]
        statistics[0] += torch.stack([*squares, *((x == 0).sum() for x in (update, residue))])
