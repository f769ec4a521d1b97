"""Keeping the decompositions: agreeing on a plan, gathering, decomposing and receiving."""

import collections
import math
import warnings

import torch

import cuda_tools
from kfac_dist import batching, decomposition, sharing
from kfac_dist.averages import Averages
from kfac_dist.decomposition import Decomposition, DecompositionWarning
from kfac_dist.factor import Factor
from kfac_dist.layers import Layer
from kfac_dist.options import Options
from kfac_dist.plan import Job, Plan, make_plan
from kfac_dist.transport import Network

# Threads with smaller ones would only wait for the interpreter. A larger one needs them all.
_SIZES_FOR_ONE_THREAD = range(64, 5000)


class Decomposer:
    def __init__(self, layers: list[Layer], options: Options, network: Network) -> None:
        self._layers, self._options, self._network = layers, options, network
        self.plan: Plan | None = None
        self.held: dict[Factor, Decomposition] = {}
        """The decompositions of the layers of this rank's team."""
        self.damping = math.nan
        """The damping at the last refresh."""
        self._arriving: dict[Factor, list[sharing.Arrival]] = {}
        self._dampings: dict[Factor, torch.Tensor] = {}
        self._errors: dict[Factor, str] = {}
        self._failures: list[str] = []

    def refresh(self, averages: Averages, damping: float, blocks: int) -> None:
        """Decompose this rank's share, and start sending it. `receive` completes each layer."""
        options, network = self._options, self._network
        plan = self.plan = make_plan(self._layers, self._agree(averages), blocks, options)
        self.damping, self._dampings = damping, self._shifts(damping)
        teams = [job for job in plan.jobs if plan.team_of[job.layer] == network.own_team]
        own = [job for job in teams if job.replicated or job.owner == network.rank]
        done = self._decompose_all(self._gather(own, uneven=bool(averages.uneven)))
        results = {job: done.get(job) or sharing.failure(job, options) for job in teams}
        self._arriving = collections.defaultdict(list)
        for job, arrival in sharing.share(results, network.team, options).items():
            self._arriving[job.factor].append(arrival)
        kept = {
            f
            for layer, team in plan.team_of.items()
            if team == network.own_team
            for f in layer.factors.values()
        }
        self.held = {factor: held for factor, held in self.held.items() if factor in kept}

    def receive(self, layer: Layer) -> tuple[Decomposition, Decomposition]:
        """Return a layer's A and G, waiting only for those."""
        assert self.plan
        leader = self.plan.leader_of[layer]
        for owner, name in (leader, "A"), (layer, "G"):
            if arrivals := self._arriving.pop(owner.factors[name], None):
                self._accept(owner, name, [arrival() for arrival in arrivals])
        self.held[layer.a] = self.held[leader.a].to(layer.device)
        self.held[layer.g] = self.held[layer.g].to(layer.device)
        return self.held[layer.a], self.held[layer.g]

    def _accept(self, layer: Layer, name: str, parts: list[Decomposition]) -> None:
        factor, whole = layer.factors[name], decomposition.joined(parts)
        if cuda_tools.checks.all_finite(*whole.tensors):
            self.held[factor] = whole
            return
        cause = f" ({self._errors.pop(factor)})" if factor in self._errors else ""
        kept = "its previous decomposition" if factor in self.held else "the identity"
        if factor not in self.held:
            ones = torch.ones(factor.form.groups, factor.form.size, device=layer.device)
            self.held[factor] = decomposition.of_diagonal(ones, self._dampings.get(factor)).to(
                self._options.inv_dtype
            )
        self._failures.append(
            f"{name} of {layer.name!r} could not be decomposed{cause}, so {kept} stays"
        )

    def report_failures(self) -> None:
        """Warn once the step's transfers are done, as a warning may be set to raise."""
        failures, self._failures = self._failures, []
        if failures:
            warnings.warn("; ".join(failures), DecompositionWarning, stacklevel=2)

    def _agree(self, averages: Averages) -> dict[Layer, Layer]:
        """Return the layers that have had rows, each with the first whose A equals its own."""
        options, layers = self._options, self._layers
        numbers = list(range(len(layers)))
        # With inverse_pi, each layer damps A differently.
        if options.compute_method != "inverse_pi" and options.pooling_ranks == options.ranks:
            alike: dict[object, list[int]] = collections.defaultdict(list)
            totals = [layer.a.on(layer.device).sum().to(layers[0].device) for layer in layers]
            marks = zip(averages.seen.tolist(), torch.stack(totals).tolist(), strict=True)
            for number, (layer, mark) in enumerate(zip(layers, marks, strict=True)):
                a = layer.a.on(layer.device)
                earlier = alike[layer.a.form, layer.is_convolution, a.device, mark]
                numbers[number] = next(
                    (n for n in earlier if layers[n].a.on(a.device).equal(a)), number
                )
                earlier.append(number)
        own = torch.tensor(numbers, device=layers[0].device)
        sums = self._network.world.ranks.add(torch.stack([averages.seen.to(own), own, own * own]))
        # The ranks' numbers are all equal just if their variance is zero.
        return {
            layer: layers[total // options.ranks]
            if total * total == options.ranks * squares
            else layer
            for layer, (seen, total, squares) in zip(layers, sums.T.tolist(), strict=True)
            if seen
        }

    def _shifts(self, damping: float) -> dict[Factor, torch.Tensor]:
        """Return what is added to each factor's diagonal before it is inverted, as [group, 1]."""
        assert self.plan
        options, network = self._options, self._network
        layers = [
            layer
            for layer, team in self.plan.team_of.items()
            if not options.local_factors or team == network.own_team
        ]
        devices = {factor: layer.device for layer in layers for factor in layer.factors.values()}
        if options.compute_method == "eigen":
            return {}
        if options.compute_method == "inverse":
            return {
                f: f.on(device).new_full((f.form.groups, 1), damping)
                for f, device in devices.items()
            }
        means = {f: f.form.mean_diagonal(f.on(device))[:, None] for f, device in devices.items()}
        if options.pooling_ranks > 1:
            tickets = {factor: network.world.add(mean) for factor, mean in means.items()}
            network.world.flush()
            means = {factor: ticket() for factor, ticket in tickets.items()}
        shifts: dict[Factor, torch.Tensor] = {}
        for layer in layers:
            a, g = means[layer.a], means[layer.g]
            pi = (a / g).sqrt_().where((a > 0) & (g > 0), 1)
            shifts |= {layer.a: math.sqrt(damping) * pi, layer.g: math.sqrt(damping) / pi}
        return shifts

    def _gather(self, own: list[Job], *, uneven: bool) -> dict[Job, torch.Tensor]:
        """Return the running averages of this rank's jobs."""
        assert self.plan

        def block(job: Job) -> torch.Tensor:
            return job.factor.form.block(job.factor.on(job.layer.device), job.rows)

        if not uneven:
            return {job: block(job) for job in own}
        world = self._network.world
        tickets = {
            job: world.add(block(job), None if job.replicated else job.owner)
            for job in self.plan.jobs
        }
        world.flush()
        return {job: tickets[job]().div_(world.ranks.size) for job in own}

    def _decompose_all(self, averages: dict[Job, torch.Tensor]) -> dict[Job, Decomposition]:
        def decompose(jobs: list[Job]) -> dict[Job, Decomposition]:
            # An owner that raised would leave its team waiting.
            try:
                return self._decompose({job: averages[job] for job in jobs})
            except Exception as error:
                if len(jobs) == 1:
                    self._errors[jobs[0].factor] = repr(error)
                return {}

        # A result's bits may depend on its batch, so all ranks batch replicated jobs alike.
        forms = {
            job: (
                2 * a.numel(),
                (a.shape, a.dtype, a.device, job.factor.form.diagonal, job.replicated),
            )
            for job, a in averages.items()
            if batching.is_small(2 * a.numel(), a.device)
        }
        results: dict[Job, Decomposition] = {}
        for batch in batching.batches(forms):
            results |= decompose(batch)
        rest = sorted((job for job in averages if job not in results), key=lambda job: -job.size)
        threaded: list[list[Job]] = []
        for job in rest:
            if averages[job].is_cpu and job.size in _SIZES_FOR_ONE_THREAD:
                threaded.append([job])
            else:
                results |= decompose([job])
        for done in cuda_tools.map_on_threads(decompose, threaded):
            results |= done
        return results

    def _decompose(self, averages: dict[Job, torch.Tensor]) -> dict[Job, Decomposition]:
        """Jobs that fail together are not retried, as that would change the sound ones too."""
        dtype, (job, *others) = self._options.inv_dtype, averages
        average = torch.cat([*averages.values()]) if others else averages[job]
        average = average.to(torch.promote_types(average.dtype, dtype))
        shift = torch.cat([self._dampings[j.factor] for j in averages]) if self._dampings else None
        result: Decomposition | None
        if job.factor.form.diagonal:
            result = decomposition.of_diagonal(average, shift)
        elif shift is None:
            result = decomposition.eigen(cuda_tools.unpack_triangle(average), retries=not others)
        else:
            matrices = cuda_tools.unpack_triangle(average)
            result = decomposition.inverse(matrices, shift, retries=not others)
        if result is None:
            return {}
        whole = result.to(dtype)
        parts = decomposition.unstacked(whole, len(averages)) if others else [whole]
        return dict(zip(averages, parts, strict=True))
