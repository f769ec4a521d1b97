"""The centralized and decentralized methods for two ranks, tuned in plain PyTorch.

Each works on flat vectors that it allocates once, and checks nothing.
"""

import functools

import torch
import torch.distributed as dist

LR, MOMENTUM, CONSENSUS = 1e-3, 0.9, 0.1
Weights = list[torch.Tensor]


def packed(flags: torch.Tensor) -> torch.Tensor:
    """One multiplication gathers eight bytes' low bits into the top byte."""
    return flags.view(torch.int64).mul_(0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)


class Vector:
    """Zeros for all weights, flat and by tensor."""

    def __init__(self, weights: Weights, dtype: torch.dtype = torch.float32) -> None:
        lengths = [weight.numel() for weight in weights]
        self.flat = torch.zeros(sum(lengths) + -sum(lengths) % 8, dtype=dtype)
        self.parts = self.flat[: sum(lengths)].split(lengths)
        self.shaped = [part.view(w.shape) for part, w in zip(self.parts, weights, strict=True)]

    def read(self, tensors: Weights) -> torch.Tensor:
        torch._foreach_copy_(self.shaped, tensors)
        return self.flat


class Signs:
    def __init__(self, weights: Weights) -> None:
        self.work, self.lengths = Vector(weights), torch.tensor([w.numel() for w in weights])
        self.table = 1.0 - 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)

    def encode(self, v: Vector) -> torch.Tensor:
        torch.abs(v.flat, out=self.work.flat)
        scales = torch.stack([part.mean() for part in self.work.parts])
        return torch.cat([scales.view(torch.uint8), packed(v.flat.signbit())])

    def add(self, message: torch.Tensor, *targets: tuple[Vector, float]) -> None:
        scales, bits = message.tensor_split([4 * len(self.lengths)])
        torch.index_select(self.table, 0, bits.int(), out=self.work.flat.view(-1, 8))
        for target, weight in targets:
            factors = (scales.view(torch.float32) * weight).tolist()
            for part, signs, factor in zip(target.parts, self.work.parts, factors, strict=True):
                part.add_(signs, alpha=factor)


class Largest:
    def __init__(self, weights: Weights) -> None:
        self.work = Vector(weights)

    def encode(self, v: Vector) -> torch.Tensor:
        torch.abs(v.flat, out=self.work.flat)
        positions = torch.cat(
            [
                part.topk(max(1, len(part) // 100), sorted=False).indices + part.storage_offset()
                for part in self.work.parts
            ]
        )
        return torch.stack([v.flat[positions].view(torch.int32), positions.int()])

    def add(self, message: torch.Tensor, *targets: tuple[Vector, float]) -> None:
        for target, weight in targets:
            target.flat.index_add_(0, message[1], message[0].view(torch.float32) * weight)


def _swapped(message: torch.Tensor, theirs: torch.Tensor | None = None) -> torch.Tensor:
    theirs, peer = torch.empty_like(message) if theirs is None else theirs, 1 - dist.get_rank()
    for work in dist.isend(message, peer), dist.irecv(theirs, peer):
        work.wait()
    return theirs


class Method:
    def __init__(
        self,
        weights: Weights,
        code: type[Signs | Largest] = Signs,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.weights, self.code = weights, code(weights)
        self.x, self.first, self.second = (Vector(weights, dtype) for _ in range(3))
        self.steps = 0

    @functools.cached_property
    def sgd(self) -> torch.optim.SGD:
        return local_sgd(self.weights)

    @torch.no_grad()
    def error_feedback(self) -> None:
        g, momentum, error = self.x, self.first, self.second
        g.read([weight.grad for weight in self.weights])
        error.flat += torch.add(g.flat, momentum.flat, alpha=MOMENTUM, out=momentum.flat)
        message = self.code.encode(error)
        g.flat.zero_()
        self.code.add(message, (error, -1), (g, 0.5))
        self.code.add(_swapped(message), (g, 0.5))
        torch._foreach_add_(self.weights, g.shaped, alpha=-LR)

    @torch.no_grad()
    def sign_sgd(self) -> None:
        g, momentum = self.x, self.first
        g.read([weight.grad for weight in self.weights])
        torch.add(g.flat, momentum.flat, alpha=MOMENTUM, out=momentum.flat)
        message = packed(momentum.flat.signbit())
        for bits, signs in (message, g), (_swapped(message), self.second):
            torch.index_select(self.code.table, 0, bits.int(), out=signs.flat.view(-1, 8))
        g.flat += self.second.flat
        torch._foreach_add_(self.weights, g.shaped, alpha=-LR / 2)

    @torch.no_grad()
    def dpsgd(self) -> None:
        self.sgd.step()
        self.x.flat.lerp_(_swapped(self.x.read(self.weights), self.first.flat), 0.5)
        torch._foreach_copy_(self.weights, self.x.shaped)

    @torch.no_grad()
    def choco(self) -> None:
        public, pull = self.first, self.second
        self.sgd.step()
        torch._foreach_add_(self.weights, pull.shaped, alpha=CONSENSUS)
        self.x.read(self.weights).sub_(public.flat)
        message = self.code.encode(self.x)
        self.code.add(message, (public, 1), (pull, -0.5))
        self.code.add(_swapped(message), (pull, 0.5))

    @torch.no_grad()
    def deep_squeeze(self) -> None:
        error = self.first
        self.sgd.step()
        error.flat += self.x.read(self.weights)
        message = self.code.encode(error)
        self.code.add(message, (error, -1), (self.x, -0.5 * CONSENSUS))
        self.code.add(_swapped(message), (self.x, 0.5 * CONSENSUS))
        torch._foreach_copy_(self.weights, self.x.shaped)

    @torch.no_grad()
    def dcd(self) -> None:
        """With bfloat16 messages, as `ecd` too."""
        theirs, own = self.first, self.second
        self.sgd.step()
        change = self.x.read(self.weights).sub_(own.flat, alpha=1.5).add_(theirs.flat, alpha=0.5)
        message = change.bfloat16()
        own.flat += change.copy_(message)
        theirs.flat += change.copy_(_swapped(message))
        torch._foreach_copy_(self.weights, own.shaped)

    @torch.no_grad()
    def ecd(self) -> None:
        self.steps += 1
        mean, work = self.first.flat, self.second.read(self.weights)
        self.sgd.step()
        new = self.x.read(self.weights).sub_(work).add_(mean)
        message = work.lerp_(new, self.steps / 2).bfloat16()
        mean.lerp_(work.copy_(message).lerp_(_swapped(message).float(), 0.5), 2 / self.steps)
        torch._foreach_copy_(self.weights, self.x.shaped)


def local_sgd(weights: Weights) -> torch.optim.SGD:
    return torch.optim.SGD(weights, LR, MOMENTUM, fused=True)
