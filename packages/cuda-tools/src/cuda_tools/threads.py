"""One job for each of PyTorch's threads."""

from collections.abc import Callable, Sequence

import torch

from cuda_tools import _core


def map_on_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job]
) -> list[Result]:
    """Return `function` of each job, computed in order by whichever of PyTorch's threads is free.

    CPU operations inside run on their one thread, which suits decompositions: they scale badly. No
    setting changes, and thread-local modes such as `no_grad` do not carry over.

    Examples:
        >>> map_on_threads(abs, [-1, 2, -3])
        [1, 2, 3]
    """
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    waiting = list(enumerate(jobs))[::-1]

    def work() -> None:
        while not errors:
            try:
                number, job = waiting.pop()
            except IndexError:
                return
            try:
                results[number] = function(job)
            except BaseException as error:
                errors.append(error)

    _core.run_on_threads(work, torch.get_num_threads())
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(jobs))]
