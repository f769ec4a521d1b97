"""What each rank runs in the tests of the centralized and decentralized optimizers."""

import contextlib
import functools
import itertools
import json
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.nn.utils import parameters_to_vector

import comm_compressors as cc
import cuda_tools
from micro_adam import AdamW8bit
from support.data import assert_same, distance, through_a_file
from support.distributed_cases import assert_same_on_all_ranks, own_batches
from support.optimizers import loss_of, make_model, random_gradients, train

GOSSIP = {"choco": cc.Choco, "deepsqueeze": cc.DeepSqueeze, "dcd": cc.DCD, "ecd": cc.ECD}


def recorded_compressor(case, name, data, sizes):
    """Return a compressor that draws the recorded randomness."""

    def recorded(kind, key, rank):
        return data[f"{name}.{kind}"][key.step, rank].split(sizes)[key.tensor]

    class RecordedQSGD(cc.QSGD):
        def noise(self, key, ranks):
            return recorded("u", key, ranks[0])

    class RecordedRandomK(cc.RandomK):
        def noise(self, key, ranks):
            return torch.cat([recorded("mask", key, rank).nonzero() for rank in ranks]).int()

    if case["compressor"] == "qsgd":
        return RecordedQSGD(case["bits"])
    sparsifier = {"topk": cc.TopK, "randk": RecordedRandomK}.get(case["compressor"])
    return sparsifier(1 - case["drop_ratio"]) if sparsifier else cc.Sign()


def recorded_optimizer(case, weights, compressor, mixing):
    sgd = {"lr": 1, **{key: case[key] for key in ("momentum", "nesterov", "weight_decay")}}
    algorithm = case["algorithm"]
    if algorithm == "dpsgd":
        return cc.DPSGD(torch.optim.SGD(weights, **sgd), topology=mixing)
    if algorithm in GOSSIP:
        options = {"consensus_stepsize": case["gamma"]} if "gamma" in case else {}
        inner = torch.optim.SGD(weights, **sgd)
        return GOSSIP[algorithm](
            inner, compressor=compressor, topology="ring", min_size=0, **options
        )
    if algorithm == "signsgd":
        return cc.SignSGD(weights, majority_vote=case["majority_vote"], min_size=0, **sgd)
    if algorithm == "dgc":
        options = {
            "clip_grad_val": case.get("clip"),
            "mask_momentum": case.get("mask_momentum", False),
        }
        return cc.DGC(weights, compressor=compressor, min_size=0, **options, **sgd)
    return cc.EFSignSGD(weights, min_size=0 if algorithm == "ef_sign" else 99, **sgd)


def replay(path):
    with safe_open(path, "pt") as file:
        config, data = json.loads(file.metadata()["config"]), file.get_tensors()
    sizes, rank = [math.prod(shape) for shape in config["shapes"]], dist.get_rank()

    def assert_near(actual, key, *index):
        error = (
            (torch.cat([part.flatten() for part in actual]) - data[key][(*index, rank)]).abs().max()
        )
        assert error <= 1e-5 * max(1, data[key].abs().max()), (key, index)

    for name, case in config["cases"].items():
        parts = zip(data["x0"].split(sizes), config["shapes"], strict=True)
        weights = [torch.nn.Parameter(part.view(shape).clone()) for part, shape in parts]
        optimizer = recorded_optimizer(
            case, weights, recorded_compressor(case, name, data, sizes), data["W"]
        )
        for step, lr in enumerate(config["lr"]):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad(set_to_none=False)
            (
                data["a"][rank] * (parameters_to_vector(weights) - data["b"][step, rank]) ** 2 / 2
            ).sum().backward()
            optimizer.step()
            assert_near(weights, f"{name}.x", step)
        saved = optimizer.state_dict()
        states = [state for _, state in sorted(saved.get("gossip", saved)["state"].items())]
        states = [s | {"s": s["xhat"] + s["pull"]} if "pull" in s else s for s in states]
        if f"{name}.e" in data:
            assert_near(
                [cuda_tools.residual_values(state["residual"]) for state in states], f"{name}.e"
            )
        for key in {"xhat", "s", f"xhat {rank}"} & states[0].keys() if states else ():
            if f"{name}.{key.split()[0]}" in data:
                assert_near([state[key] for state in states], f"{name}.{key.split()[0]}")


def around(kind, inner=torch.optim.SGD, **options):
    return lambda weights: kind(
        inner(weights, lr=0.01), **{"topology": "ring", "min_size": 100, **options}
    )


SGD = {"lr": 0.01, "momentum": 0.5, "min_size": 100}
METHODS = {
    "ef_sign": functools.partial(cc.EFSignSGD, nesterov=True, **SGD),
    "vote": functools.partial(cc.SignSGD, majority_vote=True, **SGD | {"lr": 2e-3}),
    "dgc": functools.partial(
        cc.DGC, compressor=cc.TopK(0.05), warmup_steps=8, mask_momentum=True, clip_grad_val=9, **SGD
    ),
    "dgc_random": functools.partial(cc.DGC, compressor=cc.RandomK(0.2), mask_momentum=True, **SGD),
    "dgc_qsgd": functools.partial(cc.DGC, compressor=cc.QSGD(6), **SGD),
    "dpsgd": around(cc.DPSGD, topology="one-peer-exp"),
    "choco": around(cc.Choco, AdamW8bit, compressor=cc.Sign(), topology="exponential"),
    "choco_low_rank": around(cc.Choco, compressor=cc.LowRank(8), topology="torus"),
    "deep_squeeze": around(cc.DeepSqueeze, compressor=cc.QSGD(8)),
    "dcd": around(cc.DCD, compressor=cc.QSGD(8), topology="complete"),
    "ecd": around(cc.ECD, compressor=cc.Half(torch.float16)),
    "ecd_sparse": around(cc.ECD, compressor=cc.TopK(0.9)),
}


def each_method_learns_and_resumes():
    for name, make in METHODS.items():
        for dtype in torch.float32, torch.bfloat16:
            model, twin = make_model(dtype), make_model(dtype)
            optimizer, resumed, first = (
                make(model.parameters()),
                make(twin.parameters()),
                loss_of(model, 0),
            )
            train(model, optimizer, own_batches(0, 5))
            weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
            twin.load_state_dict(weights)
            resumed.load_state_dict(saved)
            train(model, optimizer, own_batches(5, 40))
            through_a_file(optimizer.state_dict())
            train(twin, resumed, own_batches(5, 40))
            assert_same(twin.state_dict(), model.state_dict())
            assert loss_of(model, 0) < 0.6 * first, name
            if hasattr(resumed, "finish"):
                resumed.finish()
            else:
                assert_same_on_all_ranks(model.state_dict())
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, saved)
        with pytest.raises(cuda_tools.CheckpointError, match="rank is"):
            resumed.load_state_dict(everyones[dist.get_rank() - 1])


def frozen_weights_keep_their_state_and_are_averaged():
    def run(model, optimizer, steps):
        for step in steps:
            model[0].requires_grad_(step != 2)
            train(model, optimizer, own_batches(step, step + 1))
        optimizer.finish()

    model, make = make_model(), METHODS["choco"]
    run(model, optimizer := make(model.parameters()), range(3))
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    with optimizer.averaged(model):
        assert_same_on_all_ranks(model.state_dict())
    run(model, optimizer, range(3, 5))
    for trained in False, True:
        twin = make_model()
        twin.load_state_dict(weights)
        twin[0].requires_grad_(trained)
        (resumed := make(twin.parameters())).load_state_dict(saved)
        run(twin, resumed, range(3, 5))
        assert_same(twin.state_dict(), model.state_dict())


def small_batches():
    """`make_model`'s first weight is then beyond a batch, and its others fill two."""
    return mock.patch("comm_compressors.batches._CPU_BATCH", 200)


def batches_do_not_change_results():
    for name, make in METHODS.items():
        results, sent = [], []
        for batches in contextlib.nullcontext(), small_batches():
            model = make_model(torch.bfloat16)
            with batches:
                train(model, optimizer := make(model.parameters()), own_batches(0, 4))
            saved = optimizer.state_dict()
            results.append((model.state_dict(), saved.get("gossip", saved)["state"]))
            sent.append(optimizer.bytes_sent)
        assert sent[1] > sent[0], name  # by the batches' headers
        assert_same(*results)


def joining_does_not_change_results():
    makers = METHODS | {"dcd_half": around(cc.DCD, compressor=cc.Half())}
    for (name, make), dtype in itertools.product(makers.items(), (torch.float32, torch.bfloat16)):
        results = []
        for limit in 0, 1 << 20:
            weights = [
                torch.nn.Parameter(torch.linspace(-1, 1, length, dtype=dtype))
                for length in (3, 49, 0, 101, 333, 5, 5)
            ]
            with mock.patch("comm_compressors.batches._WORTH_JOINING", limit):
                optimizer = make(weights)
                for step in range(4):
                    weights[1].requires_grad_(step != 1)
                    random_gradients(weights, 4 * step + dist.get_rank())
                    optimizer.step()
                saved = optimizer.state_dict()
            results.append((weights, saved.get("gossip", saved)["state"], optimizer.bytes_sent))
        (*apart, padded), (*joined, sent) = results
        assert_same(joined, apart)
        assert (sent == padded) == (name == "deep_squeeze"), name


def ranks_may_cut_their_groups_differently():
    for kind in cc.EFSignSGD, cc.SignSGD:
        weights = [torch.nn.Parameter(torch.zeros(length)) for length in (3, 3, 3, 9, 9, 9)]
        cut = 1 + dist.get_rank()
        optimizer = kind([{"params": weights[:cut]}, {"params": weights[cut:]}], 1, min_size=5)
        random_gradients(weights, dist.get_rank())
        optimizer.step()
        assert_same_on_all_ranks(weights)


def dpsgd_sends_weights_in_their_own_width():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        weight = torch.nn.Parameter(torch.full((5000,), 2.0**-20 * dist.get_rank(), dtype=dtype))
        optimizer = around(cc.DPSGD, topology="complete")([weight])
        optimizer.step()
        assert weight.eq(2.0**-20 * 1.5).all()
        assert optimizer.bytes_sent == 3 * (16 + weight.nbytes)
    weight.data = weight.data.float() if dist.get_rank() else weight.data
    with pytest.raises(ValueError, match="the message dtype of tensor 0 is"):
        around(cc.DPSGD)([weight]).step()


def dpsgd_mixes_weights_of_any_layout():
    def weights_of(rank, dtype):
        generator = torch.Generator().manual_seed(rank)
        shapes = (), (7,), (9, 8, 9, 9), (4097,), (3,), (70, 80)
        values = [torch.randint(-9, 9, shape, generator=generator).to(dtype) for shape in shapes]
        values[2], values[5] = values[2].to(memory_format=torch.channels_last), values[5].T
        return [torch.nn.Parameter(value) for value in values]

    eye, dtypes = torch.eye(4), (torch.float32, torch.bfloat16, torch.float16)
    pairs, ring = (3 * eye + eye.roll(1, 0)) / 4, (2 * eye + eye.roll(1, 0) + eye.roll(-1, 0)) / 4
    for matrix, dtype in itertools.product((pairs, ring), dtypes):
        everyones = [weights_of(rank, dtype) for rank in range(4)]
        weights = weights_of(dist.get_rank(), dtype)
        around(cc.DPSGD, topology=matrix)(weights).step()
        for weight, *terms in zip(weights, *everyones, strict=True):
            assert weight.equal(sum(map(torch.mul, terms, matrix[dist.get_rank()].tolist())))
            assert weight._version > 0
    tied = torch.nn.Parameter(torch.full((5000,), float(dist.get_rank())))
    around(cc.DPSGD, topology=pairs)([tied, torch.nn.Parameter(tied.detach())]).step()
    assert tied.eq(pairs[dist.get_rank()] @ torch.arange(4.0)).all()


def divergence_stops_at_the_neighbours():
    for make in around(cc.DPSGD), *(around(k, compressor=cc.QSGD(8)) for k in GOSSIP.values()):
        model, rank = make_model(), dist.get_rank()
        with small_batches():
            optimizer = make(model.parameters())
            train(model, optimizer, [0])
        optimizer.finish()
        model[0].weight.detach()[3, 3] = math.inf if rank == 0 else 0
        hears = pytest.raises(FloatingPointError) if rank != 2 else contextlib.nullcontext()
        with hears:
            optimizer.step()
            optimizer.finish()
        assert all(weight.isfinite().all() for weight in model.parameters()) == (rank > 0)
        dist.barrier()


def divergence_by_itself_is_an_error():
    """On a complete graph, all ranks hear of it in one step."""
    for kind, options in (cc.DCD, {}), (cc.Choco, {"consensus_stepsize": 1}):
        with pytest.raises(FloatingPointError, match="compress less"):
            pure_mixing(
                kind, 500, compressor=cc.RandomK(0.02, True), topology="complete", **options
            )


def pure_mixing(kind, steps, **options):
    """Return how far the consensus distance fell, after checking that the mean stayed."""
    weight = torch.nn.Parameter(
        torch.randn(20, 20, generator=torch.Generator().manual_seed(dist.get_rank()))
    )
    optimizer = kind(torch.optim.SGD([weight]), min_size=0, **options)
    with optimizer.averaged():
        mean = weight.detach().clone()
    first = optimizer.consensus_distance()
    for _ in range(steps):
        optimizer.step()
    own = weight.detach().clone()
    with optimizer.averaged():
        assert distance(weight, mean) < 1e-4
    assert_same(weight.detach(), own)
    return optimizer.consensus_distance() / first


def mixing_keeps_the_mean_and_converges():
    assert pure_mixing(cc.DPSGD, 2, topology="one-peer-exp") < 1e-12
    assert pure_mixing(cc.DPSGD, 30, topology=cc.from_edges(4, [(0, 1), (1, 2), (2, 3)])) < 1e-4
    for compressor in (
        cc.Sign(),
        cc.TopK(0.1),
        cc.RandomK(0.1),
        cc.QSGD(2),
        cc.LowRank(2),
        cc.Half(),
    ):
        for topology in "ring", "complete":
            assert pure_mixing(cc.Choco, 250, compressor=compressor, topology=topology) < 1e-3, (
                compressor
            )
        assert pure_mixing(cc.DeepSqueeze, 150, compressor=compressor, topology="ring") < 0.1, (
            compressor
        )


def choco_does_not_wait_within_a_step():
    model = make_model()
    optimizer = around(cc.Choco, compressor=cc.Sign())(model.parameters())
    train(model, optimizer, [0])
    optimizer.finish()
    if dist.get_rank() == 0:
        train(model, optimizer, [1])
    dist.barrier()
    if dist.get_rank() > 0:
        train(model, optimizer, [1])
    optimizer.finish()
    # Two steps to two neighbours: a header, three tensors as signs and one whole, padded to 16.
    assert optimizer.bytes_sent == 2 * 2 * (16 + 1104 + 32 + 32 + 16)


def one_rank_overflows_or_lacks_a_gradient():
    for name in "ef_sign", "choco", "dcd":
        for scaled in False, True:
            model, scaler = make_model(), torch.amp.GradScaler("cpu", 64, enabled=scaled)
            twin = make_model()
            optimizer, plain = (METHODS[name](m.parameters()) for m in (model, twin))
            for step in range(3):
                odd = step == 1 and dist.get_rank() == 1
                optimizer.zero_grad()
                scaler.scale(loss_of(model, dist.get_rank()) * (math.inf if odd else 1)).backward()
                reported = pytest.warns(cuda_tools.NonFiniteGradientWarning)
                with reported if odd and not scaled else contextlib.nullcontext():
                    scaler.step(optimizer)
                scaler.update()
                optimizer.state_dict()
                plain.zero_grad()
                if not odd:
                    loss_of(twin, dist.get_rank()).backward()
                plain.step()
                plain.state_dict()
            assert_same(model.state_dict(), twin.state_dict())


def differences_are_errors():
    density = 0.1 + dist.get_rank() / 10
    for make, message in [
        (functools.partial(cc.DGC, lr=1, compressor=cc.TopK(density)), "density is"),
        (around(cc.Choco, compressor=cc.TopK(density)), "density is"),
        (around(cc.DPSGD, topology="ring" if dist.get_rank() else "complete"), "topology is"),
    ]:
        model = make_model()
        with pytest.raises(ValueError, match=message):
            train(model, make(model.parameters()), [0])


def subgroups_and_first_weights():
    pair, _ = dist.new_subgroups(2)
    for make in (
        functools.partial(cc.EFSignSGD, lr=0),
        lambda w, **o: cc.DPSGD(torch.optim.SGD(w, 0), topology="ring", **o),
    ):
        weight = torch.nn.Parameter(torch.full((3,), float(dist.get_rank())))
        optimizer = make([weight], process_group=pair)
        optimizer.step()
        assert weight[0] == dist.get_rank() // 2 * 2 + 0.5 * isinstance(optimizer, cc.DPSGD)


def all_cases(path):
    replay(path)
    each_method_learns_and_resumes()
    frozen_weights_keep_their_state_and_are_averaged()
    batches_do_not_change_results()
    joining_does_not_change_results()
    ranks_may_cut_their_groups_differently()
    dpsgd_sends_weights_in_their_own_width()
    dpsgd_mixes_weights_of_any_layout()
    divergence_stops_at_the_neighbours()
    divergence_by_itself_is_an_error()
    mixing_keeps_the_mean_and_converges()
    choco_does_not_wait_within_a_step()
    one_rank_overflows_or_lacks_a_gradient()
    differences_are_errors()
    subgroups_and_first_weights()
