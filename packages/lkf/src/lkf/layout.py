"""How weights form one vector, and how that is cut into the covariance's blocks."""

from collections.abc import Sequence

import torch

from cuda_tools import triangle_length


def _runs(lengths: Sequence[int], block_size: int) -> list[int]:
    runs = [0]
    for length in lengths:
        if runs[-1] and runs[-1] + length > block_size:
            runs.append(0)
        runs[-1] += length
    return runs


def block_sizes(lengths: Sequence[int], block_size: int) -> list[int]:
    """Join tensors into runs of at most `block_size`, and cut longer ones, remainder last.

    Examples:
        >>> block_sizes([6, 3, 1, 35, 2], 16)
        [10, 16, 16, 3, 2]
    """
    runs = _runs(lengths, block_size)
    return [min(block_size, run - start) for run in runs for start in range(0, run, block_size)]


def covariance_entries(lengths: Sequence[int], block_size: int, ranks: int) -> int:
    """Return the least that the fullest rank holds, without listing the many blocks."""
    cuts = [divmod(run, block_size) for run in _runs(lengths, block_size)]
    whole = triangle_length(block_size)
    total = sum(count * whole + triangle_length(rest) for count, rest in cuts)
    largest = max(whole if count else triangle_length(rest) for count, rest in cuts)
    return max(-(-total // ranks), largest)


def shaped_like(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """View a vector as the tensors that it holds, each with its first index varying fastest."""
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [
        part.view(tensor.shape[::-1]).permute([*reversed(range(tensor.ndim))])
        for part, tensor in zip(parts, tensors, strict=True)
    ]
