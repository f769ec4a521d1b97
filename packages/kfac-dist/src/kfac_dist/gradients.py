"""Replacing the layers' gradients by their preconditioned and clipped forms."""

from collections.abc import Callable

import torch

from kfac_dist import decomposition
from kfac_dist.decomposer import Decomposer
from kfac_dist.layers import Layer
from kfac_dist.options import Options, Settings
from kfac_dist.transport import Network


def _eigen_damping(options: Options, current: float, at_refresh: float) -> float | None:
    if options.compute_method != "eigen":
        return None
    waits = options.convention == "kfac-pytorch" and options.compute_eigenvalue_outer_product
    return at_refresh if waits else current


def precondition(
    decomposer: Decomposer,
    network: Network,
    options: Options,
    settings: Settings,
    rate_of: Callable[[Layer], float | torch.Tensor],
) -> None:
    assert decomposer.plan
    damping = _eigen_damping(options, settings.damping, decomposer.damping)
    pending = {}
    for layer, team in decomposer.plan.team_of.items():
        gradient, result = layer.gradient(options.inv_dtype), None
        if team == network.own_team:
            a, g = decomposer.receive(layer)
            result = None if gradient is None else decomposition.solve(gradient, a, g, damping)
        # Ranks take part whether or not they have this gradient.
        if result is None:
            shape = layer.a.form.groups, layer.g.form.size, layer.a.form.size
            result = layer.weight.new_zeros((), dtype=options.inv_dtype).expand(shape)
        pending[layer] = (
            gradient,
            network.run.broadcast(result, network.in_own_run(team), half=options.half_transfers),
        )
    network.run.flush()

    results, products = {}, []
    for layer in list(pending):
        gradient, ticket = pending.pop(layer)
        result = ticket()
        if gradient is not None:
            results[layer] = result
            if settings.kl_clip is not None:
                products.append((result * gradient).sum().double() * rate_of(layer) ** 2)
    if settings.kl_clip is not None and products:
        device = products[0].device
        q = torch.stack([product.to(device) for product in products]).sum().abs()
        # An overflow stays in its own layer's gradient, for the scaler to find.
        clip = (settings.kl_clip / q).sqrt().clamp(max=1).where(q.isfinite(), 1)
        for result in results.values():
            result.mul_(clip.to(result))
    for layer, result in results.items():
        layer.write_gradient(result)
