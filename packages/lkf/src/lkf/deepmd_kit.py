"""Making DeePMD-kit's PyTorch trainer use this package."""

import dataclasses
import functools
import importlib
import inspect
from typing import Any

import torch

from lkf.optimizer import LKFOptimizer
from lkf.wrapper import KFOptimizerWrapper


def use_in_deepmd() -> None:
    """Give this optimizer to DeePMD-kit trainers made from now on whose optimizer type is "LKF".

    They also restore it on a restart, from its checkpoints or from DeePMD-kit's own, and save the
    blocks of all ranks. Other optimizer types are not affected.
    """
    training: Any = importlib.import_module("deepmd.pt.train.training")
    if training.LKFOptimizer is LKFOptimizer:
        return
    construct = training.Trainer.__init__

    @functools.wraps(construct)
    def construct_and_restore(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        if not isinstance(trainer.optimizer, LKFOptimizer):
            return
        arguments = inspect.signature(construct).bind(trainer, *args, **kwargs).arguments
        if path := arguments.get("restart_model"):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            trainer.optimizer.load_state_dict(saved["optimizer"])
        if trainer.optimizer.ranks.size > 1:
            # At this ZeRO stage, all ranks take part in a save and call consolidate_state_dict.
            trainer.sharding = dataclasses.replace(trainer.sharding, stage=1)

    training.LKFOptimizer, training.KFOptimizerWrapper = LKFOptimizer, KFOptimizerWrapper
    training.Trainer.__init__ = construct_and_restore
