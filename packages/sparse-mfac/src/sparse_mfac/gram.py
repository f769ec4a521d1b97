"""The m x m system A = G G^T + m * damp * I of a window G, kept as a Cholesky factor."""

import math
from collections.abc import Mapping
from typing import Any

import torch

import cuda_tools
from cuda_tools import State, TensorSpec, checks

RELATIVE_DAMP = 1e-12
"""A row is damped by at least this share of its squared norm, which rounding would swamp."""


def checked_damp(value: Any) -> float:
    return checks.real("damp", value, least=1e-30)


def specs(m: int) -> dict[str, TensorSpec]:
    matrix = TensorSpec(m * m, torch.float64, "matrices", replicated=True)
    return {"gram": matrix, "factor": matrix}


def _square(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(math.isqrt(len(flat)), -1)


def start(state: State, damp: float) -> None:
    """Complete a state whose matrices are zero."""
    factor = _square(state["factor"])
    factor.fill_diagonal_(math.sqrt(len(factor) * damp))
    state.update(pushes=0, factored_damp=damp)


def _factor_for(state: State, damp: float) -> torch.Tensor:
    factor = _square(state["factor"])
    if damp != state["factored_damp"]:
        oldest = state["pushes"] % len(factor)
        cuda_tools.refactor(_square(state["gram"]), factor, oldest, damp, RELATIVE_DAMP)
        state["factored_damp"] = damp
    return factor


def push(state: State, dots: torch.Tensor, damp: float) -> torch.Tensor:
    """Take in the newest row c by its dot products. Return the y for which F^-1 c = G^T y."""
    factor, row = _factor_for(state, damp), state["pushes"] % len(dots)
    y = cuda_tools.slide_factor(state["gram"], factor, dots, row, damp, RELATIVE_DAMP)
    state["pushes"] += 1
    return y[: state["pushes"]]


def solve(state: State, b: torch.Tensor, damp: float) -> torch.Tensor:
    """Return A^-1 b, and leave the state as it is."""
    if damp != state["factored_damp"]:
        state = state | {"factor": torch.empty_like(state["factor"])}
    return cuda_tools.solve_factored(_factor_for(state, damp), state["pushes"] % len(b), b)


def checked_numbers(saved: Mapping[str, Any]) -> State:
    return {
        "pushes": checks.integer("pushes", saved["pushes"], 0, 1 << 62),
        "factored_damp": checked_damp(saved["factored_damp"]),
    }


def check_values(state: State) -> None:
    checks.finite("gram", state["gram"])
    checks.finite("factor", state["factor"])
    if not (_square(state["factor"]).diagonal() > 0).all():
        raise ValueError("factor is singular")
