"""Folding each step's observations into the running averages.

Averaging is linear, so a rank may add its own rows to its own average, and the ranks' mean is
formed only when a decomposition or a checkpoint needs it.
"""

import torch

import cuda_tools
from cuda_tools import NonFiniteReport
from kfac_dist import conventions
from kfac_dist.factor import Factor
from kfac_dist.layers import Layer
from kfac_dist.observer import Observer
from kfac_dist.options import Options
from kfac_dist.transport import Ticket, Transport


class Averages:
    def __init__(
        self, layers: list[Layer], options: Options, world: Transport, *, reports: bool
    ) -> None:
        self._layers, self._options, self._world = layers, options, world
        self._pool = cuda_tools.Ranks(alone=True) if options.local_factors else world.ranks
        self._overlapped = options.reduce_factors == "overlapped" and self._pool.size > 1
        self._sent: dict[Factor, Ticket] = {}
        what = "observations held a NaN or an infinity, and were kept out of the factors"
        self._non_finite = NonFiniteReport(what) if reports else None
        self.seen = torch.zeros(len(layers), dtype=torch.bool, device="cpu")
        """Whether each layer has ever had rows."""
        self.seen_last = torch.ones_like(self.seen)
        """Whether it had rows in the last observation."""
        self.uneven = torch.zeros((), dtype=torch.bool, device="cpu")
        """Whether the pooling ranks' averages differ."""

    def send_finished(self, observer: Observer) -> None:
        """In the last backward pass, start summing the layers that it is done with, last first."""
        if self._overlapped and observer.backward_passes >= self._options.accumulation_steps:
            while (layer := self._next_to_send()) and observer.awaited[layer] <= 0:
                self._send(layer)

    def _next_to_send(self) -> Layer | None:
        left = len(self._layers) - len(self._sent) // 2
        return self._layers[left - 1] if left else None

    def _send(self, layer: Layer) -> None:
        for factor in layer.factors.values():
            observed = factor.take_observed()
            self._sent[factor] = self._world.add(
                factor.form.zeros(layer.device) if observed is None else observed
            )

    def take(self) -> tuple[dict[Factor, torch.Tensor], bool]:
        """Return sums whose mean over the ranks is the total, and whether any is this rank's alone.

        Rows that come after their layer was sent are simply kept as this rank's own.
        """
        while self._overlapped and (layer := self._next_to_send()):
            self._send(layer)
        self._world.flush()
        sums = {factor: ticket() for factor, ticket in self._sent.items()}
        self._sent.clear()
        uneven = False
        for factor in (factor for layer in self._layers for factor in layer.factors.values()):
            if (own := factor.take_observed()) is not None:
                uneven = self._pool.size > 1
                own = own * self._pool.size if uneven else own
                sums[factor] = sums[factor] + own if factor in sums else own
        return sums, uneven

    def update(
        self, observer: Observer, decay: float, loss_terms: float | torch.Tensor | None
    ) -> None:
        """Nothing here waits for the device, so all decisions are taken on it."""
        (sums, uneven), device = self.take(), self._layers[0].device
        tallies = [
            *(observer.counts[layer] for layer in self._layers),
            observer.loss_terms,
            uneven,
            0,
        ]
        totals = torch.tensor(tallies, dtype=torch.float64, device="cpu").to(
            device, non_blocking=device.type == "cuda"
        )
        if sums:
            totals[-1] = (
                torch.stack([part.sum().to(device) for part in sums.values()]).double().sum()
            )
        counts, (terms, any_uneven, total) = self._pool.add(totals)[:-3], totals[-3:]
        if loss_terms is not None:
            terms = torch.zeros_like(terms).add_(loss_terms) * (
                self._pool.size / self._options.ranks
            )
        finite = (total + terms).isfinite()
        taken = (counts > 0) & finite
        scales = counts.reciprocal(), conventions.output_scales(self._options, counts, terms)
        keeps = torch.ones_like(counts).masked_fill_(taken, decay)
        weights = torch.stack(scales, 1).mul_(1 - decay).where(taken[:, None], 0)
        for layer, keep, pair in zip(self._layers, keeps, weights, strict=True):
            for factor, weight in zip(layer.factors.values(), pair, strict=True):
                if factor in sums or not self._options.local_factors:
                    average = factor.on(layer.device).mul_(keep.to(layer.device))
                if factor in sums:
                    average.addcmul_(sums[factor].nan_to_num(0, 0, 0), weight.to(layer.device))
        self.seen_last = counts > 0
        self.seen = self.seen.to(device) | self.seen_last
        self.uneven = self.uneven.to(device) | (any_uneven > 0)
        if self._non_finite:
            self._non_finite.counter(device).add_(~finite)

    def report(self, *, wait: bool = False) -> None:
        if self._non_finite:
            self._non_finite.poll(wait=wait)

    def missed_a_layer(self) -> bool:
        """Return whether a layer that could have had rows had none on any rank. This waits."""
        counts = self._world.ranks.add(self.seen_last.to(self._layers[0].device, torch.int32))
        pairs = zip(self._layers, counts.tolist(), strict=True)
        return any(not count and layer.may_have_rows for layer, count in pairs)

    def restart(self, seen: list[bool], seen_last: list[bool]) -> None:
        """Take note that all pooling ranks have been given the same averages."""
        self.seen, self.uneven = self.seen.new_tensor(seen), torch.zeros_like(self.uneven)
        self.seen_last = self.seen.new_tensor(seen_last)

    def even_out(self) -> None:
        """Give all pooling ranks their mean."""
        if self.uneven:
            tickets = {
                f: self._world.add(f.on(layer.device))
                for layer in self._layers
                for f in layer.factors.values()
            }
            self._world.flush()
            for factor, ticket in tickets.items():
                factor.average = ticket().div_(self._pool.size)
            self.uneven = torch.zeros_like(self.uneven)
