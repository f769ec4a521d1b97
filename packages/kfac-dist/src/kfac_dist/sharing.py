"""Sending decompositions from their owners to their teams."""

import math
from collections.abc import Callable, Mapping

import torch

import cuda_tools
from kfac_dist.decomposition import Decomposition
from kfac_dist.options import Options
from kfac_dist.plan import Job
from kfac_dist.transport import Ticket, Transport

Arrival = Callable[[], Decomposition]


def failure(job: Job, options: Options) -> Decomposition:
    """Return NaN in the form of a job's result: word of a failure, or room for another's."""
    form, size = job.factor.form, len(job.rows)
    nan = torch.full((), math.nan, dtype=options.inv_dtype, device=job.layer.device)
    has_values = form.diagonal or options.compute_method == "eigen"
    blocks = [] if form.diagonal else [nan.expand(form.groups, size, size)]
    return Decomposition(blocks, nan.expand(form.groups, size) if has_values else None)


def thinned(matrices: torch.Tensor, threshold: float) -> torch.Tensor:
    """Move small magnitudes onto their rows' diagonals, which keeps a matrix positive definite."""
    magnitudes = matrices.abs()
    small = magnitudes <= threshold
    small.diagonal(dim1=1, dim2=2).fill_(False)
    result = matrices.masked_fill(small, 0)
    result.diagonal(dim1=1, dim2=2).add_(magnitudes.mul_(small).sum(2))
    return result


def _send_sparse(
    team: Transport, triangles: torch.Tensor, count: int, root: int, *, half: bool
) -> Ticket:
    flat = triangles.flatten()
    value_bytes = 2 if half else flat.itemsize
    if count * (4 + value_bytes) >= len(flat) * value_bytes or len(flat) >= 1 << 31:
        return team.broadcast(triangles, root, half=half)
    kept = flat.nonzero_static(size=count, fill_value=0)[:, 0]
    positions, values = (
        team.broadcast(kept.int(), root),
        team.broadcast(flat[kept], root, half=half),
    )
    return lambda: torch.zeros_like(flat).index_put_((positions(),), values()).view_as(triangles)


def share(
    results: Mapping[Job, Decomposition], team: Transport, options: Options
) -> dict[Job, Arrival]:
    """Start the transfers. `results` has all the team's jobs, and `failure` for others'."""
    travelling = [job for job in results if team.ranks.size > 1 and not job.replicated]
    half, threshold = options.half_transfers, options.sparse_threshold
    inverses = {job: results[job].blocks[0] for job in travelling if results[job].values is None}
    triangles = {
        job: cuda_tools.pack_triangle(thinned(inverse, threshold) if threshold else inverse)
        for job, inverse in inverses.items()
    }
    counts = {
        job: team.broadcast(t.count_nonzero(), job.owner)
        for job, t in triangles.items()
        if threshold
    }
    team.flush()

    def start(job: Job) -> Arrival:
        if job in triangles:
            count = int(counts[job]()) if threshold else triangles[job].numel()
            packed = _send_sparse(team, triangles[job], count, job.owner, half=half)
            return lambda: Decomposition([cuda_tools.unpack_triangle(packed())], None)
        blocks = [team.broadcast(block, job.owner, half=half) for block in results[job].blocks]
        values = team.broadcast(results[job].tensors[-1], job.owner)
        return lambda: Decomposition([block() for block in blocks], values())

    arrivals: dict[Job, Arrival] = {job: lambda job=job: results[job] for job in results}  # type: ignore[misc]
    arrivals |= {job: start(job) for job in travelling}
    team.flush()
    return arrivals
