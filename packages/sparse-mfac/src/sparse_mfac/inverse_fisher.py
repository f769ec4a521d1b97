"""Inverse-Fisher products without an optimizer."""

from collections.abc import Mapping
from typing import Any

import torch

import cuda_tools
from cuda_tools import State, checkpoint, checks
from sparse_mfac import gram
from sparse_mfac.window import MEMORY_ADVICE, WindowFormat


class InverseFisher:
    """The inverse of F = damp * I + G^T G / m, where G holds the last m gradients of d elements.

    Rows are stored in float32, or bfloat16 with `use_bf16`, and all else is float64. With `k_init`,
    a row is that share of the gradient plus what earlier rows left out, as in `SparseMFAC`.
    `damp` may be assigned at any time. Vectors may have any shape and floating dtype, which their
    results keep, and are not changed.

    Examples:
        >>> fisher = InverseFisher(d=2, m=1, damp=1.0)
        >>> fisher.precondition(torch.tensor([2.0, 0.0]))
        tensor([0.4000, 0.0000])
        >>> fisher.solve(torch.tensor([1.0, 1.0]))
        tensor([0.2000, 1.0000])
    """

    format_version = 1

    def __init__(
        self,
        d: int,
        m: int,
        damp: float,
        *,
        k_init: float | None = None,
        use_bf16: bool = False,
        topk_block_size: int = 4096,
        device: torch.device | str | None = None,
    ) -> None:
        options = {
            "m": m,
            "use_bf16": use_bf16,
            "k_init": k_init,
            "topk_block_size": topk_block_size,
        }
        self._format = WindowFormat.checked(options, sparse=k_init is not None)
        self._length = checks.integer("d", d, 1, 1 << 47)
        self._specs = self._format.specs(self._length) | gram.specs(self._format.m)
        self.damp = gram.checked_damp(damp)
        self.device = torch.empty(0, device=device).device
        needed = sum(self.memory_usage().values())
        checks.fits("InverseFisher", needed, self.device, MEMORY_ADVICE)
        self._state = cuda_tools.allocate_tensors(self._specs, self.device)
        gram.start(self._state, self.damp)
        self._non_finite = cuda_tools.NonFiniteReport()

    @torch.no_grad()
    def add(self, gradient: torch.Tensor) -> None:
        """Put a gradient in place of the oldest. This takes half the time of `precondition`."""
        self._push(gradient)

    @torch.no_grad()
    def precondition(self, gradient: torch.Tensor) -> torch.Tensor:
        """Add a gradient, and return the inverse of F times the row that it became."""
        coefficients = self._push(gradient)
        out = coefficients.new_zeros(gradient.shape)
        return cuda_tools.add_rows(self._rows(), coefficients, out).to(gradient.dtype)

    @torch.no_grad()
    def solve(self, x: torch.Tensor) -> torch.Tensor:
        """Return the inverse of F times x, without adding x."""
        self._check_vector("x", x)
        damp, filled = gram.checked_damp(self.damp), max(self._filled(), 1)
        out = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        dots = cuda_tools.row_dots(self._rows(), out, filled=filled)
        coefficients = -gram.solve(self._state, dots, damp)[:filled]
        return cuda_tools.add_rows(self._rows(), coefficients, out).div_(damp).to(x.dtype)

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state, by part."""
        return cuda_tools.bytes_by_part(self._specs.values())

    def state_dict(self) -> State:
        """Return the state as tensors and numbers. The tensors are not copies."""
        self._non_finite.poll(wait=True)
        described = {"format_version": self.format_version, "options": self._options()}
        return self._state | described | {"damp": gram.checked_damp(self.damp)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore a copy of the state, or raise CheckpointError and change nothing."""
        with checkpoint.explained("InverseFisher cannot load the checkpoint"):
            checkpoint.require_version(saved["format_version"], self.format_version)
            remedy = "Construct it with the saved values."
            checkpoint.require_same("state format", saved["options"], self._options(), remedy)
            state = checkpoint.restore_tensors(saved, self._specs, self.device)
            state |= gram.checked_numbers(saved)
            self._format.check_values(state, self._length)
            gram.check_values(state)
            self.damp, self._state = gram.checked_damp(saved["damp"]), state

    def _options(self) -> dict[str, float]:
        return {"d": self._length, **self._format._asdict()}

    def _rows(self) -> cuda_tools.Window:
        return self._format.rows(self._state, self._length)

    def _filled(self) -> int:
        return min(int(self._state["pushes"]), self._format.m)

    def _check_vector(self, name: str, x: torch.Tensor) -> None:
        checks.plain_tensor(name, x, checks.ALL_FLOAT_DTYPES)
        if x.numel() != self._length or x.device != self.device:
            raise ValueError(
                f"{name} has {x.numel()} elements on {x.device}, but this InverseFisher has "
                f"d={self._length} and device={self.device}"
            )

    def _push(self, gradient: torch.Tensor) -> torch.Tensor:
        self._check_vector("the gradient", gradient)
        state, damp = self._state, gram.checked_damp(self.damp)
        pieces = [(0, gradient.float() if gradient.dtype == torch.float64 else gradient)]
        counter = self._non_finite.counter(self.device)
        dots = self._format.push(state, self._length, state["pushes"], pieces, counter)
        coefficients = gram.push(state, dots, damp)
        self._non_finite.poll()
        return coefficients
