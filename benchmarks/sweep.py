"""Tables of speed-ups over a peer: a row for each case, and a column for each of our methods."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from benchmarks.harness import Contender, Options, ratio, time_in_turns
from benchmarks.models import GRADIENTS, Model


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    dtype: torch.dtype = torch.float32
    gradients: str = "normal"
    threads: int = 2

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        gradients = f", {self.gradients}" * (self.gradients != "normal")
        return f"{self.model}, {dtype}{gradients}" + ", one thread" * (self.threads == 1)

    def build(self, options: Options) -> Model:
        return Model(self.model, self.dtype, options.device, self.gradients)


def cases(models: Iterable[str], varied: str, options: Options) -> list[Case]:
    """Cross the models with the dtypes. One model also gets other gradients, and one thread."""
    changes = [{"gradients": kind} for kind in GRADIENTS if kind not in ("normal", "loud")]
    return [
        *(Case(model, dtype) for model in models for dtype in options.dtypes),
        *(
            Case(varied, dtype, **change)
            for change in [*changes, {"threads": 1}]
            for dtype in options.dtypes
        ),
    ]


class Race(NamedTuple):
    """`pairs` maps a column to our call and the peer's. Columns may share a peer."""

    pairs: Mapping[str, tuple[Callable[[], object], Callable[[], object]]]
    refresh: Callable[[], None] = lambda: None
    warm_up: int = 2


def sweep(
    title: str, rows: Iterable[Case], race_of: Callable[[Case], Race], options: Options
) -> None:
    print(f"\n{title}")
    columns: dict[str, list[float]] = {}

    def print_row(name: object, cells: Iterable[object]) -> None:
        padded = (
            f"{cell:>{max(len(title), 6)}}" for cell, title in zip(cells, columns, strict=True)
        )
        print(f"{name!s:50}", *padded, sep=" | ", flush=True)

    threads = torch.get_num_threads()
    for case in rows:
        if case.threads == 1 and options.device.type == "cuda":
            continue
        torch.set_num_threads(case.threads)
        speed_ups = _speed_ups(race_of(case), options)
        if not columns:
            columns = {name: [] for name in speed_ups}
            print_row("", columns)
        for name, value in speed_ups.items():
            columns[name].append(value)
        print_row(case, (f"{value:.2f}" for value in speed_ups.values()))
    torch.set_num_threads(threads)
    for name, pick in ("worst", min), ("best", max):
        print_row(name, (f"{pick(values):.2f}" for values in columns.values()))


def _speed_ups(race: Race, options: Options) -> dict[str, float]:
    calls = dict.fromkeys(call for pair in race.pairs.values() for call in pair)
    names = {call: str(number) for number, call in enumerate(calls)}
    contenders = [Contender(name, call) for call, name in names.items()]
    wall, _ = time_in_turns(contenders, options, race.refresh, race.warm_up)
    return {
        column: ratio(wall, names[theirs], names[ours])
        for column, (ours, theirs) in race.pairs.items()
    }
