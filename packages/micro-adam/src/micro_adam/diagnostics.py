"""Norms and sparsities of MicroAdam's steps, from the sums that its kernel reports."""

import torch


class Diagnostics:
    """Adds up sums from several devices, and keeps `values` current."""

    def __init__(self) -> None:
        self.values: dict[str, torch.Tensor] = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._elements = 0

    def add(self, sums: dict[str, torch.Tensor], elements: int) -> None:
        self._elements += elements
        for name, value in sums.items():
            if name in self._sums:
                value = self._sums[name] + value.to(self._sums[name].device)
            self._sums[name] = value
        for name in ("gradient", "update", "error", "residue"):
            self.values[f"{name}_norm"] = self._sums[f"{name}_squares"].sqrt()
        for name in ("update", "residue"):
            self.values[f"{name}_sparsity"] = self._sums[f"{name}_zeros"] / max(self._elements, 1)
