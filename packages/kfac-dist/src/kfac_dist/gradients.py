"""Replacing the layers' gradients by their preconditioned and clipped forms."""

import collections
from collections.abc import Callable

import torch

from kfac_dist import batching, decomposition
from kfac_dist.decomposer import Decomposer
from kfac_dist.layers import Layer
from kfac_dist.options import Options, Settings
from kfac_dist.transport import Network

Rate = float | torch.Tensor


def _eigen_damping(options: Options, current: float, at_refresh: float) -> float | None:
    if options.compute_method != "eigen":
        return None
    waits = options.convention == "kfac-pytorch" and options.compute_eigenvalue_outer_product
    return at_refresh if waits else current


def _solve_small(
    gradients: dict[Layer, torch.Tensor], decomposer: Decomposer, damping: float | None
) -> dict[Layer, torch.Tensor]:
    """Return the results of those layers that make up batches."""
    sides, forms = {}, {}
    for layer, gradient in gradients.items():
        elements = len(gradient) * max(gradient.shape[1:]) ** 2
        if batching.is_small(elements, gradient.device):
            a, g = sides[layer] = decomposer.receive(layer)
            forms[layer] = elements, (gradient.device, a.shapes, g.shapes)
    results: dict[Layer, torch.Tensor] = {}
    for batch in batching.batches(forms):
        a, g = map(decomposition.stacked, zip(*(sides[layer] for layer in batch), strict=True))
        solved = decomposition.solve(
            torch.cat([gradients[layer] for layer in batch]), a, g, damping
        )
        results.update(zip(batch, solved.chunk(len(batch)), strict=True))
    return results


def _clip(
    results: list[torch.Tensor], products: dict[Rate, list[torch.Tensor]], kl_clip: float
) -> None:
    device = results[0].device
    sums = [
        torch.stack([product.to(device) for product in some]).sum(dtype=torch.float64)
        * (rate.reshape(()).double() if isinstance(rate, torch.Tensor) else rate) ** 2
        for rate, some in products.items()
    ]
    q = sum(sums[1:], sums[0]).abs()
    # An overflow stays in its own layer's gradient, for the scaler to find.
    clip = (kl_clip / q).sqrt().clamp(max=1).where(q.isfinite(), 1).to(results[0].dtype)
    for place in {result.device for result in results}:
        torch._foreach_mul_(
            [result for result in results if result.device == place], clip.to(place)
        )


def precondition(
    decomposer: Decomposer,
    network: Network,
    options: Options,
    settings: Settings,
    rate_of: Callable[[Layer], Rate],
) -> None:
    assert decomposer.plan
    damping = _eigen_damping(options, settings.damping, decomposer.damping)
    teams = decomposer.plan.team_of
    gradients = {
        layer: gradient
        for layer in teams
        if (gradient := layer.gradient(options.inv_dtype)) is not None
    }
    # A result's bits depend on its batch, and a restart may put a layer into another team.
    solved = _solve_small(gradients, decomposer, damping) if network.teams == 1 else {}
    tickets = {}
    for layer, team in teams.items():
        result = solved.pop(layer, None)
        if result is None and team == network.own_team:
            a, g = decomposer.receive(layer)
            if layer in gradients:
                result = decomposition.solve(gradients[layer], a, g, damping)
        # Ranks take part whether or not they have this gradient.
        if result is None:
            shape = layer.a.form.groups, layer.g.form.size, layer.a.form.size
            result = layer.weight.new_zeros((), dtype=options.inv_dtype).expand(shape)
        tickets[layer] = network.run.broadcast(
            result, network.in_own_run(team), half=options.half_transfers
        )
    network.run.flush()

    results, products = {}, collections.defaultdict(list)
    for layer in teams:
        result = tickets.pop(layer)()
        if (gradient := gradients.pop(layer, None)) is not None:
            results[layer] = result
            if settings.kl_clip is not None:
                products[rate_of(layer)].append((result * gradient).sum())
    if settings.kl_clip is not None and results:
        _clip([*results.values()], products, settings.kl_clip)
    for layer, result in results.items():
        layer.write_gradient(result)
