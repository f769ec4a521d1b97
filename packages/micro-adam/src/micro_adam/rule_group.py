"""A parameter group of an element-wise rule: its storage, and its step."""

import dataclasses
import functools
from collections.abc import Mapping

import torch

import cuda_tools
from cuda_tools import Item, RuleSettings, State, TensorSpec

Buffers = Mapping[torch.Tensor, torch.Tensor]
"""For some parameters, the local tensor that gets their change in place of them."""


@dataclasses.dataclass(frozen=True)
class RuleGroup:
    step: RuleSettings
    lr: float
    weight_decay: float
    state_bits: int
    min_8bit_size: int

    @functools.cached_property
    def change_only(self) -> RuleSettings:
        """The settings that write the change, with no decay, over the target."""
        return self.step._replace(
            lr=self.lr, decay=1, penalty=0, overwrite=True, stochastic_rounding=False
        )

    def options(self) -> dict[str, float]:
        states = {f"has_{name}": 1 for name in self.step.rule.states}
        return {"state_bits": self.state_bits, "min_8bit_size": self.min_8bit_size, **states}

    def specs(self, whole: int, length: int) -> dict[str, TensorSpec]:
        """Describe `length` elements of a state that has `whole` over all ranks."""
        coded = self.state_bits == 8 and whole >= self.min_8bit_size
        return cuda_tools.rule_state_specs(self.step.rule, length, coded=coded)

    def check_values(self, state: State) -> None:
        for name, signed in self.step.rule.states.items():
            coded = f"{name}_scales" in state
            values = state[f"{name}_scales" if coded else name]
            cuda_tools.checks.finite(name, values)
            if (coded or not signed) and (values < 0).any():
                raise ValueError(f"{name} holds a negative square or scale")

    def calls(
        self, items: list[Item], parameters: list[torch.Tensor], buffers: Buffers
    ) -> list[tuple[RuleSettings, list[Item]]]:
        """Return the arguments of `rule_step`, with buffers in place of their weights."""
        if not buffers:
            return [(self.step, items)]
        pairs = list(zip(parameters, items, strict=True))
        return [
            (self.step, [item for parameter, item in pairs if parameter not in buffers]),
            (self.change_only, [(buffers[p], *item[1:]) for p, item in pairs if p in buffers]),
        ]
