"""Changing the damping and the update intervals at milestones."""

from collections.abc import Mapping, Sequence
from typing import Any

from cuda_tools import checkpoint, checks
from kfac_dist.options import Settings
from kfac_dist.preconditioner import KFACPreconditioner

_INTERVALS = "factor_update_steps", "inv_update_steps"


class KFACParamScheduler:
    """Multiplies the damping, and both intervals, by their alpha at each epoch of their schedule.

    Intervals are rounded down, and are at least 1. Construct it before loading the
    preconditioner's checkpoint, as it starts from the values that it finds.
    """

    def __init__(
        self,
        kfac: KFACPreconditioner,
        damping_alpha: float = 1,
        damping_schedule: Sequence[int] | None = None,
        update_freq_alpha: float = 1,
        update_freq_schedule: Sequence[int] | None = None,
        start_epoch: int = 0,
    ) -> None:
        self.kfac = kfac
        damping = checks.positive("damping_alpha", damping_alpha), list(damping_schedule or [])
        intervals = (
            checks.positive("update_freq_alpha", update_freq_alpha),
            list(update_freq_schedule or []),
        )
        schedules = {"damping": damping, **dict.fromkeys(_INTERVALS, intervals)}
        self._schedules = {name: schedule for name, schedule in schedules.items() if schedule[1]}
        self._initial = {name: kfac.param_groups[0][name] for name in self._schedules}
        if functions := [name for name, value in self._initial.items() if callable(value)]:
            raise ValueError(
                f"{functions[0]} is a function already; schedule it there, or give a number"
            )
        self.epoch = 0
        self.step(start_epoch)

    def step(self, epoch: int | None = None) -> None:
        """Go on to the next epoch, or to the given one."""
        self.epoch = self.epoch + 1 if epoch is None else checks.integer("epoch", epoch, 0, 1 << 62)
        for name, (alpha, milestones) in self._schedules.items():
            value = self._initial[name] * alpha ** sum(at <= self.epoch for at in milestones)
            self.kfac.param_groups[0][name] = max(int(value), 1) if name in _INTERVALS else value

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "initial": dict(self._initial)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the schedule's place, or raise CheckpointError and change nothing."""
        with checkpoint.explained("KFACParamScheduler cannot load the checkpoint"):
            epoch = checks.integer("epoch", state_dict["epoch"], 0, 1 << 62)
            initial = {name: state_dict["initial"][name] for name in self._schedules}
            Settings.at(self.kfac.param_groups[0] | initial, self.kfac.steps)
        self._initial = initial
        self.step(epoch)
