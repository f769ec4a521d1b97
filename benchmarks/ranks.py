"""Two gloo ranks of one thread each, on loopback."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist


def _rank_main(rank: int, store: str, function: Callable[..., None], arguments: tuple) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    if rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    function(*arguments)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort an orderly shutdown


def on_two_ranks(function: Callable[..., None], *arguments: object) -> None:
    """Call a function on both. Only what the first one prints is shown."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (f"{folder}/store", function, arguments), 2)
