"""Element-wise update rules: w <- w - lr * d, with d from the gradient and a few states.

Each class names a struct in csrc/common/rules.h, computes that struct's coefficients for a step,
and is itself the reference: `apply` replaces entries of `s` and returns d. It only multiplies the
old entries, which may be `Scaled`. Roots are at least 2**-50, so eps may be 0.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cuda_tools import checks
from cuda_tools.reference.codec8 import floored_sqrt


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A coded state before its step. As in the kernels, a coefficient multiplies the unit first."""

    counts: Tensor
    unit: Tensor

    def __mul__(self, coefficient: float) -> Tensor:
        return self.counts * (self.unit * coefficient)


class Rule(abc.ABC):
    @property
    @abc.abstractmethod
    def kernel(self) -> str:
        """The name of the native rule."""

    @property
    @abc.abstractmethod
    def states(self) -> dict[str, bool]:
        """The states' names, in order, each with whether it can be negative."""

    @abc.abstractmethod
    def coefficients(self, step: int) -> Sequence[float]:
        """Return the native struct's fields for a step, counted from 1."""

    @abc.abstractmethod
    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        """Advance the states `s` and return the direction, given the coefficients `c`."""


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return numerator * denominator.reciprocal()


class Descent(Rule):
    """d = g, with no state."""

    kernel = "descent"

    @property
    def states(self) -> dict[str, bool]:
        return {}

    def coefficients(self, step: int) -> Sequence[float]:
        return ()

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        return g


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma and Ba, 2015), or AMSGrad (Reddi et al., 2018).

    With `correct_bias=False` the moments are used as they are. With `eps_first`, eps is added
    before the second moment's correction, as in GaLore's AdamW, and not after, as in PyTorch's.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    correct_bias: bool = True
    eps_first: bool = False

    @property
    def kernel(self) -> str:
        return "amsgrad" if self.amsgrad else "adam"

    @property
    def states(self) -> dict[str, bool]:
        maximum = {"max_exp_avg_sq": False} if self.amsgrad else {}
        return {"exp_avg": True, "exp_avg_sq": False, **maximum}

    def coefficients(self, step: int) -> Sequence[float]:
        checks.betas(self.betas)
        beta1, beta2 = self.betas
        first = 1 / (1 - beta1**step) if self.correct_bias else 1
        second = 1 / math.sqrt(1 - beta2**step) if self.correct_bias else 1
        eps = self.eps if self.eps_first else self.eps / second
        return beta1, 1 - beta1, beta2, 1 - beta2, first / second, eps

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        beta1, gain1, beta2, gain2, correction, eps = c
        s[0] = s[0] * beta1 + g * gain1
        s[1] = s[1] * beta2 + g * g * gain2
        if self.amsgrad:
            s[2] = torch.maximum(s[2] * 1, s[1])
        return _ratio(s[0] * correction, floored_sqrt(s[-1]) + eps)


@dataclasses.dataclass(frozen=True)
class Momentum(Rule):
    """SGD with momentum, as in `torch.optim.SGD`."""

    momentum: float = 0.9
    dampening: float = 0
    nesterov: bool = False

    kernel = "momentum"

    @property
    def states(self) -> dict[str, bool]:
        return {"momentum_buffer": True}

    def coefficients(self, step: int) -> Sequence[float]:
        shares = (1, self.momentum) if self.nesterov else (0, 1)
        return self.momentum, 1 if step == 1 else 1 - self.dampening, *shares

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        momentum, gain, gradient_share, buffer_share = c
        s[0] = s[0] * momentum + g * gain
        return s[0] * buffer_share + g * gradient_share


@dataclasses.dataclass(frozen=True)
class RMSprop(Rule):
    """RMSprop (Tieleman and Hinton, 2012), centred as by Graves (2013) on request."""

    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0
    centered: bool = False

    @property
    def kernel(self) -> str:
        return "rmsprop" + "_centered" * self.centered + "_momentum" * (self.momentum > 0)

    @property
    def states(self) -> dict[str, bool]:
        moments = {"variance": False, "grad_avg": True} if self.centered else {"square_avg": False}
        return moments | ({"momentum_buffer": True} if self.momentum > 0 else {})

    def coefficients(self, step: int) -> Sequence[float]:
        return self.alpha, 1 - self.alpha, self.eps, self.momentum

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        alpha, gain, eps, momentum = c
        square = g * g
        if self.centered:
            deviation = g - s[1] * 1
            s[1] = s[1] * 1 + deviation * gain
            square = deviation * deviation * alpha
        s[0] = s[0] * alpha + square * gain
        direction = _ratio(g, floored_sqrt(s[0]) + eps)
        if self.momentum > 0:
            direction = s[-1] = s[-1] * momentum + direction
        return direction


@dataclasses.dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad (Duchi et al., 2011)."""

    lr_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10

    kernel = "adagrad"

    @property
    def states(self) -> dict[str, bool]:
        return {"sum": False}

    def coefficients(self, step: int) -> Sequence[float]:
        initial = self.initial_accumulator_value if step == 1 else 0
        return initial, 1 / (1 + (step - 1) * self.lr_decay), self.eps

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        initial, slowdown, eps = c
        s[0] = (s[0] * 1 + initial + g * g).clamp(max=2.0**126)
        return _ratio(g * slowdown, floored_sqrt(s[0]) + eps)


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    """Lion (Chen et al., 2023)."""

    betas: tuple[float, float] = (0.9, 0.99)

    kernel = "lion"

    @property
    def states(self) -> dict[str, bool]:
        return {"exp_avg": True}

    def coefficients(self, step: int) -> Sequence[float]:
        beta1, beta2 = self.betas
        return beta1, 1 - beta1, beta2, 1 - beta2

    def apply(self, g: Tensor, s: list[Tensor], c: Sequence[float]) -> Tensor:
        beta1, gain1, beta2, gain2 = c
        blend = s[0] * beta1 + g * gain1
        s[0] = s[0] * beta2 + g * gain2
        return blend.sign()
