"""GaLore's two AdamW variants, under the names and arguments of galore-torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from cuda_tools import checks, rules
from micro_adam.eight_bit import AdamW8bit
from micro_adam.galore.optimizer import GaLore
from micro_adam.rule_group import RuleGroup
from micro_adam.rule_optimizer import RuleOptimizer


class GaLoreAdamW8bit(GaLore):
    """GaLore around `AdamW8bit`. Further keywords are those of both."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        super().__init__(
            params, AdamW8bit, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options
        )


class _AuthorsAdamW(RuleOptimizer):
    """GaLore's authors add eps before the bias correction, and decay after the update."""

    decoupled_decay = True

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        betas, eps = checks.betas(group["betas"]), checks.real("eps", group["eps"])
        correct_bias = checks.flag("correct_bias", group["correct_bias"])
        return rules.Adam(betas, eps, correct_bias=correct_bias, eps_first=True)

    @classmethod
    def read_settings(cls, group: Mapping[str, Any]) -> RuleGroup:
        settings = super().read_settings(group)
        step = settings.step
        return dataclasses.replace(settings, step=step._replace(lr=step.lr * step.decay))


class GaLoreAdamW(GaLore):
    """GaLore as its authors' `GaLoreAdamW` computes it, with float32 moments M and S of the image::

        c = sqrt(1 - beta2^t) / (1 - beta1^t), or 1 without correct_bias
        W = (W - lr * c * scale * back(M / (sqrt(S) + eps))) * (1 - lr * weight_decay)

    Tensors that are not projected follow the same formula with a scale of 1. Further keywords are
    those of `GaLore` and `RuleOptimizer`. There is no deprecation warning to turn off.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        **options: Any,
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "correct_bias": correct_bias,
        }
        super().__init__(params, _AuthorsAdamW, rule_options=own, **{"state_bits": 32, **options})
