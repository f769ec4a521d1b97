"""The optimizer around an element-wise rule, with 8-bit or float32 state."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT, StateDict

import cuda_tools
from cuda_tools import RuleSettings, State, TensorSpec, Work, checks
from cuda_tools.rules import Rule
from micro_adam import importing
from micro_adam.returning import ReturningOptimizer
from micro_adam.rule_group import Buffers, RuleGroup


class RuleOptimizer(ReturningOptimizer[RuleGroup]):
    """The base of the 8-bit optimizers, which all take these options, per group or as defaults.

    `load_state_dict` also takes a checkpoint of the same rule from `torch.optim` or bitsandbytes.

    Args:
        min_8bit_size: Tensors with fewer elements keep float32 state.
        state_bits: 8, or 32 for float32 state throughout.
        stochastic_rounding: Whether bfloat16 weights round stochastically, or to nearest.
        seed: Keys all random rounding. Data-parallel replicas must use the same one.
    """

    format_version = 1
    memory_advice = "use state_bits=8, or project the matrices with GaLore"

    decoupled_decay: ClassVar[bool] = False
    """Whether weight decay shrinks the weights directly, or is added to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        rule_options: dict[str, Any],
        *,
        min_8bit_size: int = 4096,
        state_bits: int = 8,
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        storage = {"min_8bit_size": min_8bit_size, "state_bits": state_bits}
        rounding = {"stochastic_rounding": stochastic_rounding, "seed": seed}
        super().__init__(params, {**rule_options, **storage, **rounding})

    @staticmethod
    @abc.abstractmethod
    def read_rule(group: Mapping[str, Any]) -> Rule:
        """Return a group's rule, or raise ValueError."""

    @classmethod
    def read_settings(cls, group: Mapping[str, Any]) -> RuleGroup:
        lr = checks.rate(group["lr"])
        weight_decay = checks.real("weight_decay", group["weight_decay"])
        if group["state_bits"] not in (8, 32):
            raise ValueError(f"state_bits must be 8 or 32, not {group['state_bits']!r}")
        step = RuleSettings(
            cls.read_rule(group),
            lr,
            decay=1 - lr * weight_decay if cls.decoupled_decay else 1,
            penalty=0 if cls.decoupled_decay else weight_decay,
            stochastic_rounding=checks.flag("stochastic_rounding", group["stochastic_rounding"]),
            seed=checks.seed(group["seed"]),
        )
        min_8bit_size = checks.integer("min_8bit_size", group["min_8bit_size"], 0, 1 << 62)
        return RuleGroup(step, lr, weight_decay, int(group["state_bits"]), min_8bit_size)

    def state_options(self, settings: RuleGroup) -> dict[str, float]:
        return settings.options()

    def state_specs(
        self, settings: RuleGroup, parameter: torch.Tensor, shard: Sequence[int]
    ) -> dict[str, TensorSpec]:
        return settings.specs(parameter.numel(), math.prod(shard))

    def check_values(self, settings: RuleGroup, state: State, length: int) -> None:
        settings.check_values(state)

    def apply(
        self, work: list[Work[RuleGroup]], non_finite: torch.Tensor, buffers: Buffers | None = None
    ) -> None:
        calls = [part.settings.calls(part.items, part.parameters, buffers or {}) for part in work]
        cuda_tools.rule_step([call for group in calls for call in group], non_finite)

    @torch.no_grad()
    def convert_foreign(self, saved: StateDict) -> StateDict:
        groups, states = [], {}
        for group, foreign in zip(self.param_groups, saved["param_groups"], strict=True):
            groups.append(
                importing.merge_options(group, foreign, decoupled_decay=self.decoupled_decay)
            )
            settings = self.read_settings(groups[-1])
            for parameter, key in zip(group["params"], foreign["params"], strict=True):
                if saved["state"].get(key):
                    state = self.new_state(settings, parameter)
                    importing.fill_state(state, settings.step.rule, parameter, saved["state"][key])
                    states[key] = self.saved_form(settings, parameter, state)
        return {"state": states, "param_groups": groups}
