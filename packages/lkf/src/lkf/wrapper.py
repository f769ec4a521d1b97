"""Updates from the energies, forces, virials and coordinates of atomic systems."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from cuda_tools import checks
from lkf import residuals
from lkf.optimizer import LKFOptimizer

Inputs = Mapping[str, Any]
Atoms = torch.Tensor | Sequence[int] | None

_UPPER_TRIANGLE = [0, 1, 2, 4, 5, 8]


class KFOptimizerWrapper:
    """Makes the updates of FEKF (Hu et al., 2024) on a batch of F frames of n atoms.

    The model is called as `model(**inputs, skip_loss=True)`, and n is the last dimension of
    `inputs["atype"]`. It returns a triple whose first item maps "energy" to [F, 1], "virial" to
    [F, 9], and "force" and "updated_coord" to [F, n, 3]. Each update evaluates it afresh and
    selects outputs y. With p = `update_prefactor` and r = label - y::

        error = sqrt(F) * p * mean(|r|) / n;    g = the gradient of sum(p * sign(r) * y)

    Methods return the predictions from before their last update, detached.

    Args:
        atoms_selected: How many atoms a call draws, with replacement, unless it is given `atoms`.
        atoms_per_group: How many of them each update uses.
        is_distributed: Asserts that the optimizer spans all ranks. It does the averaging itself.
        generator: A CPU generator for the draws. Without one they follow from the optimizer's
            `seed`, its count of updates and the rank, and so resume with it.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: LKFOptimizer,
        atoms_selected: int,
        atoms_per_group: int,
        is_distributed: bool = False,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        self.model, self.optimizer, self.generator = model, optimizer, generator
        self.atoms_selected = checks.integer("atoms_selected", atoms_selected, 1, 1 << 30)
        self.atoms_per_group = checks.integer("atoms_per_group", atoms_per_group, 1, 1 << 30)
        if atoms_selected % atoms_per_group:
            raise ValueError(
                f"atoms_selected must be a multiple of atoms_per_group={atoms_per_group}, "
                f"not {atoms_selected}"
            )
        if is_distributed and optimizer.ranks.size == 1 and dist.get_world_size() > 1:
            raise ValueError(
                "is_distributed is set, but the optimizer has one rank; "
                "construct it after init_process_group"
            )

    def update_energy(
        self, inputs: Inputs, Etot_label: torch.Tensor, update_prefactor: float = 1
    ) -> torch.Tensor:
        """Make one update from the frames' energies, and return them."""
        energy = self._predict(inputs)["energy"]
        label = residuals.label_for(energy, Etot_label, "Etot_label")
        self._update(inputs, energy, label, update_prefactor)
        return energy.detach()

    def update_virial(
        self, inputs: Inputs, virial_label: torch.Tensor, update_prefactor: float = 1
    ) -> torch.Tensor:
        """Make one update from the six upper components of each virial, and return all nine."""
        virial = self._predict(inputs)["virial"]
        label = residuals.label_for(virial, virial_label, "virial_label")
        upper, wanted = (x.reshape(-1, 9)[:, _UPPER_TRIANGLE] for x in (virial, label))
        self._update(inputs, upper, wanted, update_prefactor)
        return virial.detach()

    def update_force(
        self,
        inputs: Inputs,
        Force_label: torch.Tensor,
        update_prefactor: float = 1,
        *,
        atoms: Atoms = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Make one update from the forces on each group of atoms. Return energies and forces."""
        last = self._update_groups(inputs, "force", Force_label, update_prefactor, atoms, None)
        return last["energy"].detach(), last["force"].detach()

    def update_denoise_coord(
        self,
        inputs: Inputs,
        clean_coord: torch.Tensor,
        update_prefactor: float = 1,
        mask_loss_coord: bool = True,
        coord_mask: torch.Tensor | None = None,
        *,
        atoms: Atoms = None,
    ) -> dict[str, Any]:
        """Make one update from the coordinates of each group of atoms. Return all predictions.

        With `mask_loss_coord`, atoms where `coord_mask` [F, n] is false add nothing to the error's
        sum or to the gradient.
        """
        mask = coord_mask if mask_loss_coord else None
        last = self._update_groups(
            inputs, "updated_coord", clean_coord, update_prefactor, atoms, mask
        )
        return {key: x.detach() if isinstance(x, torch.Tensor) else x for key, x in last.items()}

    def _predict(self, inputs: Inputs) -> Mapping[str, torch.Tensor]:
        return self.model(**inputs, skip_loss=True)[0]  # type: ignore[no-any-return]

    def _groups(self, count: int, atoms: Atoms) -> torch.Tensor:
        if atoms is None and self.generator is not None:
            atoms = torch.randint(
                count, (self.atoms_selected,), generator=self.generator, device="cpu"
            )
        elif atoms is None:
            optimizer = self.optimizer
            key = optimizer.param_groups[0]["seed"], optimizer.updates, optimizer.ranks.rank
            atoms = random.Random(str(key)).choices(range(count), k=self.atoms_selected)
        chosen = torch.as_tensor(atoms, device="cpu")
        listed = chosen.flatten().tolist()
        if len(listed) != self.atoms_selected or not all(
            type(i) is int and 0 <= i < count for i in listed
        ):
            raise ValueError(
                f"atoms must be {self.atoms_selected} integers below {count}, not {listed}"
            )
        return chosen.long().reshape(-1, self.atoms_per_group)

    def _update_groups(
        self,
        inputs: Inputs,
        key: str,
        label: torch.Tensor,
        prefactor: float,
        atoms: Atoms,
        mask: torch.Tensor | None,
    ) -> Mapping[str, torch.Tensor]:
        count = inputs["atype"].shape[-1]
        for group in self._groups(count, atoms):
            prediction = self._predict(inputs)
            outputs = prediction[key].reshape(-1, count, 3)
            label = residuals.label_for(outputs, label, f"the label of {key}")
            chosen, kept = group.to(outputs.device, non_blocking=True), None
            if mask is not None:
                kept = residuals.label_for(outputs[..., 0], mask, "coord_mask")[
                    :, chosen, None
                ].bool()
            y, wanted = outputs.index_select(1, chosen), label.index_select(1, chosen)
            self._update(inputs, y, wanted, prefactor, 3 * len(group), kept)
        return prediction

    def _update(
        self,
        inputs: Inputs,
        y: torch.Tensor,
        label: torch.Tensor,
        prefactor: float,
        per_atom: int = 1,
        kept: torch.Tensor | None = None,
    ) -> None:
        p, count = checks.positive("update_prefactor", prefactor), inputs["atype"].shape[-1]
        residual = label - y.detach()
        if kept is None:
            total = residuals.backward(self.optimizer, y, residual, p)
        else:
            total = residuals.backward(
                self.optimizer, y, residual.where(kept, 0), p * kept.to(y.dtype)
            )
        self.optimizer.set_grad_prefactor(per_atom * count)
        self.optimizer.step(total.mul_(math.sqrt(len(y)) * p / (y.numel() * count)))
