"""What each rank runs in the tests of compress_ddp and compress_fsdp."""

import contextlib
import copy
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import comm_compressors as cc
import cuda_tools
from support import gossip_cases
from support.data import assert_same, distance, through_a_file
from support.distributed_cases import assert_same_on_all_ranks, wholes
from support.optimizers import make_model, train


class Thirds(cc.Compressor):
    """A user's compressor: every third element, from a random start."""

    def nbytes(self, shape):
        return 4 * -(-shape.numel() // 3)

    def _positions(self, length, key):
        start = torch.randint(3, (), generator=key.generator(torch.device("cpu")))
        return torch.arange(0, length, 3).add_(start).clamp_(max=length - 1)

    def encode(self, tensor, key):
        return tensor.flatten()[self._positions(tensor.numel(), key)].view(torch.uint8)

    def decode(self, payload, shape, key):
        positions = self._positions(shape.numel(), key)
        return torch.zeros(shape.numel()).index_put_((positions,), payload.view(torch.float32))


def configurations():
    return [
        (cc.Sign(), {"exchange": "all_gather"}),
        (cc.Sign(), {"exchange": "two_stage", "warmup_steps": 1}),
        (cc.TopK(0.1), {}),
        (cc.RandomK(0.3), {"exchange": "two_stage"}),
        (cc.QSGD(6), {}),
        (cc.LowRank(2), {}),
        (cc.Half(torch.float16), {}),
        (Thirds(), {}),
    ]


class Net(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(9))
        self.to(dtype)

    def forward(self, seed, skipped=None):
        x = target = torch.randn(8, 33, generator=torch.Generator().manual_seed(seed)).to(
            self.layers[0].bias.dtype
        )
        for number, layer in enumerate(self.layers):
            x = x if number == skipped else x + layer(x).tanh() / 3
        return (x - target).float().square().mean()


def gradients(model):
    tensors = (torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters())
    return parameters_to_vector(wholes(tensors))


class Job:
    """DDP's buckets are tiny, so that it has nine once it has regrouped."""

    def __init__(
        self, compressor, options=(), *, dtype=torch.float32, sharded=False, lr=0.5, **ddp
    ):
        self.net, options = Net(dtype), {"min_size": 100, **dict(options)}
        if sharded:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for module in *self.net.layers[:3], self.net:
                fully_shard(module, mesh=mesh)
            options.pop("exchange", None)
        self.model = (
            self.net if sharded else DistributedDataParallel(self.net, bucket_cap_mb=0.004, **ddp)
        )
        attach = cc.compress_fsdp if sharded else cc.compress_ddp
        self.handle = compressor and attach(self.model, copy.copy(compressor), **options)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr)

    def backward(self, step, factor=1, skipped=None):
        self.optimizer.zero_grad()
        (self.model(step * dist.get_world_size() + dist.get_rank(), skipped) * factor).backward()
        return gradients(self.net)

    def run(self, steps):
        for step in steps:
            last = self.backward(step)
            self.optimizer.step()
        return last


def the_result_is_the_mean_of_the_messages():
    for compressor in cc.Sign(), cc.TopK(0.1):
        job = Job(compressor, {"exchange": "all_gather", "uncompressed": [r"layers\.4"]}, lr=0)
        nets, errors = [Net() for _ in range(dist.get_world_size())], {}
        for step in range(4):
            if step == 2 and isinstance(compressor, cc.TopK):
                compressor.density = job.handle.compressor.density = 0.3
            sent = []
            for rank, net in enumerate(nets):
                net.zero_grad()
                net(step * len(nets) + rank).backward()
                for name, weight in net.named_parameters():
                    if weight.ndim == 2 and "4" not in name:
                        v = weight.grad + errors.get(weight, 0)
                        weight.grad = compressor.decompress(compressor.compress(v))
                        errors[weight] = v - weight.grad
                sent.append(gradients(net))
            assert distance(job.backward(step), torch.stack(sent).mean(0)) < 1e-6


def nothing_is_lost_in_the_long_run(sharded, chosen):
    """With error feedback, the mean of many exchanges of one gradient is that gradient."""
    exact = Job(None, sharded=sharded).backward(0)
    for compressor, options in chosen:
        job = Job(compressor, options, sharded=sharded)
        results = torch.stack([job.backward(0) for _ in range(40)])
        # No residual holds what rounding takes from the sum of halves.
        bound = 2**-11 if isinstance(compressor, cc.Half) else 0.35 * distance(results[-1], exact)
        assert distance(results.mean(0), exact) < bound, compressor
        assert distance(results[0], exact) < 1e-6 or "warmup_steps" not in options
        assert_same_on_all_ranks(results)


def a_restart_is_exact(sharded):
    for number, (compressor, options) in enumerate(configurations()):
        dtype = (torch.float32, torch.bfloat16)[number % 2]
        extra = (
            {} if sharded else {"static_graph": number == 2, "gradient_as_bucket_view": number == 4}
        )
        job, resumed = (
            Job(compressor, options, dtype=dtype, sharded=sharded, **extra) for _ in range(2)
        )
        if isinstance(compressor, cc.TopK):
            job.handle.compressor.density = 0.2
        job.run(range(4))
        saved = through_a_file(job.handle.state_dict())
        resumed.net.load_state_dict(job.net.state_dict())
        resumed.handle.load_state_dict(saved)
        assert_same(resumed.run(range(4, 8)), job.run(range(4, 8)))
    before, name = resumed.handle.state_dict(), next(iter(saved["state"]))
    for damage, message in [
        ({"options": saved["options"] | {"ranks": 7}}, "ranks is 7 there"),
        ({"options": saved["options"] | {"own rank": 9}}, "rank is 9 there"),
        ({"state": {name: torch.ones(3)}}, "does not fit"),
        ({"state": {name: saved["state"][name] / 0}}, "holds a NaN"),
        ({"format_version": 2}, "upgrade"),
    ]:
        with pytest.raises(cuda_tools.CheckpointError, match=message):
            resumed.handle.load_state_dict(saved | damage)
    assert_same(resumed.handle.state_dict()["state"], before["state"])


def _released_jobs():
    """The exchanges whose state needs several ranks. They never change."""
    options = {"exchange": "two_stage", "uncompressed": [r"layers\.[1-8]"]}
    for name, sharded in ("compress_fsdp", True), ("compress_ddp, two_stage", False):
        yield name, Job(cc.Sign(), options, sharded=sharded, lr=0)


def save_released(folder):
    recorded = {}
    for name, job in _released_jobs():
        job.run(range(3))
        recorded[name] = job.handle.state_dict(), job.backward(3)[: 33 * 33].clone()
    torch.save(recorded, folder / f"rank-{dist.get_rank()}.pt")


def released_checkpoints_go_on(folder):
    recorded = torch.load(folder / f"rank-{dist.get_rank()}.pt", weights_only=True)
    for name, job in _released_jobs():
        saved, continued = recorded[name]
        job.handle.load_state_dict(saved)
        assert_same(job.handle.state_dict()["state"], saved["state"])
        # On another processor, an element close to zero may get the other sign.
        assert job.backward(3)[: 33 * 33].isclose(continued, 1e-3).float().mean() > 0.99


@contextlib.contextmanager
def gradient_times(layer, factors):
    """FSDP2 puts the weight that gets the gradient in place only during the forward pass."""
    with contextlib.ExitStack() as hooks:

        def hook_the_weight(*_):
            hooks.enter_context(layer.weight.register_hook(factors.mul))

        hooks.enter_context(layer.register_forward_pre_hook(hook_the_weight))
        yield


def an_overflow_leaves_no_trace(sharded):
    for compressor, options in configurations():
        scaler = torch.amp.GradScaler("cpu", 2.0**10)
        job = Job(compressor, options | {"grad_scaler": scaler}, sharded=sharded, lr=0)
        twin = Job(compressor, options, sharded=sharded, lr=0)
        for step in range(4):
            if step == 2:
                # Only one element of one bucket on one rank.
                layer, spoil = job.net.layers[5], torch.ones(33, 33)
                spoil[20, 20] = math.inf if dist.get_rank() == 1 else 1
                with gradient_times(layer, spoil):
                    job.backward(9, scaler.scale(torch.ones(())))
                assert cuda_tools.sharding.local(layer.weight.grad).isnan().all()
                scaler.update(2.0**9)
            scale = scaler.scale(torch.ones(()))
            assert_same(job.backward(step, scale) / scale, twin.backward(step))
        assert job.handle.steps == 4


def unused_parameters_hold_their_residuals():
    for compressor, options in configurations():
        job = Job(compressor, options, find_unused_parameters=True)
        job.run(range(3))

        def residuals(job=job):
            state = job.handle.state_dict()["state"]
            return [
                v for key, v in state.items() if key.startswith("layers.3.") and "residual" in key
            ]

        before = residuals()
        job.backward(3, skipped=3)
        assert job.net.layers[3].weight.grad is None
        assert before
        assert_same(residuals(), before)
        assert_same_on_all_ranks(job.backward(4, skipped=3 if dist.get_rank() else None))
        assert job.net.layers[3].weight.grad.any()


def idle_ranks_lose_nothing():
    def mean_gradient(compressor, options, in_place):
        job = Job(
            compressor, options, find_unused_parameters=True, gradient_as_bucket_view=in_place
        )
        total, idle = 0, 3 if dist.get_rank() else None
        for _ in range(40):
            job.backward(0, skipped=idle)
            job.model(dist.get_rank(), 3 if in_place else idle).backward()  # accumulates
            total += job.net.layers[3].weight.grad / 40
        return total

    for in_place, (compressor, options) in (False, (cc.LowRank(4), {})), (True, (cc.TopK(0.3), {})):
        exact = mean_gradient(None, {}, in_place)
        assert distance(mean_gradient(compressor, options, in_place), exact) < 0.06, compressor


def a_compressed_model_can_be_copied():
    job = Job(cc.Sign())
    job.backward(0)
    twin = copy.deepcopy(job.model)
    twin.zero_grad()
    twin(dist.get_rank()).backward()
    assert distance(gradients(twin), Job(None).backward(0)) < 1e-6


def sharded_steps_end_with_backward():
    """Layers 1 and 2 take turns, as two tasks' heads do."""

    def run(job, steps):
        return [job.backward(step, skipped=1 + step % 2) for step in steps][-1]

    job, paused = (Job(cc.RandomK(0.3), sharded=True) for _ in range(2))
    # The root's own layers would mark each step's start.
    for each in job, paused:
        each.net.layers[3:].requires_grad_(False)
    run(paused, range(3))
    assert paused.handle.steps == 3
    assert_same(run(paused, [3]), run(job, range(4)))
    job.backward(4, math.inf, skipped=1)
    assert_same(job.handle.state_dict()["state"], paused.handle.state_dict()["state"])


def sharded_layers_may_be_frozen_in_turn():
    net = Net()
    net.layers[0].requires_grad_(False)
    fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    handle = cc.compress_fsdp(net, cc.Sign(), min_size=100)

    def backward():
        before = handle.bytes_sent
        net.zero_grad()
        net(dist.get_rank()).backward()
        return handle.bytes_sent - before, handle.state_dict()

    sent, saved = backward()
    del saved["options"]["parameter layers.0.weight"]  # which a checkpoint need not list
    net.layers[0].requires_grad_(True)
    handle.load_state_dict(saved)
    net.layers[1].requires_grad_(False)
    sent_after, after = backward()
    assert sent_after == sent
    assert after["state"].keys() > saved["state"].keys()
    frozen = "layers.1.weight/residual 0"
    assert_same(after["state"][frozen], saved["state"][frozen])


def an_overflow_reaches_all_replicas():
    net = Net()
    fully_shard(net, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    handle = cc.compress_fsdp(net, cc.Sign(), min_size=100)
    for factor in 1, 1 if dist.get_rank() else math.inf:
        (net(dist.get_rank()) * factor).backward()
        assert handle.steps == 1


def accumulation_and_traffic():
    ranks, job = dist.get_world_size(), Job(cc.Sign(), {"exchange": "all_gather"})
    job.run(range(2))
    before = job.handle.bytes_sent
    with job.model.no_sync():
        job.backward(2)
    assert (job.handle.steps, job.handle.bytes_sent) == (2, before)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathered:
        job.model(5).backward()
    sizes = [call.args[1].nbytes for call in gathered.call_args_list]
    assert len(sizes) >= 8
    assert sum(sizes) == 16 * len(sizes) + 9 * (144 + 144)
    assert job.handle.bytes_sent - before == (ranks - 1) * sum(sizes) + 32 * (ranks - 1) // ranks
    assert job.handle.steps == 3

    def traffic(**options):
        layers = [nn.Linear(1600, 1600, bias=False) for _ in range(2)]
        model = DistributedDataParallel(nn.Sequential(*layers))
        handle = cc.compress_ddp(model, cc.Sign(), **options)
        model(torch.ones(1600)).sum().backward()
        assert_same_on_all_ranks([layer.weight.grad[::99] for layer in layers])
        return handle.bytes_sent / 640_000

    assert traffic(exchange="all_gather") == pytest.approx(ranks - 1, rel=0.01)
    assert traffic() == pytest.approx(2 * (ranks - 1) / ranks, rel=0.01)


def half_precision_divides_first():
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    cc.compress_ddp(model, cc.Half(torch.float16), min_size=0)
    model(torch.full((4,), 2.0**16 * (dist.get_rank() == 0))).sum().backward()
    assert model.module.weight.grad.eq(2.0**16 / dist.get_world_size()).all()


def sharded_sums_and_missing_gradients():
    job, plain = Job(cc.QSGD(32), sharded=True), Job(None, sharded=True)
    job.net.set_force_sum_reduction_for_comms(True)
    assert distance(job.backward(0), plain.backward(0)) < 1e-6
    job = Job(cc.Sign(), sharded=True)
    first = 3 * 33 * 34
    assert distance(job.backward(0, skipped=5)[first:], plain.backward(0, skipped=5)[first:]) < 1e-6
    job.backward(0)
    before = job.handle.bytes_sent
    job.backward(0)
    assert job.handle.bytes_sent - before < 0.15 * 4 * 9 * 33 * 34


def differences_are_errors():
    with pytest.raises(ValueError, match="density is"):
        Job(cc.TopK(0.1 + dist.get_rank() / 10))
    with pytest.raises(ValueError, match="matches no"):
        Job(cc.Sign(), {"uncompressed": "embedding"})
    for sharded in False, True:
        job = Job(cc.TopK(0.1), sharded=sharded)
        job.run(range(2))
        job.handle.compressor.density += dist.get_rank() / 10
        with pytest.raises((ValueError, RuntimeError), match="density is"):
            job.run([2])


def all_cases():
    the_result_is_the_mean_of_the_messages()
    # Four ranks on a small machine are slow, so they repeat only what depends on their number.
    for sharded in (False, True) if dist.get_world_size() == 2 else (False,):
        a_restart_is_exact(sharded)
        an_overflow_leaves_no_trace(sharded)
    for sharded in False, True:
        chosen = slice(None) if dist.get_world_size() == 2 else slice(1, 2)
        nothing_is_lost_in_the_long_run(sharded, configurations()[chosen])
    if dist.get_world_size() == 2:
        idle_ranks_lose_nothing()
        a_compressed_model_can_be_copied()
        sharded_steps_end_with_backward()
        sharded_layers_may_be_frozen_in_turn()
    else:
        an_overflow_reaches_all_replicas()
    unused_parameters_hold_their_residuals()
    accumulation_and_traffic()
    half_precision_divides_first()
    sharded_sums_and_missing_gradients()
    differences_are_errors()


def a_rank_dies(method):
    job, model = Job(cc.Sign(), {"exchange": "two_stage"}), make_model()
    optimizer = method != "ddp" and gossip_cases.METHODS[method](model.parameters())

    def go_on(steps):
        return train(model, optimizer, steps) if optimizer else job.run(steps)

    go_on(range(3))
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"peer|[Cc]onnection|[Tt]imed out|Broken pipe"):
            go_on(range(3))
    os._exit(0)
