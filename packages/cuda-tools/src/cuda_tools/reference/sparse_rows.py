"""Block-wise top-k, gather and scatter."""

import torch

from cuda_tools.formats import BlockSparseRows

_FIRST_NAN = 0x7F800001


def _blocks(flat: torch.Tensor, begin: int, size: int, count: int) -> torch.Tensor:
    return flat[begin : begin + size * count].view(count, size)


def _flat(x: torch.Tensor, rows: BlockSparseRows) -> torch.Tensor:
    if x.numel() != rows.length:
        raise ValueError(f"the tensor has {x.numel()} elements, but the rows span {rows.length}")
    return x.contiguous().view(-1)


def block_topk(x: torch.Tensor, rows: BlockSparseRows, row: int) -> None:
    if not 0 <= row < rows.count:
        raise IndexError(f"there is no row {row} among {rows.count}")
    flat = _flat(x, rows).float()
    views = zip(rows.by_block(rows.offsets), rows.by_block(rows.values), strict=True)
    for (begin, size, offsets), (_, _, values) in views:
        blocks = _blocks(flat, begin, size, len(offsets))
        # Bit patterns order like magnitudes. The offset below them breaks ties.
        magnitudes = (blocks.view(torch.int32).long() & 0x7FFFFFFF).clamp(max=_FIRST_NAN)
        keys = magnitudes * size - torch.arange(size, device=x.device)
        chosen = keys.topk(offsets.shape[2], sorted=False).indices.sort().values
        offsets[:, row] = chosen
        values[:, row] = blocks.gather(1, chosen)


def gather_rows(x: torch.Tensor, rows: BlockSparseRows, out: torch.Tensor) -> None:
    flat = _flat(x, rows)
    views = zip(rows.by_block(rows.offsets), rows.by_block(out), strict=True)
    for (begin, size, offsets), (_, _, values) in views:
        blocks = _blocks(flat, begin, size, len(offsets))
        values.flatten(1).copy_(blocks.gather(1, offsets.flatten(1).long() & 0xFFFF))


def scatter_rows(rows: BlockSparseRows, coefficients: torch.Tensor, out: torch.Tensor) -> None:
    total = _flat(out, rows).to(torch.float32, copy=True)
    for positions, values, coefficient in zip(
        rows.positions(), rows.row_values(), coefficients, strict=True
    ):
        total.index_add_(0, positions, coefficient * values.float())
    out.copy_(total.view(out.shape))
