"""Mixing matrices. Entry [i, j] is the weight that rank i gives to what rank j sends."""

import math
from collections.abc import Iterable, Sequence

import torch

from cuda_tools import checks

NAMES = "complete", "ring", "torus", "exponential", "one-peer-exp"
Topology = str | torch.Tensor | Sequence[Sequence[float]]

_TOLERANCE = 1e-6


def _evenly(neighbours: Sequence[Sequence[int]]) -> torch.Tensor:
    """Weights that land on the same rank add up."""
    listed = torch.tensor(neighbours, device="cpu") % len(neighbours)
    return torch.nn.functional.one_hot(listed, len(neighbours)).double().mean(1)


def _named(name: str, n: int) -> list[torch.Tensor]:
    ranks, hops = range(n), [2**h for h in range((n - 1).bit_length())]
    if name == "complete" or n == 1 or (name == "ring" and n == 2):
        return [_evenly([ranks] * n)]
    if name == "ring":
        return [_evenly([[i - 1, i, i + 1] for i in ranks])]
    if name == "exponential":
        return [_evenly([[i, *(i + hop for hop in hops)] for i in ranks])]
    if name == "one-peer-exp":
        return [_evenly([[i, i + hop] for i in ranks]) for hop in hops]
    width = n // max(rows for rows in range(1, math.isqrt(n) + 1) if n % rows == 0)
    return [
        _evenly(
            [
                [i, i - width, i + width, *(i - i % width + (i + j) % width for j in (-1, 1))]
                for i in ranks
            ]
        )
    ]


def from_edges(ranks: int, edges: Iterable[tuple[int, int]]) -> torch.Tensor:
    """Return the Metropolis weights of an undirected graph: 1 / (1 + the larger degree).

    Examples:
        >>> from_edges(2, [(0, 1)]).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    linked = torch.zeros(ranks, ranks, dtype=torch.float64, device="cpu")
    for edge in edges:
        i, j = (checks.integer("an edge's end", end, 0, ranks - 1) for end in edge)
        linked[i, j] = linked[j, i] = i != j
    degrees = linked.sum(1)
    matrix = linked / (1 + torch.maximum(degrees, degrees[:, None]))
    return matrix + (1 - matrix.sum(1)).diag()


def spectral_gap(matrix: torch.Tensor) -> float:
    """Return 1 minus the second largest magnitude of an eigenvalue. Larger gaps mix faster."""
    return float(1 - torch.linalg.eigvals(matrix.double() - 1 / len(matrix)).abs().max())


def _validated(given: torch.Tensor | Sequence[Sequence[float]], ranks: int) -> torch.Tensor:
    matrix = torch.as_tensor(given, dtype=torch.float64, device="cpu").clone()
    if matrix.shape != (ranks, ranks):
        raise ValueError(
            f"the topology must be {ranks} x {ranks}, for each rank, not {list(matrix.shape)}"
        )
    if not (matrix >= 0).all():
        raise ValueError("the topology's weights must not be negative or NaN")
    for what, sums in ("row", matrix.sum(1)), ("column", matrix.sum(0)):
        if (sums[worst := (sums - 1).abs().argmax()] - 1).abs() > _TOLERANCE:
            raise ValueError(f"{what} {worst} of the topology sums to {sums[worst]:.6g}, not 1")
    if spectral_gap(matrix) < 1e-9:
        raise ValueError(
            "the topology is not connected, or oscillates for want of weights on its diagonal"
        )
    return matrix


def mixing_matrices(
    topology: Topology, ranks: int, *, symmetric: bool = False
) -> list[torch.Tensor]:
    """Return the matrices that steps use in turn. Compressed methods need one, and `symmetric`."""
    if not isinstance(topology, str):
        matrix = _validated(topology, ranks)
        if symmetric and (matrix - matrix.T).abs().max() > _TOLERANCE:
            raise ValueError("compressed gossip needs a symmetric topology, such as (W + W.T) / 2")
        matrices = [matrix]
    elif symmetric and topology == "one-peer-exp":
        raise ValueError("compressed gossip needs a constant topology; one-peer-exp is for DPSGD")
    else:
        matrices = _named(checks.choice("topology", topology, NAMES), ranks)
    return [(matrix + matrix.T) / 2 for matrix in matrices] if symmetric else matrices
