"""The layer-wise Kalman filter, which fits small networks in few steps and has no learning rate."""

from lkf.deepmd_kit import use_in_deepmd
from lkf.optimizer import LKFOptimizer
from lkf.wrapper import KFOptimizerWrapper

__all__ = ["KFOptimizerWrapper", "LKFOptimizer", "use_in_deepmd"]
