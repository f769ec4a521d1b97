"""Real gloo ranks on loopback."""

import datetime
import faulthandler
import multiprocessing
import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks are forked from a server that has made these slow imports once.
multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "cuda_tools"])


def _rank_main(rank, world_size, store, function, args):
    faulthandler.enable()  # a rank that aborts would not say where
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size, rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
    # Wrappers keep gloo's threads alive, and one that wakes during shutdown aborts the rank.
    os._exit(0)


def run_ranks(world_size, folder, function, *args):
    """Call a function of the `support` package on each rank, and raise what any of them raises."""
    store = folder / f"store-{function.__name__}-{world_size}"
    mp.start_processes(
        _rank_main, (world_size, store, function, args), world_size, start_method="forkserver"
    )
