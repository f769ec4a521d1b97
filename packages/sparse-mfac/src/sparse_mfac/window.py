"""How the last m gradients are stored."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import cuda_tools
from cuda_tools import State, TensorSpec, checks

LONGEST_WINDOW = 1 << 20
MEMORY_ADVICE = "lower m, set use_bf16, or make the window sparser"


class WindowFormat(NamedTuple):
    """The options that shape a window. A dense one has neither `k_init` nor `topk_block_size`."""

    m: int
    use_bf16: bool
    k_init: float = 0
    topk_block_size: int = 0

    @classmethod
    def checked(cls, options: Mapping[str, Any], *, sparse: bool) -> "WindowFormat":
        m = checks.integer("m", options["m"], 1, LONGEST_WINDOW)
        use_bf16 = checks.flag("use_bf16", options["use_bf16"])
        if not sparse:
            return cls(m, use_bf16)
        size = checks.integer(
            "topk_block_size", options["topk_block_size"], 1, checks.MAX_BLOCK_SIZE
        )
        return cls(m, use_bf16, checks.density("k_init", options["k_init"]), size)

    def specs(self, length: int) -> dict[str, TensorSpec]:
        dtype = torch.bfloat16 if self.use_bf16 else torch.float32
        if not self.k_init:
            return {"window_values": TensorSpec(self.m * length, dtype, "window")}
        entries = self.m * cuda_tools.entries_per_row(length, self.k_init, self.topk_block_size)
        return {
            "window_values": TensorSpec(entries, dtype, "window"),
            "window_offsets": TensorSpec(entries, torch.int16, "window"),
            "error": TensorSpec(length, dtype, "error"),
        }

    def rows(self, state: State, length: int) -> cuda_tools.Window:
        values = state["window_values"]
        if not self.k_init:
            return cuda_tools.DenseRows(values, length, self.m)
        return cuda_tools.BlockSparseRows(
            state["window_offsets"], values, length, self.m, self.k_init, self.topk_block_size
        )

    def push(
        self,
        state: State,
        length: int,
        pushes: int,
        gradients: Sequence[cuda_tools.Piece],
        non_finite: torch.Tensor,
    ) -> torch.Tensor:
        """Store the gradient that follows `pushes` others. Return its m dot products."""
        return cuda_tools.push_row(
            self.rows(state, length),
            pushes % self.m,
            gradients,
            non_finite,
            error=state.get("error"),
            filled=min(pushes + 1, self.m),
        )

    def check_values(self, state: State, length: int) -> None:
        checks.finite("window_values", state["window_values"])
        if isinstance(rows := self.rows(state, length), cuda_tools.BlockSparseRows):
            rows.validate()
            checks.finite("error", state["error"])
