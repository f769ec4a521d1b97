"""Following a backward pass to its end, through those that reentrant checkpointing nests in it."""

from collections.abc import Callable

import torch


class Pass:
    """The running call of `backward`. Only autograd holds this, so it goes if that call fails."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.is_over = False
        self.stepped: set[torch.Tensor] = set()
        self._on_end = on_end
        self._await_end()

    def _await_end(self) -> None:
        # DDP finishes its all-reduce in a callback that it may have yet to queue, so go last.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(self._ended))

    def _ended(self) -> None:
        def back_outside(*_: object) -> None:
            handle.remove()
            self._await_end()

        if (enclosing := torch._C._current_autograd_node()) is not None:
            handle = enclosing.register_hook(back_outside)
        else:
            self.is_over = True
            self._on_end()


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1
