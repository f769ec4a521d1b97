"""The codes beside plain PyTorch, and DDP's exchange on a link that `tc` slows down."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import comm_compressors as cc
from benchmarks.harness import Contender, Options, compare
from benchmarks.models import SHAPES, Weights
from benchmarks.plain_compressed import packed
from benchmarks.ranks import on_two_ranks
from comm_compressors.parts import Layout, Part
from cuda_tools import Sender

LENGTH = 1 << 24


def _plain_top_k(g: torch.Tensor, error: torch.Tensor, work: torch.Tensor) -> object:
    positions = torch.abs(error.add_(g), out=work).topk(len(g) // 100, sorted=False).indices
    values = error[positions]
    error.index_fill_(0, positions, 0)
    return values, positions.int()


def _plain_sign(g: torch.Tensor, error: torch.Tensor, work: torch.Tensor) -> object:
    scale = torch.abs(error.add_(g), out=work).mean()
    negative = error.signbit()
    error.sub_(torch.copysign(scale, error, out=work))
    return scale, packed(negative)


def _plain_qsgd(g: torch.Tensor, error: torch.Tensor, work: torch.Tensor) -> object:
    """Three bits and a sign, so that two codes fill a byte."""
    norm = (g @ g).sqrt()
    codes = work.uniform_(8, 9).addcmul_(g, 7 / norm).to(torch.uint8).view(2, -1)
    return norm, codes[0].bitwise_left_shift_(4).bitwise_or_(codes[1])


CODES = {
    "TopK(0.01) with error feedback": (cc.TopK(0.01), _plain_top_k, True),
    "Sign() with error feedback": (cc.Sign(), _plain_sign, True),
    "QSGD(3)": (cc.QSGD(3, unbiased=True), _plain_qsgd, False),
}


def codecs(options: Options) -> None:
    """Encoding is timed as the exchanges call it, since `compress` has no residual."""
    pool = torch.randn(4, LENGTH, device=options.device)
    for title, (compressor, plain, feedback) in CODES.items():
        residual, theirs, work = (pool.new_zeros(LENGTH + extra) for extra in (1, 0, 0))
        part = Part(
            compressor, work.shape, pool[0], cc.Key(), (residual, residual) if feedback else None
        )
        layout = Layout([part])
        buffer = pool.new_zeros(layout.nbytes, dtype=torch.uint8)

        def refresh(part: Part = part) -> None:
            part.values = pool[torch.randint(4, ())]

        contenders = [
            Contender("encode", partial(layout.encode, buffer, 0), 12 if feedback else 8),
            Contender(
                "plain PyTorch", lambda p=part, rest=(theirs, work), f=plain: f(p.values, *rest)
            ),
            Contender(
                "decode two senders",
                partial(layout.decode, [Sender(buffer, 0.5, 0)] * 2, [work]),
                4,
            ),
        ]
        compare(title, contenders, LENGTH, options, refresh=refresh)


def _power_sgd(model: DistributedDataParallel) -> None:
    state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def _nothing(model: DistributedDataParallel) -> None:
    def hook(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, hook)


HOOKS: dict[str, Callable[[DistributedDataParallel], object]] = {
    "float32 all-reduce": lambda model: None,
    "PyTorch's fp16 hook": lambda model: model.register_comm_hook(
        None, default_hooks.fp16_compress_hook
    ),
    "PyTorch's PowerSGD, rank 1": _power_sgd,
    **{
        f"{name}": partial(cc.compress_ddp, compressor=compressor)
        for name, compressor in {
            "Sign()": cc.Sign(),
            "TopK(0.001)": cc.TopK(0.001),
            "TopK(0.01)": cc.TopK(0.01),
            "RandomK(0.01)": cc.RandomK(0.01),
            "QSGD(3)": cc.QSGD(3),
            "LowRank(1)": cc.LowRank(1),
            "Half()": cc.Half(),
        }.items()
    },
    "Half(), no feedback": partial(cc.compress_ddp, compressor=cc.Half(), error_feedback=False),
    "no exchange": _nothing,
}


def hooked(name: str, weights: list[torch.Tensor]) -> tuple[DistributedDataParallel, object]:
    """Return a model whose input is its gradients, with one of HOOKS, and that hook's handle."""
    # One bucket, as PowerSGD's hook hangs on gloo with several.
    cap = 1000 if "PowerSGD" in name else None
    model = DistributedDataParallel(
        Weights(weights), bucket_cap_mb=cap, gradient_as_bucket_view=True
    )
    return model, HOOKS[name](model)


def _report(times: dict[str, list[float]], sent: dict[str, float]) -> None:
    """The exchange is what a pass takes beyond one that only copies gradients into buckets."""
    passes = {name: statistics.median(some) for name, some in times.items()}
    copying = passes.pop("no exchange")
    plain, power = (
        passes[name] - copying for name in ("float32 all-reduce", "PyTorch's PowerSGD, rank 1")
    )
    print(f"Without an exchange, a pass takes {1e3 * copying:.1f} ms")
    print(f"{'':28} pass ms  exchange ms  vs float32  vs PowerSGD  MB sent")
    for name, whole in passes.items():
        own, size = whole - copying, f"{sent[name] / 1e6:9.3f}" if name in sent else ""
        ratios = f"{plain / own:12.2f}{power / own:13.2f}"
        print(f"{name:28}{1e3 * whole:8.1f}{1e3 * own:13.1f}{ratios}{size}", flush=True)


def _time_hooks(rounds: int) -> None:
    shapes, models, handles = SHAPES["resnet18"], {}, {}
    for name in HOOKS:
        models[name], handles[name] = hooked(name, [torch.zeros(shape) for shape in shapes])
    times: dict[str, list[float]] = {name: [] for name in HOOKS}
    for turn in range(-3, rounds):
        gradients = [torch.randn(shape) for shape in shapes]
        for name, model in models.items():
            model.zero_grad()
            loss = model([gradient.clone() for gradient in gradients])
            dist.barrier()
            start = time.perf_counter()
            loss.backward()
            if turn >= 0:
                times[name].append(time.perf_counter() - start)
    _report(times, {name: h.bytes_sent / (rounds + 3) for name, h in handles.items() if h})


def exchange(options: Options) -> None:
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        print("Skipped ddp-exchange: it needs root, ip and tc")
        return
    namespace = f"comm-compressors-{os.getpid()}"
    inside = ["ip", "netns", "exec", namespace]
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        subprocess.run([*inside, "ip", "link", "set", "lo", "up"], check=True)
        # Both directions share loopback's one queue, so each gets half of its rate.
        for title, rate in ("1 Gbit/s each way", "2gbit"), ("unshaped loopback", None):
            shaping = (
                f"add dev lo root tbf rate {rate} burst 256kb latency 100ms"
                if rate
                else "del dev lo root"
            )
            subprocess.run([*inside, "tc", "qdisc", *shaping.split()], check=True)
            print(
                f"\nA backward pass with ResNet-18's gradients ready, two ranks, {title}",
                flush=True,
            )
            command = [*inside, sys.executable, "-m", __name__, str(options.rounds)]
            subprocess.run(command, check=True)
    finally:
        subprocess.run(["ip", "netns", "del", namespace], check=True)


if __name__ == "__main__":
    on_two_ranks(_time_hooks, int(sys.argv[1]))
