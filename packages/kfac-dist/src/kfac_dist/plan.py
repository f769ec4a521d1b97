"""The jobs of one round of decompositions, and their owners. All ranks arrive at the same plan."""

import collections
import dataclasses
from collections.abc import Mapping

from kfac_dist import placement
from kfac_dist.factor import Factor
from kfac_dist.layers import Layer
from kfac_dist.options import Options


@dataclasses.dataclass(eq=False)
class Job:
    """One diagonal block of a factor."""

    layer: Layer
    factor: Factor
    rows: range
    owner: int = 0
    replicated: bool = False
    """Whether each rank of the owner's team decomposes it."""

    @property
    def size(self) -> int:
        return 1 if self.factor.form.diagonal else len(self.rows)


@dataclasses.dataclass
class Plan:
    jobs: list[Job]
    team_of: dict[Layer, int]
    leader_of: Mapping[Layer, Layer]
    """For each layer that takes part, the first with the same A, whose decomposition it uses."""


def local_owners(layers: list[Layer], ranks: int) -> dict[Layer, int]:
    return {layer: number % ranks for number, layer in enumerate(layers)}


def make_plan(
    layers: list[Layer], leader_of: Mapping[Layer, Layer], blocks: int, options: Options
) -> Plan:
    units: dict[Layer, list[Job]] = collections.defaultdict(list)
    for layer, leader in leader_of.items():
        for factor in [layer.a, layer.g] if leader is layer else [layer.g]:
            cuts = factor.form.blocks(blocks if layer.is_convolution else 1)
            units[leader] += (Job(layer, factor, rows) for rows in cuts)
    if options.local_factors:
        fixed = local_owners(layers, options.ranks)
        owners = [[fixed[leader]] * len(jobs) for leader, jobs in units.items()]
    else:
        for job in (job for jobs in units.values() for job in jobs):
            job.replicated = job.size < options.replicate_below and options.workers > 1
        # A replicated job loads a whole team alike, so it counts for nothing.
        sizes = [[0 if job.replicated else job.size for job in jobs] for jobs in units.values()]
        owners = placement.place(
            sizes,
            options.ranks,
            options.workers,
            options.assignment_strategy,
            colocate=options.colocate_factors,
        )
    for jobs, its_owners in zip(units.values(), owners, strict=True):
        for job, owner in zip(jobs, its_owners, strict=True):
            job.owner = owner
    teams = options.ranks // options.workers
    team_of = {layer: units[leader][0].owner % teams for layer, leader in leader_of.items()}
    return Plan([job for jobs in units.values() for job in jobs], team_of, leader_of)
