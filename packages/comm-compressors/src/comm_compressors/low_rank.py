"""PowerSGD, whose factors can be added up on the way, so that ranks all-reduce them."""

import dataclasses
import math
from collections.abc import Generator

import torch

from comm_compressors.compressor import Compressor, Key
from comm_compressors.parts import Part, Residual
from cuda_tools import checks

Rounds = Generator[torch.Tensor, torch.Tensor, None]
"""Yields tensors, and is sent each one's sum over the ranks. It ends by writing the mean."""


def whole_rounds(part: Part, ranks: int) -> Rounds:
    part.values.copy_((yield part.values / ranks))


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    basis: torch.Tensor = torch.linalg.qr(columns).Q
    return basis.contiguous()


@dataclasses.dataclass
class LowRank(Compressor):
    """PowerSGD (Vogels et al., 2019): one step of power iteration on [first dimension, the rest].

    Under DDP it starts from the last step's result, and elsewhere from random vectors. Exchanges
    send a tensor whole unless this halves it.
    """

    rank: int = 1

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        checks.integer("rank", self.rank, 1, 1 << 30)

    def _sizes(self, shape: torch.Size) -> tuple[int, int, int]:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        return rows, columns, min(self.rank, rows, columns)

    def nbytes(self, shape: torch.Size) -> int:
        rows, columns, rank = self._sizes(shape)
        return 4 * (rows + columns) * rank

    def pays_for(self, shape: torch.Size) -> bool:
        return self.nbytes(shape) <= 2 * shape.numel()

    def _start(self, shape: torch.Size, key: Key, device: torch.device) -> torch.Tensor:
        return torch.randn(
            self._sizes(shape)[1:],
            generator=key.generator(device),
            dtype=torch.float32,
            device=device,
        )

    def encode(self, tensor: torch.Tensor, key: Key) -> torch.Tensor:
        matrix = tensor.view(self._sizes(tensor.shape)[:2])
        with torch.autocast(tensor.device.type, enabled=False):
            left = _orthonormal(matrix @ self._start(tensor.shape, key, tensor.device))
            return torch.cat([left, matrix.T @ left]).view(-1).view(torch.uint8)

    def decode(self, payload: torch.Tensor, shape: torch.Size, key: Key) -> torch.Tensor:
        rows, _, rank = self._sizes(shape)
        both = payload.view(torch.float32).view(-1, rank)
        with torch.autocast(payload.device.type, enabled=False):
            return both[:rows] @ both[rows:].T

    def consensus_stepsize(self, shape: torch.Size) -> float:
        rows, columns, rank = self._sizes(shape)
        return rank / min(rows, columns)

    def memory_length(self, shape: torch.Size) -> int:
        return math.prod(self._sizes(shape)[1:])

    def rounds(self, part: Part, ranks: int, memory: Residual | None) -> Rounds:
        """`memory` is an old and a new tensor of `memory_length` floats, at first zeros."""
        assert memory
        rows, columns, rank = self._sizes(part.shape)
        matrix = mean = part.values.view(rows, columns)
        if part.residual is not None:
            old, new = (residual[:-1].view(rows, columns) for residual in part.residual)
            matrix = torch.add(matrix, old, out=new)
        # A vector that was never set, or met only zeros, starts afresh.
        last, fresh = (
            memory[0].view(columns, rank),
            self._start(part.shape, part.key, matrix.device),
        )
        start = (last / last.abs().amax(0)).where(last.any(0), fresh)
        left = _orthonormal((yield (start.T @ matrix.T).T / ranks))
        right = memory[1].view(columns, rank).copy_((yield (left.T @ matrix).T / ranks))
        if part.residual is not None:
            matrix.addmm_(left, right.T, alpha=-1)
        torch.mm(left, right.T, out=mean)
