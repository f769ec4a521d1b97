"""Optimizers with block-wise 8-bit state (after Dettmers et al., 2022).

Each takes the hyper-parameters of its namesake in bitsandbytes and the options of `RuleOptimizer`.
With `state_bits=32`, each but Lion equals its namesake in `torch.optim` up to rounding.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from cuda_tools import checks, rules
from micro_adam.rule_optimizer import RuleOptimizer


class Adam8bit(RuleOptimizer):
    """Adam. Weight decay is added to the gradient, as in `torch.optim.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
        }
        super().__init__(params, own, **options)

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        amsgrad = checks.flag("amsgrad", group["amsgrad"])
        return rules.Adam(checks.betas(group["betas"]), checks.real("eps", group["eps"]), amsgrad)


class AdamW8bit(Adam8bit):
    """AdamW (Loshchilov and Hutter, 2019)::

        m = beta1 * m + (1 - beta1) * g;    v = beta2 * v + (1 - beta2) * g^2
        w = (1 - lr * weight_decay) * w - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Examples:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.zeros(1024, 1024))
        >>> optimizer = AdamW8bit([weight])
        >>> weight.grad = torch.ones_like(weight)
        >>> optimizer.step()
        >>> optimizer.memory_usage()
        {'codes': 2097152, 'scales': 32768}
    """

    decoupled_decay = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class SGD8bit(RuleOptimizer):
    """SGD with momentum, which must be given. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, own | {"nesterov": nesterov}, **options)

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        momentum = checks.real("momentum", group["momentum"], below=1)
        dampening = checks.real("dampening", group["dampening"], below=1)
        nesterov = checks.flag("nesterov", group["nesterov"])
        if momentum == 0:
            raise ValueError(
                "momentum must be positive, not 0; torch.optim.SGD then keeps no state"
            )
        if nesterov and dampening:
            raise ValueError(f"dampening must be 0 with nesterov, not {dampening}")
        return rules.Momentum(momentum, dampening, nesterov)


class RMSprop8bit(RuleOptimizer):
    """RMSprop. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        own = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"momentum": momentum, "centered": centered}, **options)

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        return rules.RMSprop(
            checks.real("alpha", group["alpha"], below=1),
            checks.real("eps", group["eps"]),
            checks.real("momentum", group["momentum"], below=1),
            checks.flag("centered", group["centered"]),
        )


class Adagrad8bit(RuleOptimizer):
    """Adagrad. Weight decay is added to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        own = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params, own | {"initial_accumulator_value": initial_accumulator_value}, **options
        )

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        names = "lr_decay", "initial_accumulator_value", "eps"
        return rules.Adagrad(*(checks.real(name, group[name]) for name in names))


class Lion8bit(RuleOptimizer):
    """Lion (Chen et al., 2023)::

    w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
    m = beta2 * m + (1 - beta2) * g
    """

    decoupled_decay = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options
        )

    @staticmethod
    def read_rule(group: Mapping[str, Any]) -> rules.Rule:
        return rules.Lion(checks.betas(group["betas"]))
