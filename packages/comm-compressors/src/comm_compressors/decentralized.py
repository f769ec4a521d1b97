"""The decentralized methods. In the recurrences, y is x after the wrapped optimizer's step."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from comm_compressors.bundle import Bundle, Member
from comm_compressors.codes import QSGD, WHOLE, Half, Sparsifier
from comm_compressors.compressor import Compressor
from comm_compressors.gossip import Gossip, Plan
from comm_compressors.link import Exchange
from comm_compressors.topology import Topology, mixing_matrices
from cuda_tools import Sender, checks

LocalStep = Callable[[], object]

_HALVES = {dtype: Half(dtype) for dtype in (torch.bfloat16, torch.float16)}


def _less_own(senders: dict[int, Sender], own: int) -> list[Sender]:
    """Weigh the senders by W - I."""
    return [sender._replace(weight=sender.weight - (j == own)) for j, sender in senders.items()]


def _publish(bundle: Bundle, senders: dict[int, Sender], own: int) -> None:
    """Add the own message to xhat, and what the neighbours' differ from it to the pull."""
    bundle.layout.decode([senders[own]._replace(weight=1)], bundle.states("xhat"), keep=1)
    bundle.layout.decode(_less_own(senders, own), bundle.states("pull"), keep=1)


def _kernels_take(weight: torch.Tensor) -> bool:
    return weight.dtype == torch.float32 and weight.is_contiguous() and weight.data_ptr() % 4 == 0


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

    def _code(self, member: Member) -> Compressor:
        """Sixteen bits hold a 16-bit weight exactly."""
        return _HALVES.get(member.weight.dtype, WHOLE)

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return {}

    def _plan_for(self, members: list[Member]) -> Plan:
        storages = {member.weight.untyped_storage().data_ptr() for member in members}
        self._may_overlap = len(storages) < len(members)
        return super()._plan_for(members)

    def _step(self, plan: Plan, local_step: LocalStep) -> None:
        local_step()
        self._start(plan, self._mix)()

    def _mix(self, bundle: Bundle) -> Exchange[None]:
        """Only joined weights are sent through the scratch."""
        non_finite = bundle.read(bundle.is_joined)
        senders = yield from self._share(bundle.batch, non_finite, verbatim=bundle.apart)
        mix = self._mix_pair if len(senders) == 2 and not self._may_overlap else self._mix_many
        mix(bundle, senders)

    def _mix_pair(self, bundle: Bundle, senders: dict[int, Sender]) -> None:
        """The weights are one of the two terms, and the other can be read from its message.

        Weights that share their memory would be mixed twice.
        """
        own = senders.pop(self._link.rank)
        (theirs,), parts = senders.values(), bundle.layout.parts
        places = [None if i in bundle.apart else part.values for i, part in enumerate(parts)]
        bundle.layout.decode([theirs._replace(weight=1)], places)
        values = bundle.batch.shaped.copy()
        payloads = bundle.layout.payloads(theirs.buffer, bundle.apart)
        for index, payload in zip(bundle.apart, payloads, strict=True):
            values[bundle.batch.joined[index].start] = payload
        bundle.move(self.steps, values, [theirs.weight] * len(values), keep=own.weight)

    def _mix_many(self, bundle: Bundle, senders: dict[int, Sender]) -> None:
        """Sums go straight into the weights where they can, and else through the scratch."""
        places, staged = [part.values for part in bundle.layout.parts], [True] * len(bundle.weights)
        for index, weight in bundle.apart.items():
            if _kernels_take(weight):
                places[index], staged[bundle.batch.joined[index].start] = weight, False
        bundle.layout.decode(list(senders.values()), places)
        torch.autograd.graph.increment_version(places)
        bundle.move(self.steps, bundle.batch.shaped, only=staged)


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
        return member.stepsize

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

    def _step(self, plan: Plan, local_step: LocalStep) -> None:
        stepsizes = {bundle: self._stepsizes(bundle.members) for bundle in plan.bundles.values()}

        def mix(bundle: Bundle) -> Exchange[None]:
            bundle.move(self.steps, bundle.shaped("pull"), stepsizes[bundle])
            non_finite = bundle.read()
            bundle.batch.add(bundle.states("xhat"), -1, non_finite)
            senders = yield from self._share(bundle.batch, non_finite)
            _publish(bundle, senders, self._link.rank)

        local_step()
        self.finish()
        self._in_flight = self._start(plan, mix, bounded=False)


class DeepSqueeze(_Consensus):
    """DeepSqueeze (Tang et al., 2019), which compresses the weights with error feedback.

    With `consensus_stepsize` as gamma::

        v = y + e;    q = C(v);    e = v - q;    send q
        x = y + gamma * (sum_j W[i, j] * q_j - q)
    """

    def _family(self, member: Member) -> None:
        """Residuals cannot be joined."""

    def _default_stepsize(self, member: Member) -> float:
        """Unlike CHOCO's, its error does not shrink as the ranks agree, and grows with gamma."""
        return super()._default_stepsize(member) / (1 if member.compressor is WHOLE else 4)

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return {"residual": member.weight.numel() + 1}

    def _step(self, plan: Plan, local_step: LocalStep) -> None:
        stepsizes = {bundle: self._stepsizes(bundle.members) for bundle in plan.bundles.values()}

        def mix(bundle: Bundle) -> Exchange[None]:
            residuals = [(member.state["residual"],) * 2 for member in bundle.members]
            senders = yield from self._share(bundle.batch, bundle.read(), residuals)
            bundle.layout.decode(_less_own(senders, self._link.rank))
            bundle.move(self.steps, bundle.batch.shaped, stepsizes[bundle])

        local_step()
        self._start(plan, mix)()


class _Estimating(Gossip):
    """Methods that start from their neighbours' weights, and then need unbiased messages."""

    contractive = False

    @abc.abstractmethod
    def _take_first(self, bundle: Bundle, senders: dict[int, Sender]) -> None:
        """Fill the state from messages that hold whole weights."""

    def _begin(self, members: list[Member]) -> None:
        def mix(bundle: Bundle) -> Exchange[None]:
            self._take_first(bundle, (yield from self._share(bundle.batch, bundle.read())))

        plan = self._plan_for([dataclasses.replace(m, compressor=WHOLE) for m in members])
        with plan.batches.attached():
            self._start(plan, mix)()


class DCD(_Estimating):
    """Difference compression (Tang et al., 2018), for mild compression only.

    The first step sends whole weights, as xhat. Then::

        q = C(sum_j W[i, j] * xhat_j + (y - xhat_i) - xhat_i);    send q
        xhat_j = xhat_j + q_j;    x = xhat_i
    """

    def _state_lengths(self, member: Member) -> dict[str, int]:
        return dict.fromkeys(("xhat", "pull"), member.weight.numel())

    def _take_first(self, bundle: Bundle, senders: dict[int, Sender]) -> None:
        _publish(bundle, senders, self._link.rank)

    def _step(self, plan: Plan, local_step: LocalStep) -> None:
        local_step()
        self._start(plan, self._mix)()

    def _mix(self, bundle: Bundle) -> Exchange[None]:
        non_finite = bundle.read()
        bundle.batch.add(bundle.states("xhat"), -1, non_finite)
        bundle.batch.add(bundle.states("pull"), 1, non_finite)
        senders = yield from self._share(bundle.batch, non_finite)
        _publish(bundle, senders, self._link.rank)
        bundle.move(self.steps, bundle.shaped("xhat"))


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
        for member in members:
            noise = math.sqrt(member.weight.numel())
            if isinstance(code := member.compressor, QSGD) and noise >= 2**code.bits:
                raise ValueError(
                    f"ECD compresses whole weights, and {code} would add more noise than they hold "
                    f"to those of shape {list(member.weight.shape)}; use Half(), or Choco"
                )
        super()._begin(members)

    def _take_first(self, bundle: Bundle, senders: dict[int, Sender]) -> None:
        self._absorb(bundle, senders, 1)

    def _step(self, plan: Plan, local_step: LocalStep) -> None:
        copies = {}
        for bundle in plan.bundles.values():
            bundle.read()
            copies[bundle] = bundle.batch.flat.clone()
        local_step()
        self._start(plan, lambda bundle: self._mix(bundle, copies.pop(bundle)))()

    def _mix(self, bundle: Bundle, before: torch.Tensor) -> Exchange[None]:
        """`before` is x, laid out like the scratch."""
        t, batch, non_finite = self.steps + 1, bundle.batch, bundle.read()
        batch.flat -= before
        terms = {"s": 1.0} | {f"xhat {j}": weight for j, weight in self._neighbours.items()}
        for name, weight in terms.items():
            batch.add(bundle.states(name), weight, non_finite)
        if not non_finite and checks.all_finite(*(part.values for part in batch.layout.parts)):
            bundle.move(self.steps, batch.shaped)
        torch.lerp(before, batch.flat, t / 2, out=batch.flat)
        del before
        senders = yield from self._share(batch, non_finite)
        self._absorb(bundle, senders, 2 / t)

    def _absorb(self, bundle: Bundle, senders: dict[int, Sender], share: float) -> None:
        shares = [sender._replace(weight=sender.weight * share) for sender in senders.values()]
        bundle.layout.decode(shares, bundle.states("s"), 1 - share)
        for rank, sender in senders.items():
            estimates = bundle.states(f"xhat {rank}")
            bundle.layout.fade(sender, estimates, share)
            bundle.layout.decode([sender._replace(weight=share)], estimates, keep=1)
