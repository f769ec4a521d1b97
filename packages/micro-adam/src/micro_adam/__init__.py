"""Adam in little memory: MicroAdam, 8-bit optimizers and GaLore."""

from micro_adam.backward import step_in_backward
from micro_adam.eight_bit import Adagrad8bit, Adam8bit, AdamW8bit, Lion8bit, RMSprop8bit, SGD8bit
from micro_adam.galore.adamw import GaLoreAdamW, GaLoreAdamW8bit
from micro_adam.galore.groups import galore_groups
from micro_adam.galore.optimizer import GaLore
from micro_adam.micro_adam import MicroAdam
from micro_adam.rule_optimizer import RuleOptimizer

__all__ = [
    "Adagrad8bit",
    "Adam8bit",
    "AdamW8bit",
    "GaLore",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "Lion8bit",
    "MicroAdam",
    "RMSprop8bit",
    "RuleOptimizer",
    "SGD8bit",
    "galore_groups",
    "step_in_backward",
]
