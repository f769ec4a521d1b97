"""MicroAdam's hyper-parameters and the state that they imply."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from cuda_tools import checks
from cuda_tools.formats import BlockSparseRows, Coded4, entries_per_row
from cuda_tools.state import State, TensorSpec

STATISTICS = (
    "gradient_squares",
    "update_squares",
    "error_squares",
    "residue_squares",
    "update_zeros",
    "residue_zeros",
)


class MicroAdamSettings(NamedTuple):
    """The arguments of `micro_adam.MicroAdam`, for one group of tensors."""

    lr: float = 1e-3
    m: int = 10
    quant_block_size: int = 64
    k_init: float = 0.01
    alpha: float = 0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0
    eps: float = 1e-8
    topk_block_size: int = 4096
    stochastic_rounding: bool = True
    seed: int = 0

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> "MicroAdamSettings":
        """Read the settings from a parameter group, and raise if one is invalid."""
        alpha = options["alpha"]
        if not isinstance(alpha, int | numbers.Real) or not (alpha == -2 or 0 <= float(alpha) < 1):
            raise ValueError(f"alpha must be 0, a fraction below 1, or -2, not {alpha!r}")
        density = checks.density("k_init", options["k_init"])
        block = checks.integer(
            "topk_block_size", options["topk_block_size"], 1, checks.MAX_BLOCK_SIZE
        )
        return cls(
            checks.rate(options["lr"]),
            checks.integer("m", options["m"], 1, (1 << 30) // math.ceil(block * density)),
            checks.even_block_size("quant_block_size", options["quant_block_size"]),
            density,
            float(alpha),
            checks.betas(options["betas"]),
            checks.real("weight_decay", options["weight_decay"]),
            checks.real("eps", options["eps"]),
            block,
            checks.flag("stochastic_rounding", options["stochastic_rounding"]),
            checks.seed(options["seed"]),
        )

    def state_specs(self, length: int) -> dict[str, TensorSpec]:
        """Describe the state of a tensor with `length` elements."""
        entries = self.m * entries_per_row(length, self.k_init, self.topk_block_size)
        bounds = TensorSpec(-(-length // self.quant_block_size), torch.bfloat16, "error_bounds")
        return {
            "window_offsets": TensorSpec(entries, torch.int16, "window"),
            "window_values": TensorSpec(entries, torch.bfloat16, "window"),
            "error_codes": TensorSpec((length + 1) // 2, torch.uint8, "error_codes"),
            "error_lo": bounds,
            "error_hi": bounds,
        }

    def window(self, state: State, length: int) -> BlockSparseRows:
        """View a state's window. Step t, counted from 1, wrote row (t - 1) % m."""
        offsets, values = state["window_offsets"], state["window_values"]
        return BlockSparseRows(offsets, values, length, self.m, self.k_init, self.topk_block_size)

    def error(self, state: State, length: int) -> Coded4:
        """View a state's error buffer."""
        tensors = state["error_codes"], state["error_lo"], state["error_hi"]
        return Coded4(*tensors, torch.Size([length]), self.quant_block_size)
