"""Products with a `PackedSymmetric` Q whose downdates are deferred, and a Kalman filter on one.

`low_rank` is a contiguous float64 matrix U with a column for each row of Q. Of U^T U, only the
entries within the blocks of Q count.
"""

import torch

from cuda_tools import _core
from cuda_tools.backends import dispatch
from cuda_tools.packed_format import KalmanSettings, PackedSymmetric
from cuda_tools.reference import packed as reference


def packed_matvec(
    packed: PackedSymmetric, x: torch.Tensor, low_rank: torch.Tensor | None = None
) -> torch.Tensor:
    """Return (Q - U^T U) x for a contiguous float64 x, reading each stored entry once.

    Examples:
        >>> packed = PackedSymmetric(torch.tensor([1.0, 2.0, 3.0]).double(), [(0, 2)], 2)
        >>> packed_matvec(packed, torch.tensor([1.0, 10.0]).double()).tolist()
        [21.0, 32.0]
    """
    out = torch.zeros_like(x)
    low_rank = x.new_empty(0, packed.length) if low_rank is None else low_rank
    dispatch(x.device, _core.packed_matvec, reference.packed_matvec, packed, x, low_rank, out)
    return out


def packed_downdate(packed: PackedSymmetric, low_rank: torch.Tensor) -> None:
    """Replace Q by Q - U^T U, in one pass."""
    dispatch(low_rank.device, _core.packed_downdate, reference.packed_downdate, packed, low_rank)


def kalman_update(
    measurement: torch.Tensor,
    product: torch.Tensor,
    new_row: torch.Tensor,
    scalars: torch.Tensor,
    skipped: torch.Tensor,
    settings: KalmanSettings,
) -> None:
    """Finish an update of a filter whose covariance is growth * (Q - U^T U), without waiting.

    `measurement` is h and then the error e, `product` is y = (Q - U^T U) h, and `scalars` holds the
    forgetting factor and the growth. With gain = growth / (blocks * forgetting + growth * h.y)::

        new_row = sqrt(gain) * y                               the next row of U
        product = gain * e * y                                 the weights' change
        growth = min(growth / forgetting, most_growth)
        forgetting = nue * forgetting + 1 - nue

    Unless the gain is positive and gain * e finite, both vectors become zero, the scalars stay, and
    the int64 scalar `skipped` grows by one.
    """
    arguments = measurement, product, new_row, scalars, skipped, settings
    dispatch(product.device, _core.kalman_update, reference.kalman_update, *arguments)
