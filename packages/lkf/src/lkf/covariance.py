"""The covariance P = growth * (Q - U^T U), and the state that holds it.

Q is packed, and each rank has some of its blocks. An update only adds a row to U, which all ranks
have, so Q is rewritten once in `DEFERRED` updates.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import cuda_tools
from cuda_tools import Ranks, State, TensorSpec, checkpoint, checks, triangle_length

DEFERRED = 32

MOST_GROWTH = 1e8
"""Beyond this, rounding in the directions that no gradient excites swamps the others."""


def state_specs(length: int, entries: int) -> dict[str, TensorSpec]:
    return {
        "covariance": TensorSpec(entries, torch.float64, "covariance"),
        "deferred": TensorSpec(DEFERRED * length, torch.float64, "deferred"),
        "scalars": TensorSpec(2, torch.float64, "deferred"),
    }


class Covariance:
    """The operations on a state with given blocks. It holds no state itself."""

    def __init__(self, sizes: Sequence[int], ranks: Ranks) -> None:
        self.sizes, self.ranks, self.length = sizes, ranks, sum(sizes)
        self.entries = [triangle_length(size) for size in sizes]
        self._blocks = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
        self._owners = cuda_tools.balance(self.entries, ranks.size)
        self._is_own = [owner == ranks.rank for owner in self._owners]
        self._own_blocks = list(itertools.compress(self._blocks, self._is_own))

    def new_state(self, forgetting: float, scale: float, device: torch.device) -> State:
        own = cuda_tools.PackedSymmetric.identity(
            self._own_blocks, self.length, scale, device=device
        )
        return {
            "covariance": own.values,
            "deferred": own.values.new_zeros(DEFERRED * self.length),
            "scalars": own.values.new_tensor([forgetting, 1]),
            "step": 0,
        }

    def _parts(self, state: State) -> tuple[cuda_tools.PackedSymmetric, torch.Tensor, int]:
        own = cuda_tools.PackedSymmetric(state["covariance"], self._own_blocks, self.length)
        return own, state["deferred"].view(DEFERRED, self.length), state["step"] % DEFERRED

    def update(
        self, state: State, measurement: torch.Tensor, nue: float, skipped: torch.Tensor
    ) -> torch.Tensor:
        """Take in h and the error, which all ranks share. Return the weights' change."""
        own, deferred, used = self._parts(state)
        product = self.ranks.add(cuda_tools.packed_matvec(own, measurement[:-1], deferred[:used]))
        settings = cuda_tools.KalmanSettings(len(self.sizes), nue, MOST_GROWTH)
        row, scalars = deferred[used], state["scalars"]
        cuda_tools.kalman_update(measurement, product, row, scalars, skipped, settings)
        if used == DEFERRED - 1:
            cuda_tools.packed_downdate(own, deferred)
        state["step"] += 1
        return product

    def quadratic_forms(
        self, state: State, vectors: Iterator[torch.Tensor], count: int
    ) -> torch.Tensor:
        """Return h^T P h for this rank's `count` vectors. Each rank may bring its own."""
        own, deferred, used = self._parts(state)
        counts = deferred.new_zeros(self.ranks.size, dtype=torch.int64)
        counts[self.ranks.rank] = count
        counts_by_rank = self.ranks.add(counts).tolist()
        forms = deferred.new_zeros(sum(counts_by_rank))
        sources = (rank for rank, its in enumerate(counts_by_rank) for _ in range(its))
        for form, source in zip(forms, sources, strict=True):
            h = next(vectors) if source == self.ranks.rank else torch.empty_like(deferred[0])
            self.ranks.broadcast(h, source)
            form += h @ cuda_tools.packed_matvec(own, h, deferred[:used])
        self.ranks.add(forms).mul_(state["scalars"][1])
        return forms.split_with_sizes(counts_by_rank)[self.ranks.rank]

    def gather(self, state: State, *, keep: bool) -> torch.Tensor | None:
        """Pass all of Q around, a block at a time, and return it on the CPU if asked to keep it."""
        own = iter(self._parts(state)[0].triangles())
        whole = torch.empty(sum(self.entries) if keep else 0, dtype=torch.float64, device="cpu")
        start = 0
        for entries, owner in zip(self.entries, self._owners, strict=True):
            triangle = (
                next(own) if owner == self.ranks.rank else state["scalars"].new_empty(entries)
            )
            self.ranks.broadcast(triangle, owner)
            if keep:
                whole[start : (start := start + entries)] = triangle
        return whole if keep else None

    def dense_blocks(self, state: State) -> list[torch.Tensor]:
        """Return the blocks of P, for a state that has all of Q."""
        values = state["covariance"].clone()
        whole = cuda_tools.PackedSymmetric(values, self._blocks, self.length)
        _, deferred, used = self._parts(state)
        cuda_tools.packed_downdate(whole, deferred[:used].to(values.device))
        values *= state["scalars"][1].item()
        return [cuda_tools.unpack_triangle(triangle) for triangle in whole.triangles()]

    def restore(self, saved: Mapping[str, Any], device: torch.device) -> State:
        """Return a checked copy of this rank's part of a state that has all of Q."""
        specs = state_specs(self.length, sum(self.entries))
        values = checkpoint.checked_tensor(saved, "covariance", specs.pop("covariance"))
        state = checkpoint.restore_tensors(saved, specs, device)
        for name, tensor in {"covariance": values, **state}.items():
            checks.finite(name, tensor)
        forgetting, growth = state["scalars"].tolist()
        if not (0 < forgetting <= 1 <= growth <= MOST_GROWTH):
            raise ValueError(f"no run has a forgetting of {forgetting} and a growth of {growth}")
        own = itertools.compress(values.split_with_sizes(self.entries), self._is_own)
        step = checks.integer("step", saved["step"], 0, 1 << 62)
        return {"covariance": torch.cat([values[:0], *own]).to(device), **state, "step": step}
