"""The decentralized methods. In the recurrences, y is x after the wrapped optimizer's step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from comm_compressors.codes import WHOLE, Sparsifier
from comm_compressors.compressor import Compressor
from comm_compressors.gossip import Gossip, Member
from comm_compressors.parts import Layout
from comm_compressors.topology import Topology, mixing_matrices
from comm_compressors.weights import flat_copy
from cuda_tools import Sender, checks

LocalStep = Callable[[], object]


def _weights(members: list[Member]) -> list[torch.Tensor]:
    return [flat_copy(member.weight) for member in members]


def _states(members: list[Member], name: str) -> list[torch.Tensor]:
    return [member.state[name] for member in members]


def _less_own(senders: list[Sender], own: Sender) -> list[Sender]:
    """Weigh the senders by W - I."""
    return [s._replace(weight=s.weight - (s.rank == own.rank)) for s in senders]


class DPSGD(Gossip):
    """Decentralized parallel SGD (Lian et al., 2017), without compression.

    With y the weights after the wrapped optimizer's step::

        send y;    x = sum_j W[i, j] * y_j
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, *, topology: Topology, **options: Any
    ) -> None:
        super().__init__(optimizer, compressor=WHOLE, topology=topology, **options)

    def _mixing(self, topology: Topology) -> list[torch.Tensor]:
        return mixing_matrices(topology, self._link.size)

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return {}

    def _step(self, members: list[Member], local_step: LocalStep) -> None:
        local_step()
        layout, _, receive = self._send(members, values := _weights(members))
        layout.decode(receive())
        self._assign(members, values)


class _Consensus(Gossip):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        compressor: Compressor,
        topology: Topology,
        consensus_stepsize: float | None = None,
        **options: Any,
    ) -> None:
        self.consensus_stepsize = consensus_stepsize
        super().__init__(optimizer, compressor=compressor, topology=topology, **options)
        self._stepsizes(self._members())

    def _default_stepsize(self, member: Member) -> float:
        return member.compressor.consensus_stepsize(member.weight.shape)

    def _stepsizes(self, members: list[Member]) -> list[float]:
        if self.consensus_stepsize is None:
            return [self._default_stepsize(member) for member in members]
        return [checks.positive("consensus_stepsize", self.consensus_stepsize, most=1)] * len(
            members
        )

    def _options(self, members: Any) -> dict[str, Any]:
        return super()._options(members) | {"consensus_stepsize": self.consensus_stepsize}


class Choco(_Consensus):
    """CHOCO-SGD (Koloskova et al., 2019), which tolerates any compression::

        x = y + gamma * pull;    q = C(x - xhat);    send q
        xhat = xhat + q;    pull = pull + sum_j W[i, j] * q_j - q

    The paper's s is xhat + pull. Rounding in that large sum would make the ranks' mean drift.

    The messages travel during the next forward and backward pass. `consensus_stepsize` is gamma. By
    default each tensor gets a stable one from its compressor. Halve it if `consensus_distance()`
    keeps growing.
    """

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return dict.fromkeys(("xhat", "pull"), member.weight.numel())

    def _step(self, members: list[Member], local_step: LocalStep) -> None:
        stepsizes = self._stepsizes(members)
        public, pulls = _states(members, "xhat"), _states(members, "pull")
        local_step()
        self.finish()
        self._move(members, pulls, stepsizes)
        differences = [x.sub_(xhat) for x, xhat in zip(_weights(members), public, strict=True)]
        layout, own, receive = self._send(members, differences)
        layout.decode([own], public, keep=1)
        for part, pull in zip(layout.parts, pulls, strict=True):
            part.values = pull
        self._in_flight = lambda: layout.decode(_less_own(receive(), own), keep=1)


class DeepSqueeze(_Consensus):
    """DeepSqueeze (Tang et al., 2019), which compresses the weights with error feedback.

    With `consensus_stepsize` as gamma::

        v = y + e;    q = C(v);    e = v - q;    send q
        x = y + gamma * (sum_j W[i, j] * q_j - q)
    """

    def _default_stepsize(self, member: Member) -> float:
        """Unlike CHOCO's, its error does not shrink as the ranks agree, and grows with gamma."""
        return super()._default_stepsize(member) / (1 if member.compressor is WHOLE else 4)

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return {"residual": member.weight.numel() + 1}

    def _step(self, members: list[Member], local_step: LocalStep) -> None:
        stepsizes = self._stepsizes(members)
        local_step()
        residuals = [(residual, residual) for residual in _states(members, "residual")]
        layout, own, receive = self._send(members, values := _weights(members), residuals)
        layout.decode(_less_own(receive(), own))
        self._move(members, values, stepsizes)


class _Estimating(Gossip):
    """Methods that start from their neighbours' weights, and then need unbiased messages."""

    contractive = False

    def _first_weights(self, members: list[Member]) -> tuple[Layout, list[Sender]]:
        whole = [dataclasses.replace(member, compressor=WHOLE) for member in members]
        layout, _, receive = self._send(whole, _weights(members))
        return layout, receive()

    def _local_change(
        self, members: list[Member], local_step: LocalStep
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return x, and what the wrapped optimizer adds to it."""
        before = _weights(members)
        local_step()
        return before, [after.sub_(x) for after, x in zip(_weights(members), before, strict=True)]


class DCD(_Estimating):
    """Difference compression (Tang et al., 2018), for mild compression only.

    The first step sends whole weights, as xhat. Then::

        q = C(sum_j W[i, j] * xhat_j + (y - x) - x);    send q
        xhat_j = xhat_j + q_j;    x = xhat_i
    """

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return dict.fromkeys(("xhat", "pull"), member.weight.numel())

    def _begin(self, members: list[Member]) -> None:
        layout, senders = self._first_weights(members)
        layout.decode(senders, pulls := _states(members, "pull"))
        torch._foreach_copy_(public := _states(members, "xhat"), _weights(members))
        torch._foreach_sub_(pulls, public)

    def _step(self, members: list[Member], local_step: LocalStep) -> None:
        public, pulls = _states(members, "xhat"), _states(members, "pull")
        _, changes = self._local_change(members, local_step)
        torch._foreach_add_(changes, pulls)
        layout, own, receive = self._send(members, changes)
        layout.decode(_less_own(receive(), own), pulls, keep=1)
        layout.decode([own], public, keep=1)
        self._assign(members, public)


class ECD(_Estimating):
    """Extrapolation compression (Tang et al., 2018), for mild compression only. At step t::

        new = sum_j W[i, j] * xhat_j + (y - x);    q = C((1 - t / 2) * x + t / 2 * new);    x = new
        send q;    xhat_j = (1 - 2 / t) * xhat_j + 2 / t * q_j

    With a sparsifier, xhat_j changes only where j sent, which takes a copy for each neighbour.
    Otherwise their weighted sum is enough.
    """

    def _state_lengths(self, member: Member) -> dict[str, int]:
        apart = isinstance(member.compressor, Sparsifier)
        names = [f"xhat {rank}" for rank in self._neighbours] if apart else ["s"]
        return dict.fromkeys(names, member.weight.numel())

    def _begin(self, members: list[Member]) -> None:
        self._absorb(members, *self._first_weights(members), 1)

    def _step(self, members: list[Member], local_step: LocalStep) -> None:
        t, neighbours = self.steps + 1, self._neighbours
        before, new = self._local_change(members, local_step)
        for member, x, flat in zip(members, before, new, strict=True):
            terms = (
                {"s": 1} if "s" in member.state else {f"xhat {j}": w for j, w in neighbours.items()}
            )
            for name, weight in terms.items():
                flat.add_(member.state[name], alpha=weight)
            x.lerp_(flat, t / 2)
        layout, _, receive = self._send(members, before)
        self._absorb(members, layout, receive(), 2 / t)
        self._assign(members, new)

    def _absorb(
        self, members: list[Member], layout: Layout, senders: list[Sender], share: float
    ) -> None:
        layout.decode(senders)
        for member, (part, span) in zip(members, layout, strict=True):
            if "s" in member.state:
                member.state["s"].lerp_(part.values, share)
                continue
            for sender in senders:
                message = sender.buffer[span], part.shape, part.key._replace(rank=sender.rank)
                estimate = member.state[f"xhat {sender.rank}"]
                moved = estimate.lerp(part.compressor.decode(*message).view(-1), share)
                sparse = part.compressor if isinstance(part.compressor, Sparsifier) else None
                estimate.copy_(moved.where(sparse.sent(*message), estimate) if sparse else moved)
