"""The compressed reduce-scatter for FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from comm_compressors import exchanges
from comm_compressors.codes import WHOLE
from comm_compressors.compressor import Compressor, Key
from comm_compressors.handle import Handle
from comm_compressors.link import Link, run
from comm_compressors.parts import Part
from cuda_tools import Ranks, checks


def compress_fsdp(
    model: torch.nn.Module,
    compressor: Compressor,
    *,
    error_feedback: bool = True,
    grad_scaler: torch.amp.GradScaler | None = None,
    min_size: int = 4096,
    uncompressed: Sequence[str] = (),
    warmup_steps: int = 0,
    seed: int = 0,
) -> Handle:
    """Compress the gradients' reduce-scatter in every module that `fully_shard` was applied to.

    The options are those of `compress_ddp`. Each shard of a parameter is compressed on its own.
    Weights are still gathered whole, and each rank's residuals are as large as the whole model.
    """
    from torch.distributed.fsdp import FSDPModule

    # FSDP2 has no public list of what a module's reduce-scatter holds.
    groups = {
        module._get_fsdp_state()._fsdp_param_group: module
        for module in model.modules()
        if isinstance(module, FSDPModule)
    }
    groups.pop(None, None)
    if not groups:
        raise TypeError("compress_fsdp needs a model that fully_shard has been applied to")
    return _Scatters(
        model,
        groups,
        compressor,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        min_size=min_size,
        uncompressed=uncompressed,
        warmup_steps=warmup_steps,
        seed=seed,
    )


class _Scatters(Handle):
    def __init__(
        self, model: torch.nn.Module, groups: dict[Any, Any], compressor: Compressor, **options: Any
    ) -> None:
        # Frozen weights get no state until they are trained.
        named = {
            name: p
            for name, p in model.named_parameters()
            if p.requires_grad or p.dtype in checks.FLOAT_DTYPES
        }
        names = {parameter: name for name, parameter in named.items()}
        links = {
            ranks: Link(ranks)
            for ranks in (group.mesh_info.shard_process_group for group in groups)
        }
        super().__init__(list(links.values()), named, compressor, **options)
        self._overflows: dict[_ReduceScatter, torch.Tensor] = {}
        scatters = {}
        if any(not group.is_sharded for group in groups):
            raise ValueError(
                "compress_fsdp needs sharded weights; call it before the first forward"
            )
        for group, module in groups.items():
            link = links[group.mesh_info.shard_process_group]
            held = {
                names[p.sharded_param]: p for p in group.fsdp_params if p.sharded_param in names
            }
            replicas = getattr(group.mesh_info, "replicate_process_group", None)
            scatters[module] = _ReduceScatter(self, link, held, replicas)
            for name in self._compressed & held.keys() if self._feedback else ():
                length = held[name].padded_sharded_param_size.numel()
                for rank in range(link.size):
                    self._declare(name, f"residual {rank}", length + 1)
        self._start()
        for module, scatter in scatters.items():
            module.set_custom_reduce_scatter(scatter)
            module.register_forward_pre_hook(self._on_forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_forward(self, *_: object) -> None:
        if torch._C._current_graph_task_id() == -1:  # or checkpointing is repeating it
            self._overflows = {}

    def _trained_shards(self, scatter: "_ReduceScatter") -> dict[str, torch.Size]:
        shards = {
            name: held.padded_sharded_param_size
            for name, held in scatter.held.items()
            if held.sharded_param.requires_grad
        }
        runs = self._runs((name, shape.numel()) for name, shape in shards.items())
        return {
            name: shards[name] if name in self._compressed else torch.Size([length])
            for name, length in runs.items()
        }

    def reduce(
        self, scatter: "_ReduceScatter", out: torch.Tensor, gradients: torch.Tensor, factor: float
    ) -> None:
        link, shards = scatter.link, self._trained_shards(scatter)
        # The next step begins after a forward pass, or in a pipeline with a module's second turn.
        if scatter in self._overflows or not self._overflows:
            self._begin_step()
        lengths = [shape.numel() for shape in shards.values()]
        settings = self._step_settings() | {"elements": len(out)}
        differ = link.confirm_agreement(settings, out.device)
        values, scale = self._unscaled(gradients)
        rows, mean = values.view(link.size, -1), out.float()
        if sum(lengths) == len(out) and self._coder is not WHOLE:
            chunks = [
                [
                    Part(
                        self._coder_of(name),
                        shape,
                        flat,
                        self._key(name, rank),
                        self._state(name, f"residual {rank}", out.device),
                    )
                    for (name, shape), flat in zip(
                        shards.items(), row.split_with_sizes(lengths), strict=True
                    )
                ]
                for rank, row in enumerate(rows)
            ]
            targets = list(mean.split_with_sizes(lengths))
        else:  # with some gradients missing, it is not known whose the rest are
            chunks, targets = [[Part(WHOLE, row.shape, row, Key())] for row in rows], [mean]
        overflow = differ | run(exchanges.reduce_scatter(link, chunks, targets))
        if scatter.replicas is not None:
            overflow = Ranks(scatter.replicas).add(overflow.float()) > 0
        self._deliver(mean if factor == 1 else mean.mul_(factor), scale, out, overflow)
        self._overflows[scatter] = overflow
        self._end_step(torch.stack(list(self._overflows.values())).any())

    def _settle(self) -> None:
        super()._settle()
        self._overflows = {}


class _ReduceScatter:
    """`held` is FSDP2's record of each parameter. Under HSDP, `replicas` add up the results."""

    def __init__(
        self,
        handle: _Scatters,
        link: Link,
        held: dict[str, Any],
        replicas: "dist.ProcessGroup | None",
    ) -> None:
        self._handle, self.link, self.held, self.replicas = handle, link, held, replicas

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    @torch.no_grad()
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> None:
        if op == dist.ReduceOp.AVG:
            factor = 1.0
        elif op == dist.ReduceOp.SUM:
            factor = self.link.size
        else:
            raise ValueError(
                "compress_fsdp can average or sum; with set_gradient_divide_factor, "
                "also call set_force_sum_reduction_for_comms(True)"
            )
        self._handle.reduce(self, output_tensor, input_tensor, factor)
