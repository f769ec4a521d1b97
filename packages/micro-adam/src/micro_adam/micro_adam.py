"""MicroAdam: an Adam-like optimizer with under one byte of state per parameter."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import cuda_tools
from cuda_tools import MicroAdamSettings, State, TensorSpec, Work
from micro_adam.diagnostics import Diagnostics


class MicroAdam(cuda_tools.KernelOptimizer[MicroAdamSettings]):
    """MicroAdam (Modoranu et al., 2024), which stores sparse gradients in place of moments.

    At step t, with gradient g and a 4-bit error buffer e::

        a = g + decode(e)
        v = the largest k_init of a in each block;    e = encode(a - v)
        M = (1 - beta1) / (1 - beta1^t) * sum_r beta1^r * v[t - r]      for r < m
        S = (1 - beta2) / (1 - beta2^t) * sum_r beta2^r * v[t - r]^2
        w = (1 - lr * weight_decay) * w - lr * M / (sqrt(S) + eps)

    Any option can be set per group. `m`, `k_init` and the block sizes are fixed at the first step.

    Args:
        m: How many sparse gradients the window holds.
        quant_block_size: How many elements of e share one range. Even.
        k_init: The fraction of each selection block that enters the window.
        alpha: Between 0 and 1, that share of e joins the update at each step and leaves the buffer.
            With -2, the quantization residue is subtracted from the weights, which ignores the
            learning rate. Both act in the gradient's units, so they depend on the loss scale.
        topk_block_size: The length of a selection block, at most 65536.
        stochastic_rounding: Whether bfloat16 weights round stochastically, so that small updates
            count on average, or to nearest.
        seed: Keys the stochastic rounding. Data-parallel replicas must use the same one.

    Examples:
        >>> weight = torch.nn.Parameter(torch.zeros(4))
        >>> optimizer = MicroAdam([weight], lr=0.1, k_init=0.25)
        >>> weight.grad = torch.tensor([1.0, -3.0, 2.0, 0.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.0000, 0.1000, 0.0000, 0.0000])
    """

    format_version = 1
    memory_advice = "lower m or k_init"

    _diagnostics: Diagnostics | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        *,
        m: int = 10,
        quant_block_size: int = 64,
        k_init: float = 0.01,
        alpha: float = 0,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        eps: float = 1e-8,
        topk_block_size: int = 4096,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "m": m,
            "quant_block_size": quant_block_size,
            "k_init": k_init,
            "alpha": alpha,
            "betas": betas,
            "weight_decay": weight_decay,
            "eps": eps,
            "topk_block_size": topk_block_size,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        super().__init__(params, defaults)

    @contextlib.contextmanager
    def diagnostics(self) -> Iterator[dict[str, torch.Tensor]]:
        """Measure the step taken inside the block. The result is the same with and without.

        The dictionary fills with scalar tensors, over all elements that this process updates:
        `gradient_norm`, `update_norm` (before the learning rate), `error_norm`, `residue_norm`
        (what quantization lost), and the shares of zeros `update_sparsity` and `residue_sparsity`.
        It stays empty if no step happens, as when `GradScaler` skips one.
        """
        outer, self._diagnostics = self._diagnostics, Diagnostics()
        try:
            yield self._diagnostics.values
        finally:
            self._diagnostics = outer

    def read_settings(self, group: Mapping[str, Any]) -> MicroAdamSettings:
        return MicroAdamSettings.checked(group)

    def state_options(self, settings: MicroAdamSettings) -> dict[str, float]:
        names = "m", "k_init", "quant_block_size", "topk_block_size"
        return {name: getattr(settings, name) for name in names}

    def state_specs(
        self, settings: MicroAdamSettings, parameter: torch.Tensor, shard: Sequence[int]
    ) -> dict[str, TensorSpec]:
        return settings.state_specs(math.prod(shard))

    def check_values(self, settings: MicroAdamSettings, state: State, length: int) -> None:
        window, error = settings.window(state, length), settings.error(state, length)
        window.validate()
        cuda_tools.checks.finite("window_values", window.values)
        ends = (error.hi.float() - error.lo).aminmax() if length else ()
        if not all(0 <= end.item() < math.inf for end in ends):
            raise ValueError("error_lo and error_hi are not finite ranges")

    def apply(self, work: list[Work[MicroAdamSettings]], non_finite: torch.Tensor) -> None:
        groups = [(part.settings, part.items) for part in work]
        sums = cuda_tools.micro_adam_step(
            groups, non_finite, statistics=self._diagnostics is not None
        )
        if self._diagnostics is not None:
            self._diagnostics.add(
                sums, sum(item[0].numel() for _, items in groups for item in items)
            )
