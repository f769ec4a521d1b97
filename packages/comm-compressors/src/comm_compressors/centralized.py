"""SGD variants that exchange their own directions, for models that are not wrapped in DDP."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from comm_compressors.codes import (
    QSGD,
    WHOLE,
    BareSign,
    Sign,
    Sparsifier,
)
from comm_compressors.compressed_sgd import CompressedSGD, Settings
from comm_compressors.compressor import Compressor
from comm_compressors.parts import Part
from cuda_tools import checks

_WARMUP_DENSITIES = 0.25, 0.0625, 0.015625, 0.004, 0.001


class EFSignSGD(CompressedSGD):
    """Error-feedback signSGD (Karimireddy et al., 2019). With SGD's direction p on each rank::

        v = p + e;    q = Sign(v);    e = v - q;    x = x - lr * mean over ranks of q

    The keywords are `momentum`, `dampening`, `weight_decay` and `nesterov` as in `torch.optim.SGD`,
    `min_size`, below which a tensor travels whole, `stochastic_rounding` and `seed`, all by group,
    and `process_group`. The first step gives all ranks the first one's weights.
    """

    def __init__(self, params: ParamsT, lr: float | torch.Tensor, **options: Any) -> None:
        super().__init__(params, lr, Sign(), error_feedback=True, own_defaults={}, **options)


class SignSGD(CompressedSGD):
    """signSGD (Bernstein et al., 2018), with the keywords of `EFSignSGD`::

        z = the sum over ranks of sign(p);    x = x - lr * (sign(z) if majority_vote else z / ranks)

    A tensor that travels whole moves by the sign of the mean p.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        *,
        majority_vote: bool = False,
        **options: Any,
    ) -> None:
        own = {"majority_vote": majority_vote}
        super().__init__(params, lr, BareSign(), error_feedback=False, own_defaults=own, **options)

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        vote = checks.flag("majority_vote", group["majority_vote"])
        return super().read_settings(group)._replace(majority_vote=vote)

    def _after_averaging(self, settings: Settings, part: Part) -> None:
        if part.compressor is WHOLE:
            part.values.sign_()
        elif settings.majority_vote:
            # Shares of 1 / ranks need not cancel exactly, and a tie must give zero.
            part.values.mul_(self._link.size).round_().sign_()


class DGC(CompressedSGD):
    """Deep gradient compression (Lin et al., 2018): `EFSignSGD` with any compressor.

    It takes that class's keywords. With `QSGD` there is no residual.

    Args:
        clip_grad_val: Bounds each tensor's gradient norm by this over the root of the ranks.
        mask_momentum: Whether momentum is cleared where this rank sent. It needs a sparsifier.
        warmup_steps: Steps shared equally among those of the densities 0.25, 0.0625, 0.015625,
            0.004 and 0.001 that are not below the sparsifier's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        *,
        compressor: Compressor,
        clip_grad_val: float | None = None,
        mask_momentum: bool = False,
        warmup_steps: int = 0,
        **options: Any,
    ) -> None:
        own = {
            "clip_grad_val": clip_grad_val,
            "mask_momentum": mask_momentum,
            "warmup_steps": warmup_steps,
        }
        feedback = not isinstance(compressor, QSGD)
        super().__init__(
            params, lr, compressor, error_feedback=feedback, own_defaults=own, **options
        )

    def read_settings(self, group: Mapping[str, Any]) -> Settings:
        mask = checks.flag("mask_momentum", group["mask_momentum"])
        warmup = checks.integer("warmup_steps", group["warmup_steps"], 0, 1 << 62)
        if (mask or warmup) and not isinstance(self.compressor, Sparsifier):
            raise ValueError(
                f"mask_momentum and warmup_steps need TopK or RandomK, not {self.compressor}"
            )
        if warmup and getattr(self.compressor, "density", None) is None:
            raise ValueError("warmup_steps needs a compressor with a density, not with k")
        given = group["clip_grad_val"]
        clip = None if given is None else checks.positive("clip_grad_val", given)
        settings = super().read_settings(group)
        return settings._replace(clip=clip, mask_momentum=mask, warmup_steps=warmup)

    def _coder(self, settings: Settings, step: int) -> Compressor:
        coder = super()._coder(settings, step)
        if step < settings.warmup_steps and isinstance(coder, Sparsifier):
            target = coder.density or 1
            stages = [d for d in _WARMUP_DENSITIES if d >= target - 1e-12] or [target]
            coder.density = stages[step * len(stages) // settings.warmup_steps]
        return coder
