"""The building blocks of cuda-tools beside their plain-PyTorch counterparts."""

from collections.abc import Callable

import torch

import cuda_tools as ct
from benchmarks.harness import Contender, Options, compare


def _plain_encode(x: torch.Tensor) -> torch.Tensor:
    blocks = x.view(-1, 64)
    lo, hi = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    high, low = (blocks - lo).mul_(15 / (hi - lo)).add_(0.5).to(torch.uint8).chunk(2, dim=1)
    return torch.add(low, high, alpha=16)


def _plain_decode(coded: ct.Coded4, dtype: torch.dtype) -> torch.Tensor:
    codes, lo, hi = coded.codes.view(-1, 32), coded.lo[:, None], coded.hi[:, None]
    return torch.cat([codes >> 4, codes & 15], dim=1).to(dtype).mul_((hi - lo) / 15).add_(lo)


def pairs_for(x: torch.Tensor) -> list[tuple[Contender, Callable[[], object]]]:
    """Return each block and its counterpart, for a flat x of whole blocks."""
    length, dtype, size = len(x), x.dtype, x.itemsize
    blocks, out, coded = x.view(-1, 4096), torch.zeros_like(x), ct.encode4(x)
    rows = ct.BlockSparseRows.zeros(length, 10, 0.01, dtype=dtype, device=x.device)
    for row in range(rows.count):
        ct.block_topk(x.roll(1000 * row), out=rows, row=row)
    offsets, values = rows.offsets.view(len(blocks), -1).long(), rows.values.view(len(blocks), -1)
    coded_size = size + 0.5 + 4 / 64
    return [
        (
            Contender("block_topk", lambda: ct.block_topk(x, 0.01), size + 0.01 * (2 + size)),
            lambda: blocks.gather(1, blocks.abs().topk(41, sorted=False).indices),
        ),
        (
            Contender("gather_rows", lambda: ct.gather_rows(x, rows)),
            lambda: blocks.gather(1, offsets),
        ),
        (
            Contender("scatter_rows", lambda: ct.scatter_rows(rows, out)),
            lambda: out.view(-1, 4096).scatter_add_(1, offsets, values),
        ),
        (Contender("encode4", lambda: ct.encode4(x), coded_size), lambda: _plain_encode(x)),
        (
            Contender("decode4", lambda: ct.decode4(coded, dtype), coded_size),
            lambda: _plain_decode(coded, dtype),
        ),
    ]


def blocks(options: Options) -> None:
    length = 1 << (28 if options.device.type == "cuda" else 26)
    for dtype in options.dtypes:
        for ours, plain in pairs_for(torch.randn(length, dtype=dtype, device=options.device)):
            contenders = [ours, Contender("plain PyTorch", plain)]
            compare(f"{ours.name}, {dtype}", contenders, length, options)
