"""Following a backward pass to its end, through those that reentrant checkpointing nests in it."""

from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

_queue = torch.autograd.Variable._execution_engine.queue_callback


class Pass:
    """The running call of `backward`. Only autograd holds this, so it goes if that call fails."""

    def __init__(self, on_end: Callable[["Pass"], None]) -> None:
        self.is_over = False
        self.stepped: set[torch.Tensor] = set()
        self.reducing: set[DistributedDataParallel] = set()
        self._on_end = on_end
        self._await_end()

    def note(self, wrapper: DistributedDataParallel) -> None:
        """Learn, from inside a gradient's hook, whether a wrapper averages this pass."""

        def ask_the_reducer() -> None:
            try:
                if wrapper not in self.reducing:
                    wrapper.reducer._check_reducer_finalized()
            except RuntimeError:
                self.reducing.add(wrapper)

        if wrapper.require_forward_param_sync:
            self.reducing.add(wrapper)
        else:  # its last forward pass did not ask for that, but an earlier one or a pipeline may
            _queue(ask_the_reducer)

    def _await_end(self) -> None:
        # DDP finishes its all-reduce in a callback that it may have yet to queue, so go last.
        _queue(lambda: _queue(self._ended))

    def _ended(self) -> None:
        def back_outside(*_: object) -> None:
            handle.remove()
            self._await_end()

        if (enclosing := torch._C._current_autograd_node()) is not None:
            handle = enclosing.register_hook(back_outside)
        else:
            self.is_over = True
            self._on_end(self)


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1
