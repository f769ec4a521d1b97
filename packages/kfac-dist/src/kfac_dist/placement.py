"""Which rank decomposes what, from plain numbers.

With w workers among n ranks, the ranks form n / w teams: those congruent modulo n / w. A layer's
decompositions stay within one team, whose members precondition its gradient for the other ranks.
"""

from collections.abc import Sequence

from cuda_tools import balance

STRATEGIES = {
    "compute": (3, True),
    "memory": (2, True),
    "uniform": (1, True),
    "greedy": (1, False),
    "round_robin": (0, False),
}
"""The power of its size that a matrix costs, and whether the largest are placed first."""


def place(
    units: Sequence[Sequence[int]], ranks: int, workers: int, strategy: str, *, colocate: bool
) -> list[list[int]]:
    """Return an owner for each matrix size. A unit's matrices go to one team, or to one rank.

    Examples:
        >>> place([[10, 2], [9, 9], [3, 3]], ranks=2, workers=2, strategy="compute", colocate=False)
        [[0, 0], [1, 1], [0, 0]]
        >>> place([[10, 2], [9, 9], [3, 3]], ranks=4, workers=2, strategy="compute", colocate=False)
        [[1, 3], [0, 2], [3, 3]]
    """
    power, largest_first = STRATEGIES[strategy]
    teams = ranks // workers

    def share(bundles: Sequence[Sequence[int]], among: int) -> list[int]:
        costs = [sum(size**power for size in sizes) if power else 1 for sizes in bundles]
        return balance(costs, among, largest_first=largest_first)

    team_of = share(units, teams)
    owners: list[list[int]] = [[] for _ in units]
    for team in range(teams):
        bundles = [
            (number, sizes)
            for number, unit in enumerate(units)
            if team_of[number] == team
            for sizes in ([unit] if colocate else [[size] for size in unit])
        ]
        members = share([sizes for _, sizes in bundles], workers)
        for (number, sizes), member in zip(bundles, members, strict=True):
            owners[number] += [member * teams + team] * len(sizes)
    return owners
