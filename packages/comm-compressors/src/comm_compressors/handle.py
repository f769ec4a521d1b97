"""What `compress_ddp` and `compress_fsdp` keep between steps, and return to the user."""

import collections
import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from comm_compressors.codes import WHOLE, checked_compressor, compressor_for
from comm_compressors.compressor import Compressor, Key
from comm_compressors.link import OWN_CHECKPOINT, Link
from comm_compressors.parts import Residual
from cuda_tools import TensorSpec, checkpoint, checks

_SCHEDULED = "density", "k", "bits"


class Handle:
    """The state of a compressed exchange. It belongs to this rank, so save one for each.

    Each tensor of state is held twice. A step reads one copy and writes the other, and they change
    places only if no rank overflowed in any bucket. The compressor's `density`, `k` or `bits` may
    be assigned between steps, alike on all ranks.
    """

    format_version = 1

    def __init__(
        self,
        links: Sequence[Link],
        named: Mapping[str, torch.Tensor],
        compressor: Compressor,
        *,
        error_feedback: bool,
        grad_scaler: torch.amp.GradScaler | None,
        min_size: int,
        uncompressed: Sequence[str],
        warmup_steps: int,
        seed: int,
    ) -> None:
        self.compressor, self._links, self._scaler = (
            checked_compressor(compressor),
            links,
            grad_scaler,
        )
        self._feedback = checks.flag("error_feedback", error_feedback)
        self._warmup_steps = checks.integer("warmup_steps", warmup_steps, 0, 1 << 62)
        self._seed = checks.seed(seed)
        checks.integer("min_size", min_size, 0, 1 << 62)
        patterns = [uncompressed] if isinstance(uncompressed, str) else uncompressed
        if idle := [
            pattern for pattern in patterns if not any(re.search(pattern, n) for n in named)
        ]:
            raise ValueError(
                f"uncompressed has {idle[0]!r}, which matches no trained parameter's name"
            )
        for name, parameter in named.items():
            checks.float_tensor(name, parameter)
        self._named, self._numbers = named, {name: number for number, name in enumerate(named)}
        self._compressed = {
            name
            for name, parameter in named.items()
            if compressor_for(compressor, parameter.shape, min_size) is not WHOLE
            and not any(re.search(pattern, name) for pattern in patterns)
        }
        self._steps, self._frozen_at_first = 0, self._frozen()
        self._specs: dict[str, tuple[int, torch.Tensor]] = {}
        self._kept: dict[str, torch.Tensor] = {}
        self._spare: dict[str, torch.Tensor] = {}
        self._written: set[str] = set()
        self._overflow: torch.Tensor | None = None
        self._delivered: torch.Tensor | None = None
        self._arrived: torch.cuda.Event | None = None

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent through this object, with headers and padding."""
        return sum(link.bytes_sent for link in self._links)

    @property
    def steps(self) -> int:
        """How many exchanges there have been without an overflow."""
        self._settle()
        return self._steps

    def memory_usage(self) -> dict[str, int]:
        """Return the bytes of state that this process holds, by part."""
        held = {"residuals": self._kept, "spare": self._spare}
        return {
            part: sum(tensor.nbytes for tensor in tensors.values())
            for part, tensors in held.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, by parameter name. The tensors are copies on the CPU."""
        return {
            "format_version": self.format_version,
            "steps": self.steps,
            "seed": self._seed,
            "options": self._options(),
            "settings": {
                key: v for key, v in self.compressor.settings().items() if key in _SCHEDULED
            },
            "state": {name: tensor.to("cpu", copy=True) for name, tensor in self._kept.items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore the state, or raise CheckpointError and change nothing."""
        with checkpoint.explained("the compressed exchange cannot load the checkpoint"):
            checkpoint.require_version(saved["format_version"], self.format_version)
            frozen = self._frozen_at_first | self._frozen()
            unlisted = {f"parameter {name}" for name in frozen} - saved["options"].keys()
            options = {key: v for key, v in self._options().items() if key not in unlisted}
            checkpoint.require_same(
                "rank or configuration", saved["options"], options, OWN_CHECKPOINT
            )
            steps, seed = (
                checks.integer("steps", saved["steps"], 0, 1 << 62),
                checks.seed(saved["seed"]),
            )
            settings = {
                key: saved["settings"][key]
                for key in _SCHEDULED
                if key in self.compressor.settings()
            }
            trial = copy.copy(self.compressor)
            vars(trial).update(settings)
            trial.check()
            checkpoint.require_known(saved["state"], self._specs)
            kept: dict[str, torch.Tensor] = {}
            for name in saved["state"]:
                spec = TensorSpec(self._specs[name][0], torch.float32, "residuals")
                kept |= checkpoint.restore_tensors(
                    saved["state"], {name: spec}, torch.device("cpu")
                )
                checks.finite(name, kept[name])
        self._settle()
        vars(self.compressor).update(settings)
        self._steps, self._seed, self._kept = steps, seed, kept

    def _frozen(self) -> set[str]:
        return {name for name, parameter in self._named.items() if not parameter.requires_grad}

    def _options(self) -> dict[str, Any]:
        options = {key: v for key, v in self.compressor.settings().items() if key not in _SCHEDULED}
        options |= {
            "own rank": self._links[0].rank,
            "ranks": self._links[0].size,
            "error_feedback": self._feedback,
        }
        for name in filter(self._compressed.__contains__, self._named):
            parameter = self._named[name]
            options[f"parameter {name}"] = (
                f"{list(parameter.shape)}, strides {list(parameter.stride())}"
            )
        return options

    def _declare(self, name: str, role: str, length: int) -> None:
        self._specs[f"{name}/{role}"] = length, self._named[name]

    def _start(self) -> None:
        """Check that the state fits, and that the ranks agree."""
        needed: collections.Counter[torch.device] = collections.Counter()
        for length, parameter in self._specs.values():
            needed[parameter.device] += 8 * length * parameter.requires_grad
        for device, nbytes in needed.items():
            checks.fits("the compressed exchange", nbytes, device, "set error_feedback=False")
        for link in self._links:
            link.require_agreement(self._options() | self._step_settings() | {"own rank": None})

    def _step_settings(self) -> dict[str, Any]:
        schedule = {"steps": self._steps, "warmup_steps": self._warmup_steps, "seed": self._seed}
        return self.compressor.settings() | schedule

    def _state(self, name: str, role: str, device: torch.device) -> Residual | None:
        """Return the tensor that this step reads, and the one that it must write."""
        if (key := f"{name}/{role}") not in self._specs:
            return None
        for store in self._kept, self._spare:
            if key not in store:
                store[key] = torch.zeros(self._specs[key][0], dtype=torch.float32, device=device)
            elif store[key].device != device:  # as after loading
                store[key] = store[key].to(device)
        self._written.add(key)
        return self._kept[key], self._spare[key]

    def _begin_step(self) -> None:
        self._settle()
        self._written.clear()
        warming = self._steps < self._warmup_steps
        self._coder = WHOLE if warming else self.compressor.resolved(contractive=self._feedback)

    def _coder_of(self, name: str) -> Compressor:
        return self._coder if name in self._compressed else WHOLE

    def _runs(self, lengths: Iterable[tuple[str, int]]) -> dict[str, int]:
        """Drop empty tensors, and merge neighbours that travel whole under the first one's name."""
        runs: dict[str, int] = {}
        first = None
        for name, length in lengths:
            if length and (first is None or name in self._compressed or first in self._compressed):
                first, runs[name] = name, length
            elif first is not None:
                runs[first] += length
        return runs

    def _key(self, name: str, chunk: int = 0) -> Key:
        return Key(self._seed, self._steps, self._numbers[name] + (chunk << 32))

    def _unscaled(self, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return float32 values and the loss scale. State is unscaled, so the scale may change."""
        values = gradients.float()
        if self._scaler is None:
            return values, None
        scale = self._scaler.scale(values.new_ones(()))
        return values.div_(scale), scale

    def _deliver(
        self,
        values: torch.Tensor,
        scale: torch.Tensor | None,
        out: torch.Tensor,
        overflow: torch.Tensor,
    ) -> None:
        out.copy_(values if scale is None else values.mul_(scale))
        if not overflow.is_cpu or overflow:
            out.masked_fill_(overflow, torch.nan)

    def _end_step(self, overflow: torch.Tensor, delivered: torch.Tensor | None = None) -> None:
        """Where `delivered` is zero, the result for that parameter is dropped, and so its state."""
        self._delivered = (
            None if delivered is None else delivered.to("cpu", non_blocking=delivered.is_cuda)
        )
        self._overflow = overflow.to("cpu", non_blocking=overflow.is_cuda)
        self._arrived = (
            torch.cuda.current_stream(overflow.device).record_event() if overflow.is_cuda else None
        )

    def _settle(self) -> None:
        """Keep or drop what the last step wrote. On a GPU, this waits for that step alone."""
        overflow, self._overflow = self._overflow, None
        if overflow is None:
            return
        if self._arrived:
            self._arrived.synchronize()
        if not overflow:
            self._steps += 1
            delivered = self._delivered is not None and self._delivered.tolist()
            for key in self._written:
                if not delivered or delivered[self._numbers[key.rpartition("/")[0]]]:
                    self._kept[key], self._spare[key] = self._spare[key], self._kept[key]
