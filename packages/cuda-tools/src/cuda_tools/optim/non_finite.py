"""Reporting NaN and infinite gradients without waiting for the device."""

import warnings

import torch


class NonFiniteGradientWarning(RuntimeWarning):
    """Gradient elements were NaN or infinite, and were kept out of weights and state."""


class NonFiniteReport:
    """Counters that kernels add to, one per device, and the warning when they have grown."""

    def __init__(
        self, what: str = "gradient elements were NaN or infinite and counted as zero"
    ) -> None:
        self._what = what
        self._counters: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}
        self._reported = 0

    def counter(self, device: torch.device) -> torch.Tensor:
        if device not in self._counters:
            pinned = device.type == "cuda"
            self._counters[device] = (
                torch.zeros((), dtype=torch.int64, device=device),
                torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=pinned),
            )
        return self._counters[device][0]

    def poll(self, *, wait: bool = False) -> None:
        """Warn of what has been counted. Unless asked to wait, a GPU's count arrives later."""
        total = 0
        for counter, on_host in self._counters.values():
            if not counter.is_meta:
                on_host.copy_(counter, non_blocking=counter.is_cuda and not wait)
            # Counts only grow, so reading one that a pending copy will replace loses nothing.
            total += int(on_host)
        if total > self._reported:
            new, self._reported = total - self._reported, total
            warnings.warn(
                f"{new} {self._what} ({total} so far)",
                NonFiniteGradientWarning,
                stacklevel=2,
            )
