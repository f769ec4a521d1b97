"""Text and a training loop for the examples."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from tqdm import tqdm

Loss = Callable[[torch.Tensor], torch.Tensor]


def reference_manual() -> tuple[str, str]:
    """Return training and held-out text from the language reference that ships with Python.

    It is by the Python Software Foundation. Its topics overlap, so repeated paragraphs are dropped.
    """
    parts = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(parts))
    passages = ["\n".join(paragraphs[i : i + 10]) for i in range(0, len(paragraphs), 10)]
    random.Random(0).shuffle(passages)
    cut = len(passages) // 10
    return "\n".join(passages[cut:]), "\n".join(passages[:cut])


def random_windows(tokens: torch.Tensor, count: int, length: int) -> Iterator[torch.Tensor]:
    """Yield the same batches every time."""
    windows, generator = tokens.unfold(0, length, 1), torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (count,), generator=generator)]


@dataclasses.dataclass
class Run:
    losses: list[float]
    elapsed: list[float]
    step_seconds: float
    state_bytes: int


def train(
    label: str | None,
    loss_of: Loss,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[torch.Tensor],
    steps: int,
) -> Run:
    """Train with 5% warm-up and linear decay, while the loss is finite. A label shows progress."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )
    losses, elapsed, seconds, first = [], [], [], time.perf_counter()
    for _ in (progress := tqdm(range(steps), desc=label, disable=not label)):
        loss = loss_of(next(batches))
        if not loss.isfinite():
            break
        loss.backward()
        synchronize = torch.get_device_module(loss.device).synchronize
        synchronize()
        start = time.perf_counter()
        optimizer.step()
        synchronize()
        seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        elapsed.append(time.perf_counter() - first)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    values = (value for state in optimizer.state.values() for value in state.values())
    state_bytes = sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
    if hasattr(optimizer, "preconditioner"):
        state_bytes += sum(optimizer.preconditioner.memory_usage().values())
    return Run(losses, elapsed, statistics.mean(seconds[1:] or seconds), state_bytes)


@torch.no_grad()
def held_out_loss(loss_of: Loss, tokens: torch.Tensor, length: int) -> float:
    windows = tokens.unfold(0, length, length)
    return sum(loss_of(batch).item() * len(batch) for batch in windows.split(8)) / len(windows)
