"""Real gloo or NCCL ranks on loopback."""

import datetime
import faulthandler
import multiprocessing
import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks are forked from a server that has made these slow imports once.
multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "cuda_tools"])


def _rank_main(rank, world_size, backend, store, function, args):
    faulthandler.enable()  # a rank that aborts would not say where
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size, rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
    # Wrappers keep gloo's threads alive, and one that wakes during shutdown aborts the rank.
    os._exit(0)


def run_ranks(world_size, folder, function, *args, backend="gloo"):
    """Call a function of the `support` package on each rank, and raise what any of them raises."""
    store = folder / f"store-{function.__name__}-{world_size}-{backend}"
    arguments = world_size, backend, store, function, args
    mp.start_processes(_rank_main, arguments, world_size, start_method="forkserver")
