"""Replaying K-FAC's recordings, and what each rank runs in its tests."""

import json
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

import cuda_tools
from kfac_dist import DecompositionWarning, DistributedStrategy, KFACPreconditioner
from support.data import assert_same, distance, through_a_file
from support.distributed_cases import assert_same_on_all_ranks


def world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def average_gradients(model):
    for weight in model.parameters() if dist.is_initialized() else []:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()


def gradients_of(module):
    return parameters_to_vector(weight.grad.contiguous() for weight in module.parameters())


def replay(path, device="cpu", regroup=None):
    """`regroup` rearranges the [rank, micro-batch, example] dimensions of each step's data."""
    with safe_open(path, "pt") as file:
        config, data = json.loads(file.metadata()["config"]), file.get_tensors()
    model = nn.Sequential(*(getattr(nn, kind)(**arguments) for kind, arguments in config["arch"]))
    model.load_state_dict({name: data[f"param.{name}"] for name in model.state_dict()})
    names = "convention diag_blocks diag_warmup local_factors factor_update_steps inv_update_steps"
    options = {name: config[name] for name in f"{names} damping factor_decay kl_clip lr".split()}
    scale = config["loss_scale"]
    kfac = KFACPreconditioner(
        model.to(device), compute_method=config["method"], grad_scaler=lambda: scale, **options
    )
    for step in range(config["steps"]):
        xs, ys = ((regroup or torch.clone)(data[key][step])[world()[0]].to(device) for key in "xy")
        model.zero_grad()
        for x, y in zip(xs, ys, strict=True):
            loss = nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())
            (loss * scale / len(xs)).backward()
        average_gradients(model)
        for weight in model.parameters():
            weight.grad /= scale
        kfac.step(epoch=step)
        for name, layer in model.named_children():
            if f"grad.{name}.weight" in data:
                expected = (data[f"grad.{name}.{key}"][step] for key in layer.state_dict())
                assert distance(gradients_of(layer), parameters_to_vector(expected)) < 1e-4
    kfac.consolidate_state_dict()
    for key in data:
        if key[0] in "AG":
            assert distance(kfac.state_dict()["layers"][key[2:]][key[0]], data[key]) < 1e-5


def replay_on_two_ranks(folder):
    paths = sorted(folder.glob("*2ranks*"))
    assert len(paths) == 3
    for path in paths:
        replay(path)
    for path in folder.glob("fisher_*"):
        replay(path, regroup=lambda x: x.transpose(0, 1))


class Net(nn.Module):
    """Every kind of factor, a pair that share A, a rare branch, and an idle layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.convolution = nn.Embedding(11, 6), nn.Conv1d(6, 8, 3, groups=2)
        self.gate, self.up, self.branch, self.idle = (nn.Linear(8, 8) for _ in range(4))
        self.head = nn.Linear(8, 3)
        self.double()

    def forward(self, tokens, recompute=False):
        x = self.convolution(self.embedding(tokens).mT).mT.tanh()
        x = checkpoint(self.mix, x, use_reentrant=True) if recompute else self.mix(x)
        if (chosen := tokens[:, 0] == 0).any():
            x = x.index_put((chosen,), self.branch(x[chosen]))
        return nn.functional.cross_entropy(self.head(x.mean(1)), tokens[:, 1] % 3)

    def mix(self, x):
        return self.gate(x).sigmoid() * self.up(x)


class Training:
    def __init__(self, *, micro=2, recompute=False, **options):
        self.model, self.micro, self.recompute = Net(), micro, recompute
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        usual = {
            "factor_update_steps": 1,
            "inv_update_steps": 3,
            "factor_decay": 0.5,
            "damping": 0.01,
        }
        usual |= {"inv_dtype": torch.float64, "accumulation_steps": 2}
        self.kfac = KFACPreconditioner(self.model, optimizer=self.optimizer, **usual | options)

    def backward(self, step, factor=1):
        tokens = torch.randint(1, 11, (24, 5), generator=torch.Generator().manual_seed(step))
        tokens[:2, 0] = 0  # only the first rank takes the branch
        self.optimizer.zero_grad()
        for part in tokens.chunk(world()[1])[world()[0]].chunk(self.micro):
            (self.model(part, self.recompute) * factor / self.micro).backward()
        average_gradients(self.model)

    def run(self, steps):
        for step in steps:
            self.backward(step)
            self.kfac.step(epoch=step)
            self.optimizer.step()
        return self.moved()

    def moved(self):
        return parameters_to_vector(self.model.parameters()) - parameters_to_vector(
            Net().parameters()
        )

    def save(self):
        self.kfac.consolidate_state_dict()
        return through_a_file((self.model.state_dict(), self.kfac.state_dict()))

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.kfac.load_state_dict(saved[1])
        return self


METHODS = [
    {"compute_method": "eigen", "diag_blocks": 2, "diag_warmup": 2},
    {"compute_method": "inverse", "max_factor_size": 8},
    {"compute_method": "inverse_pi", "factor_update_steps": 2},
]
EXACT = [
    {},
    {"reduce_factors": "overlapped", "allreduce_bucket_cap_mb": 0},
    {"reduce_factors": "overlapped", "allreduce_bucket_cap_mb": 1e-3, "micro": 3},
    {"reduce_factors": "overlapped", "recompute": True, "grad_worker_fraction": 0.5},
    {"grad_worker_fraction": DistributedStrategy.HYBRID_OPT, "colocate_factors": False},
    {"grad_worker_fraction": DistributedStrategy.MEM_OPT, "assignment_strategy": "memory"},
    {"colocate_factors": False, "assignment_strategy": "round_robin"},
    {"replicate_below": 9, "assignment_strategy": "greedy"},
    {"replicate_below": 9, "assignment_strategy": "uniform", "grad_worker_fraction": 0.5},
]


def one_process_results():
    """For each method: the weights' change and a checkpoint at step 4, and the change at 7."""
    runs = [Training(micro=1, **method) for method in METHODS]
    return [(run.run(range(4)).detach(), run.save(), run.run(range(4, 7)).detach()) for run in runs]


def exact_strategies(results, folder):
    for number, (method, (at_four, saved, at_seven)) in enumerate(
        zip(METHODS, results, strict=True)
    ):
        for strategy in EXACT:
            run = Training(**method, **strategy)
            assert distance(run.run(range(4)), at_four) < 1e-10, (method, strategy)
            own = run.save()
            for name, entry in saved[1]["layers"].items():
                assert (
                    max(distance(own[1]["layers"][name][key], entry[key]) for key in "AG") < 1e-10
                )
            assert_same(
                Training(**method, **strategy).load(own).run(range(4, 7)), run.run(range(4, 7))
            )
            assert_same_on_all_ranks(run.moved().detach())
        assert (
            distance(Training(**method, **EXACT[4]).load(saved).run(range(4, 7)), at_seven) < 1e-10
        )
        if dist.get_rank() == 0:
            torch.save(own, folder / f"{number}.pt")


class _Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v, self.out = (nn.Linear(9, 9) for _ in range(4))

    def forward(self, x):
        return self.out(self.q(x).tanh() * self.k(x).tanh() + self.v(x)).square().mean()


def a_restart_that_moves_layers_to_other_teams_is_exact():
    def step(model, kfac):
        model.zero_grad()
        model(torch.randn(32, 9, generator=torch.Generator().manual_seed(kfac.steps))).backward()
        kfac.step()
        return gradients_of(model)

    whole, resumed = (
        (model, KFACPreconditioner(model, grad_worker_fraction=0.5))
        for model in (_Attention(), _Attention())
    )
    step(*whole)
    whole[1].consolidate_state_dict()
    resumed[1].load_state_dict(through_a_file(whole[1].state_dict()))
    assert_same(step(*resumed), step(*whole))


def approximate_strategies(results):
    exact = Training(compute_method="inverse", inv_dtype=torch.float32).run(range(4))
    for options, least, most in [
        ({"half_transfers": True}, 1e-5, 1e-2),
        ({"half_transfers": True, "grad_worker_fraction": 0.5}, 1e-5, 1e-2),
        ({"sparse_threshold": 0.3}, 1e-3, 0.5),
        ({"sparse_threshold": 0.3, "half_transfers": True}, 1e-3, 0.5),
        ({"local_factors": True}, 1e-3, 0.7),
    ]:
        options |= {"compute_method": "inverse", "inv_dtype": torch.float32}
        run = Training(**options)
        assert least < distance(run.run(range(4)), exact) < most, options
        assert_same(Training(**options).load(run.save()).run(range(4, 7)), run.run(range(4, 7)))
        assert_same_on_all_ranks(run.moved().detach())
    assert distance(Training(**METHODS[0], half_transfers=True).run(range(4)), results[0][0]) < 1e-2


def traffic_of(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    sent = [event for event in profile.events() if event.name.startswith("gloo:")]
    return [(event.name[5:], math.prod(event.input_shapes[0])) for event in sent]


def what_travels():
    run = Training(compute_method="inverse")
    run.run(range(1))
    run.backward(1)
    assert traffic_of(run.kfac.step) == [("all_reduce", 7 + 3)]
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        run.kfac.state_dict()
    run.run([2])
    run.backward(3)
    traffic = traffic_of(run.kfac.step)
    # One bucket for each owner. The idle layer and one of the shared pair send nothing.
    entries = 11 + 21 + 2 * (55 + 10) + 3 * 45 + 3 * 36 + 6
    for kind in "reduce", "broadcast":
        sizes = [size for name, size in traffic if name == kind]
        assert sum(sizes) == entries
        assert len(sizes) <= dist.get_world_size()

    def broadcast(threshold):
        run = Training(compute_method="inverse", sparse_threshold=threshold)
        run.backward(0)
        return sum(size for name, size in traffic_of(run.kfac.step) if name == "broadcast")

    assert broadcast(1e9) < 0.5 * entries

    overlapping = Training(reduce_factors="overlapped", allreduce_bucket_cap_mb=0)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        overlapping.backward(0)
    assert sum(call.kwargs.get("async_op", False) for call in all_reduce.call_args_list) == 2 * 7
    overlapping.kfac.step()
    assert overlapping.kfac.state_dict()["steps"] == 1


def trouble_on_one_rank():
    for strategy in EXACT[0], EXACT[1], EXACT[4]:
        run = Training(**strategy)
        run.run(range(3))
        before = run.save()[1]["layers"]
        run.backward(3, factor=math.inf if dist.get_rank() == 1 else 1)
        with pytest.warns(cuda_tools.NonFiniteGradientWarning):
            run.kfac.step()
        assert not gradients_of(run.model).isfinite().all()
        after = run.save()[1]["layers"]
        assert_same(
            *({k: (v["A"], v["G"]) for k, v in layers.items()} for layers in (after, before))
        )

        failing = mock.Mock(
            wraps=cuda_tools.eigh, side_effect=None if dist.get_rank() else MemoryError
        )
        with (
            mock.patch.object(cuda_tools, "eigh", failing),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            assert run.run(range(4, 8)).isfinite().all()
        assert dist.get_rank() % 2 or [w.category for w in caught] == [DecompositionWarning]
        assert_same_on_all_ranks(run.moved().detach())

    with pytest.raises(ValueError, match="diag_blocks is"):
        Training(diag_blocks=1 + dist.get_rank())
    with pytest.raises(ValueError, match="grad_worker_fraction must be"):
        Training(grad_worker_fraction=0.75)


def under_ddp_and_fsdp(results):
    for strategy in EXACT[:2]:
        run = Training(**METHODS[1], **strategy)
        run.model = nn.parallel.DistributedDataParallel(run.model, find_unused_parameters=True)
        with mock.patch(f"{__name__}.average_gradients"):
            assert distance(run.run(range(4)), results[1][0]) < 1e-10
    assert "\nhead " in KFACPreconditioner(run.model).summary()
    model = nn.Linear(4, 4)
    early, mesh = KFACPreconditioner(model), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh)
    with pytest.raises(ValueError, match="FSDP2"):
        KFACPreconditioner(model)
    with pytest.raises(RuntimeError, match="FSDP2"):
        model(torch.ones(4))
    early.remove()


def only_the_ranks_of_ddps_group_work_together():
    rank, size = world()
    group = dist.new_subgroups_by_enumeration([[*range(i, size, 2)] for i in (0, 1)])[0]
    data = torch.randn(size // 2, 2, 8, 4, generator=torch.Generator().manual_seed(0))[:, rank % 2]

    def result(x, group, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
        kfac = KFACPreconditioner(model, factor_decay=0.5, **options)
        wrapped(x).square().mean().backward()
        kfac.step()
        return gradients_of(model)

    expected = result(data, dist.new_subgroups(1)[0])
    spread = {"grad_worker_fraction": DistributedStrategy.MEM_OPT}
    for options in {}, spread:
        assert distance(result(data[rank // 2], group, **options), expected) < 1e-5
    if size > 2:
        with pytest.raises(ValueError, match="lacks some ranks"):
            result(data, group, reduce_factors="overlapped")
    kfac = KFACPreconditioner(layer := nn.Linear(2, 2))
    wrapped = nn.parallel.DistributedDataParallel(layer, process_group=group)
    wrapped(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match="pass process_group"):
        kfac.step()


def a_checkpoint_on_one_rank_is_an_error():
    kfac = KFACPreconditioner(nn.Linear(2, 2))
    if world()[0] == 0:
        kfac.load_state_dict(kfac.state_dict() | {"steps": 3})
    with pytest.raises(ValueError, match="steps is"):
        kfac.step()


def all_cases(results, folder):
    only_the_ranks_of_ddps_group_work_together()
    a_checkpoint_on_one_rank_is_an_error()
    exact_strategies(results, folder)
    a_restart_that_moves_layers_to_other_teams_is_exact()
    approximate_strategies(results)
    what_travels()
    trouble_on_one_rank()
    under_ddp_and_fsdp(results)
