"""The two optimizers."""

import torch
from torch.optim.optimizer import ParamsT

from sparse_mfac.optimizer import WindowOptimizer


class DenseMFAC(WindowOptimizer):
    """M-FAC (Frantar, Kurtic and Alistarh, 2021), which stores the last m gradients as rows of G.

    All parameters form one vector w. With its gradient g as the newest row::

        u = (damp * I + G^T G / m)^-1 g
        v = momentum * v + (1 - momentum) * u
        w = (1 - lr * weight_decay) * w - lr * v

    The effective rate is lr * m. A missing gradient counts as zeros, and that weight does not move.
    Groups share `damp`, which may change between steps, and `m` and `use_bf16`, which may not.

    Args:
        damp: Bounds the step where gradients are small. It is in units of their squared norm.
        use_bf16: Whether rows are stored in bfloat16 or float32. Sums are float64 in either case.
        stochastic_rounding: Whether bfloat16 weights round stochastically, or to nearest.
        seed: Keys the stochastic rounding. Data-parallel replicas must use the same one.

    Examples:
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = DenseMFAC([weight], lr=1, damp=1, m=1)
        >>> weight.grad = torch.tensor([2.0, 0.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([-0.4000,  0.0000])
    """

    sparse = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 2e-2,
        *,
        damp: float = 1e-2,
        m: int = 64,
        weight_decay: float = 0,
        momentum: float = 0,
        use_bf16: bool = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "damp": damp,
            "m": m,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "use_bf16": use_bf16,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        super().__init__(params, defaults)


class SparseMFAC(WindowOptimizer):
    """Sparse M-FAC (Modoranu et al., 2024): `DenseMFAC` on compressed gradients c.

    What is not kept waits in an error vector e, which has the rows' dtype::

        e = e + g;    c = the largest k_init of e in each block;    e = e - c

    Args:
        k_init: The fraction of each block that enters the window.
        topk_block_size: The length of a block, at most 65536. Blocks ignore tensor boundaries.
    """

    sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        *,
        damp: float = 1e-6,
        m: int = 1024,
        k_init: float = 0.01,
        weight_decay: float = 0,
        momentum: float = 0,
        use_bf16: bool = False,
        topk_block_size: int = 4096,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "damp": damp,
            "m": m,
            "k_init": k_init,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "use_bf16": use_bf16,
            "topk_block_size": topk_block_size,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        super().__init__(params, defaults)
