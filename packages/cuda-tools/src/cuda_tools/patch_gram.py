"""Sums of outer products of a convolution's patches, which for a 1 x 1 kernel are plain rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from cuda_tools import _core, checks
from cuda_tools.backends import dispatch, runs_cpu_kernels
from cuda_tools.matmul import has_tensor_cores
from cuda_tools.packed_format import triangle_length
from cuda_tools.triangles import pack_triangle

_MOST_TAPS = 64
_CHUNK_ELEMENTS = 1 << 24


class Patches(NamedTuple):
    """Each pair is for rows, then columns. `before` and `after` are padding with zeros."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)
    after: tuple[int, int] = (0, 0)

    @property
    def padding(self) -> list[int]:
        """As `torch.nn.functional.pad` takes it."""
        return [self.before[1], self.after[1], self.before[0], self.after[0]]

    def of(self, images: torch.Tensor) -> torch.Tensor:
        """View the images as [image, row, column, channel, tap row, tap column]."""
        patches = torch.nn.functional.pad(images, self.padding) if any(self.padding) else images
        for dim, (taps, stride, dilation) in enumerate(zip(*self[:3], strict=True), 2):
            patches = patches.unfold(dim, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        return patches.movedim(1, 3)


def _check_geometry(patches: Patches, *lengths: int) -> None:
    for length, *numbers in zip(lengths, *patches, strict=True):
        taps, _, dilation, before, after = (
            checks.integer(name, number, int(name not in ("before", "after")), 1 << 24)
            for name, number in zip(patches._fields, numbers, strict=True)
        )
        if length + before + after <= (taps - 1) * dilation:
            raise ValueError("the kernel exceeds the padded images")


def _chunks(images: torch.Tensor, patches: Patches) -> Iterator[torch.Tensor]:
    per_image = math.prod(images.shape[1:]) * math.prod(patches.kernel)
    for chunk in map(patches.of, images.split(-(-_CHUNK_ELEMENTS // per_image))):
        side = 1 if chunk.shape[1] > chunk.shape[2] else 2
        pieces = min(chunk.numel() // _CHUNK_ELEMENTS, chunk.shape[side])
        yield from chunk.tensor_split(pieces, side) if pieces > 1 else [chunk]


def _power_of_two_near(scale: float | torch.Tensor) -> float | torch.Tensor:
    """A tensor is not read, as that would wait for its device."""
    if isinstance(scale, torch.Tensor):
        exponent = scale.view(torch.int32) & 0x7F800000
        return exponent.clamp_(min=1 << 23).view(torch.float32)
    return math.ldexp(0.5, math.frexp(scale)[1])


def _times(tensor: torch.Tensor, factor: float | torch.Tensor) -> torch.Tensor:
    return tensor * factor if isinstance(factor, torch.Tensor) or factor != 1 else tensor


@torch.no_grad()
def _by_products(
    images: torch.Tensor,
    patches: Patches,
    out: torch.Tensor,
    scale: float | torch.Tensor,
    weight: float,
) -> None:
    _check_geometry(patches, *images.shape[2:])
    size = images.shape[1] * math.prod(patches.kernel) // len(out)
    # Products of 16-bit numbers are exact in float32, and a GPU's tensor cores take those.
    narrow = has_tensor_cores(images.device) and images.itemsize == 2 and out.dtype == torch.float32
    scale = scale.reshape(()).to(out.dtype) if isinstance(scale, torch.Tensor) else scale
    # Squares of bfloat16 can leave float32's range, and a power of two rounds nothing.
    before = scale
    if narrow:
        before = _power_of_two_near(scale) if images.dtype == torch.bfloat16 else 1
        after = scale / before

    def gram_of(chunk: torch.Tensor) -> torch.Tensor:
        rows = chunk.to(
            images.dtype if narrow else out.dtype, memory_format=torch.contiguous_format
        )
        rows = _times(rows.reshape(-1, len(out), size).transpose(0, 1), before)
        if narrow:
            return _times(_times(torch.bmm(rows.mT, rows, out_dtype=out.dtype), after), after)
        # With `out`, autocast leaves it alone.
        return torch.bmm(rows.mT, rows, out=out.new_empty(len(out), size, size))

    for chunk in _chunks(images, patches):
        pack_triangle(gram_of(chunk), add_to=out, weight=weight)


def add_patch_gram(
    images: torch.Tensor,
    patches: Patches,
    out: torch.Tensor,
    *,
    scale: float | torch.Tensor = 1,
    weight: float = 1,
) -> torch.Tensor:
    """Add `weight` times the sum of a a^T to `out`, over the patches a of `scale * images`.

    Images are [image, channel, row, column]. A patch is ordered (channel, row, column). `out` is
    [group, triangle] in float32 or float64, with the channels cut into that many groups. On a CPU,
    one float32 group has a kernel that forms no patches. All else goes through matrix products.

    Examples:
        >>> add_patch_gram(torch.tensor([[[[1.0, 2.0, 3.0]]]]), Patches((1, 2)), torch.zeros(1, 3))
        tensor([[ 5.,  8., 13.]])
    """
    checks.float_tensor("images", images, checks.ALL_FLOAT_DTYPES)
    checks.float_tensor("out", out, checks.WIDE_FLOAT_DTYPES)
    if images.device != out.device:
        raise ValueError(f"the images are on {images.device}, but out is on {out.device}")
    if (
        images.ndim != 4
        or out.ndim != 2
        or not (groups := out.shape[0])
        or images.shape[1] % groups
    ):
        raise ValueError(
            f"images of shape {list(images.shape)} and an out of {list(out.shape)} are not "
            "[image, channel, row, column] and [group, triangle]"
        )
    size = images.shape[1] // groups * math.prod(patches.kernel)
    if out.shape[1] != triangle_length(size):
        raise ValueError(f"out must have {triangle_length(size)} columns, not {out.shape[1]}")
    if not images.numel():
        return out
    plain = groups == 1 and out.dtype == torch.float32 and images.dtype != torch.float64
    if runs_cpu_kernels(images) and plain and max(patches.kernel) <= _MOST_TAPS:
        if not images.is_contiguous(memory_format=torch.channels_last):
            images = images.contiguous()
        dispatch(
            out.device, _core.patch_gram, _by_products, images, patches, out, float(scale), weight
        )
    else:
        _by_products(images, patches, out, scale, weight)
    return out
