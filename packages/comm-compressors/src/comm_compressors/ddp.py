"""The communication hook for DistributedDataParallel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from comm_compressors import exchanges
from comm_compressors.codes import WHOLE, Half
from comm_compressors.compressor import Compressor
from comm_compressors.handle import Handle
from comm_compressors.link import Exchange, Link, Wait, run
from comm_compressors.low_rank import LowRank, whole_rounds
from comm_compressors.parts import Layout, Part
from cuda_tools import checks

_CHUNK_MULTIPLE = 32


def compress_ddp(
    ddp_model: DistributedDataParallel,
    compressor: Compressor,
    *,
    error_feedback: bool = True,
    grad_scaler: torch.amp.GradScaler | None = None,
    min_size: int = 4096,
    uncompressed: Sequence[str] = (),
    warmup_steps: int = 0,
    exchange: str = "auto",
    seed: int = 0,
) -> Handle:
    """Make a DDP model exchange compressed gradients. All ranks must call this alike.

    Replicas stay bit-identical. If any rank's gradient is not finite, all get NaN, and the step
    leaves no trace in the state.

    Args:
        error_feedback: Whether what compression loses is added to the next gradient. That takes
            8 bytes for each compressed element.
        grad_scaler: The loop's `GradScaler`, if it has one, so that residuals survive a new scale.
        min_size: Smaller parameters travel whole.
        uncompressed: Regular expressions for the names of more of those. Sparse gradients, such as
            an embedding's, belong here under `Sign`, which cannot express a zero.
        warmup_steps: How many steps at the start are not compressed.
        exchange: "all_gather", "two_stage", or "all_reduce" for `Half` and `LowRank`. "auto" takes
            that last one where it can, and two stages for `Sign` and `QSGD` from four ranks on.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(
            f"compress_ddp needs a DistributedDataParallel, not a {type(ddp_model).__name__}"
        )
    if getattr(ddp_model, "skip_all_reduce_unused_params", False):
        raise ValueError("compress_ddp needs every bucket; leave skip_all_reduce_unused_params off")
    if sparse := [
        name for name, m in ddp_model.module.named_modules() if getattr(m, "sparse", 0) is True
    ]:
        raise ValueError(f"compress_ddp needs dense gradients; give {sparse[0]!r} sparse=False")
    return _Hook(
        ddp_model,
        compressor,
        exchange,
        error_feedback=error_feedback,
        grad_scaler=grad_scaler,
        min_size=min_size,
        uncompressed=uncompressed,
        warmup_steps=warmup_steps,
        seed=seed,
    )


def _chosen_exchange(exchange: str, compressor: Compressor, ranks: int) -> str:
    summable = isinstance(compressor, Half | LowRank)
    checks.choice(
        "exchange", exchange, ("auto", "all_gather", "two_stage") + ("all_reduce",) * summable
    )
    if exchange == "two_stage" and isinstance(compressor, LowRank):
        raise ValueError("LowRank needs whole matrices, which the two_stage exchange cuts up")
    if exchange != "auto":
        return exchange
    if summable:
        return "all_reduce"
    return "two_stage" if compressor.splits_well and ranks >= 4 else "all_gather"


class _Registration:
    """DDP keeps this. A copy of the model has no hook, so a copy of this needs no exchange."""

    def __init__(self, hook: "_Hook") -> None:
        self._hook = hook

    def __getstate__(self) -> None:
        return None

    def on_bucket(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        return self._hook.on_bucket(bucket)


class _Hook(Handle):
    """Collectives are issued only by the hook itself, and so in one order on all ranks.

    Each bucket starts its exchange and moves the earlier ones on by a stage. The last finishes all.
    """

    def __init__(
        self, model: DistributedDataParallel, compressor: Compressor, exchange: str, **options: Any
    ) -> None:
        self._link = Link(model.process_group)
        named = {
            name: parameter
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad and name not in model.parameters_to_ignore
        }
        super().__init__([self._link], named, compressor, **options)
        self._exchange = _chosen_exchange(exchange, compressor, self._link.size)
        self._lengths = {
            id(parameter): (name, parameter.numel()) for name, parameter in named.items()
        }
        for name in filter(self._compressed.__contains__, named):
            self._declare_state(name, named[name].shape)
        self._start()
        self._under_way: list[tuple[Exchange[None], Wait]] = []
        self._overflows: list[torch.Tensor] = []
        self._used: set[str] | None = (
            set() if model.find_unused_parameters or model.static_graph else None
        )
        for name, parameter in named.items() if self._used is not None else ():
            parameter.register_hook(functools.partial(self._mark_used, name))
        self._in_place = model.gradient_as_bucket_view
        model.register_comm_hook(_Registration(self), _Registration.on_bucket)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"exchange": self._exchange}

    def _chunks(self, length: int) -> list[range]:
        size = -(-length // (self._link.size * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE
        return [range(length)[rank * size : (rank + 1) * size] for rank in range(self._link.size)]

    def _declare_state(self, name: str, shape: torch.Size) -> None:
        if isinstance(self.compressor, LowRank):
            self._declare(name, "memory", self.compressor.memory_length(shape))
        if self._feedback and self._exchange != "two_stage":
            self._declare(name, "residual", shape.numel() + 1)
        elif self._feedback:
            chunks = self._chunks(shape.numel())
            for rank, chunk in enumerate(chunks):
                self._declare(name, f"residual {rank}", len(chunk) + 1)
            self._declare(name, "second residual", len(chunks[self._link.rank]) + 1)

    def _mark_used(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._used is not None:
            self._used.add(name)

    @torch.no_grad()
    def on_bucket(self, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[] if buffer.is_cpu else [buffer.device]
        )
        with torch.autocast(buffer.device.type, enabled=False):
            if bucket.index() == 0:
                self._begin_step()
                self._under_way = []
                self._overflows = [
                    self._link.confirm_agreement(self._step_settings(), buffer.device)
                ]
            newest = self._advanced(self._exchange_bucket(bucket, future))
            earlier, self._under_way = self._under_way, []
            for exchange, wait in earlier:
                self._under_way += (
                    [(exchange, wait)] if wait.is_last else self._advanced(exchange, wait)
                )
            self._under_way += newest
            while bucket.is_last() and self._under_way:
                self._under_way += self._advanced(*self._under_way.pop(0))
        if bucket.is_last():
            overflow = torch.stack([flag.to(buffer.device) for flag in self._overflows]).any()
            self._end_step(overflow, self._count_users(buffer.device))
        return future

    def _count_users(self, device: torch.device) -> torch.Tensor | None:
        """DDP drops the result for a parameter that no rank used, unless it lands in a gradient."""
        if self._used is None:
            return None
        used, self._used = self._used, set()
        own = [n in used or (self._in_place and p.grad is not None) for n, p in self._named.items()]
        flags = torch.tensor(own, dtype=torch.float32, device="cpu")
        return run(self._link.all_reduce(flags.to(device, non_blocking=device.type == "cuda")))

    def _advanced(
        self, exchange: Exchange[None], wait: Wait | None = None
    ) -> list[tuple[Exchange[None], Wait]]:
        if wait:
            wait.finish()
        following = next(exchange, None)
        return [(exchange, following)] if following else []

    def _exchange_bucket(
        self, bucket: GradBucket, future: torch.futures.Future[torch.Tensor]
    ) -> Exchange[None]:
        buffer = bucket.buffer()
        values, scale = self._unscaled(buffer)
        runs = self._runs(self._lengths[id(parameter)] for parameter in bucket.parameters())
        named = dict(zip(runs, values.split_with_sizes(list(runs.values())), strict=True))
        if not named:
            overflow = buffer.new_zeros((), dtype=torch.bool)
        elif self._coder is WHOLE:
            values = yield from self._link.all_reduce(values.div_(self._link.size))
            overflow = checks.is_not_finite(values)
        elif self._exchange == "two_stage":
            overflow = yield from self._in_two_stages(named)
        else:
            overflow = yield from self._in_one_stage(named)
        self._overflows.append(overflow | self._overflows[0].to(buffer.device))
        self._deliver(values, scale, buffer, self._overflows[-1])
        future.set_result(buffer)

    def _part(self, name: str, values: torch.Tensor, chunk: int | None = None) -> Part:
        is_parameter = chunk is None and name in self._compressed
        shape = self._named[name].shape if is_parameter else values.shape
        role = "residual" if chunk is None else f"residual {chunk}"
        residual = self._state(name, role, values.device)
        return Part(self._coder_of(name), shape, values, self._key(name, chunk or 0), residual)

    def _in_one_stage(self, named: dict[str, torch.Tensor]) -> Exchange[torch.Tensor]:
        parts, ranks = [self._part(*item) for item in named.items()], self._link.size
        if self._exchange == "all_gather":
            return exchanges.all_gather(self._link, Layout(parts))
        if isinstance(self._coder, Half):
            return exchanges.in_halves(self._link, parts, self._coder.dtype)
        codes = [
            part.compressor.rounds(part, ranks, self._state(name, "memory", part.values.device))
            if isinstance(part.compressor, LowRank)
            else whole_rounds(part, ranks)
            for name, part in zip(named, parts, strict=True)
        ]
        return exchanges.in_rounds(self._link, codes)

    def _in_two_stages(self, named: dict[str, torch.Tensor]) -> Exchange[torch.Tensor]:
        chunks: list[list[Part]] = [[] for _ in range(self._link.size)]
        seconds = []
        for name, values in named.items():
            for rank, chunk in enumerate(self._chunks(len(values))):
                if chunk:
                    chunks[rank].append(self._part(name, values[chunk.start : chunk.stop], rank))
                if chunk and rank == self._link.rank:
                    seconds.append(self._state(name, "second residual", values.device))
        return exchanges.two_stage(self._link, chunks, seconds)
