"""Times calls in turns, so that a noisy machine disturbs them all alike, and prints one table."""

import dataclasses
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from types import ModuleType

import torch


@dataclasses.dataclass(frozen=True)
class Options:
    device: torch.device
    dtypes: Sequence[torch.dtype]
    models: Sequence[str]
    rounds: int
    slow_peers: bool


@dataclasses.dataclass
class Contender:
    """`traffic` is the fewest bytes per element that the method must move, if that is known."""

    name: str
    call: Callable[[], object]
    traffic: float | None = None
    state_bytes: Callable[[], int] | None = None


def peer(module: str) -> ModuleType | None:
    """Import a peer, or say that it is skipped."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"Skipped {module}: {error}")
        return None


def _wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def _gpu_seconds(call: Callable[[], object]) -> float:
    """Time the kernels alone, as when the host runs ahead of the GPU during training."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a copy that no cache holds."""
    source = torch.rand(1 << (29 if device.type == "cuda" else 27), device=device)
    target = torch.zeros_like(source)
    seconds = [_wall_seconds(lambda: target.copy_(source), device) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(seconds)


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most that a call holds from PyTorch's allocator, beyond what was there."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


Times = dict[str, list[float]]


def time_in_turns(
    contenders: Sequence[Contender],
    options: Options,
    refresh: Callable[[], None] = lambda: None,
    warm_up: int = 2,
) -> tuple[Times, Times]:
    """Return each round's wall time, and the time that the device was busy."""
    device = options.device
    wall: Times = {contender.name: [] for contender in contenders}
    busy = {name: [] for name in wall} if device.type == "cuda" else wall
    for turn in range(-warm_up, options.rounds):
        for contender in contenders:
            refresh()
            seconds = _wall_seconds(contender.call, device)
            if turn >= 0:
                wall[contender.name].append(seconds)
            if turn >= 0 and device.type == "cuda":
                refresh()
                busy[contender.name].append(_gpu_seconds(contender.call))
    return wall, busy


def ratio(times: Times, name: str, base: str) -> float:
    """Return the median of one contender's time over another's in the same round."""
    return statistics.median(a / b for a, b in zip(times[name], times[base], strict=True))


def compare(
    title: str,
    contenders: Sequence[Contender],
    elements: int,
    options: Options,
    *,
    refresh: Callable[[], None] = lambda: None,
    warm_up: int = 2,
) -> None:
    """Print each contender's median time, and its time over the first one's."""
    device = options.device
    wall, busy = time_in_turns(contenders, options, refresh, warm_up)

    def timing(times: Times, name: str) -> list[str]:
        milliseconds = 1e3 * statistics.median(times[name])
        return [f"{milliseconds:.3f}", f"{ratio(times, name, contenders[0].name):.2f}"]

    bandwidth = copy_bandwidth(device)
    header = ["", "ms", "ratio", *(["GPU ms", "ratio"] if busy is not wall else [])]
    rows = [[*header, "state B/element", "extra peak MB", "of copy"]]
    for contender in contenders:
        row = [contender.name, *timing(wall, contender.name)]
        row += timing(busy, contender.name) if busy is not wall else []
        row.append(f"{contender.state_bytes() / elements:.3f}" if contender.state_bytes else "")
        row.append(f"{peak_bytes(contender.call, device) / 1e6:.2f}")
        rate = (contender.traffic or 0) * elements / statistics.median(busy[contender.name])
        rows.append([*row, f"{rate / bandwidth:.0%}" if rate else ""])
    print(f"\n{title}: {elements / 1e6:.1f}M elements, copy at {bandwidth / 1e9:.0f} GB/s")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep=" | ", flush=True)
