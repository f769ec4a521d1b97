"""Time the public calls beside their peers. A ratio is a row's time over the first row's."""

import argparse
import os

# Huge pages give peers that allocate their best case. PyTorch reads this once, early.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce itself

import torch

import cuda_tools
from benchmarks import (
    bench_blocks,
    bench_compressors,
    bench_eight_bit,
    bench_galore,
    bench_kfac,
    bench_lkf,
    bench_mfac,
    bench_micro_adam,
    sweep_codes,
    sweep_compressed,
    sweep_first_order,
    sweep_scaling,
    sweep_second_order,
)
from benchmarks.harness import Options
from benchmarks.models import SHAPES

BENCHMARKS = {
    "micro-adam": bench_micro_adam.step,
    "eight-bit": bench_eight_bit.step,
    "galore": bench_galore.galore,
    "backward-memory": bench_galore.backward_memory,
    "mfac": bench_mfac.step,
    "mfac-scaling": bench_mfac.scaling,
    "lkf": bench_lkf.step,
    "kfac": bench_kfac.step,
    "kfac-traffic": bench_kfac.traffic,
    "codecs": bench_compressors.codecs,
    "ddp-exchange": bench_compressors.exchange,
    "blocks": bench_blocks.blocks,
    "sweep-steps": sweep_first_order.steps,
    "sweep-options": sweep_first_order.variants,
    "sweep-uses": sweep_first_order.uses,
    "sweep-galore": sweep_first_order.galore,
    "sweep-mfac": sweep_second_order.mfac,
    "sweep-lkf": sweep_second_order.lkf,
    "sweep-kfac": sweep_second_order.kfac,
    "sweep-codecs": sweep_codes.codecs,
    "sweep-hooks": sweep_compressed.hooks,
    "sweep-fsdp": sweep_compressed.scatters,
    "sweep-compressed": sweep_compressed.steps,
    "sweep-blocks": sweep_codes.blocks,
    "sweep-scaling": sweep_scaling.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cpu")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2])
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["distilgpt2"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--skip-slow-peers", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {', '.join(unknown)}; choose from {list(BENCHMARKS)}")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    cpu = f"{cuda_tools.cpu_backend()}, {args.threads} threads"
    hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else cpu
    print(f"PyTorch {torch.__version__} on {hardware}")
    chosen = [getattr(torch, name) for name in args.dtypes]
    options = Options(args.device, chosen, args.models, args.rounds, not args.skip_slow_peers)
    for name in args.names or BENCHMARKS:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
