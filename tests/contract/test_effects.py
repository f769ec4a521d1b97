"""What a step may and may not touch, and how it treats non-finite gradients and rounding."""

import math
import warnings

import pytest
import torch

from benchmarks.harness import peak_bytes
from cuda_tools import NonFiniteGradientWarning
from micro_adam import GaLore
from sparse_mfac import DenseMFAC, SparseMFAC
from support.data import assert_same, threads
from support.optimizers import assert_same_snapshot, loss_of, make_model, random_gradients, snapshot


def test_gradients_are_read_only_and_weights_change_in_place(make, real_device, dtype):
    weights = list(make_model(dtype, real_device).parameters())
    random_gradients(weights)
    gradients = [weight.grad.clone() for weight in weights]
    addresses = [weight.data_ptr() for weight in weights]
    make(weights).step()
    assert_same([weight.grad for weight in weights], gradients)
    assert [weight.data_ptr() for weight in weights] == addresses


def test_autograd_notices_the_step(make):
    model = make_model()
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    make(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_is_silent_and_changes_nothing_global(make, capfd):
    def global_state():
        numbers = (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.tensor(1e-40).mul(1).item(),
        )
        return torch.get_rng_state().tolist(), torch.get_float32_matmul_precision(), numbers

    weights = list(make_model(torch.bfloat16).parameters())
    random_gradients(weights)
    before = global_state()
    optimizer = make(weights)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(101):
            optimizer.step()
    assert global_state() == before
    assert capfd.readouterr() == ("", "")


def test_a_step_allocates_nothing_the_size_of_the_model(make, real_device):
    weight = torch.nn.Parameter(
        torch.zeros(65536 if real_device.type == "cuda" else 8192, 4096, device=real_device)
    )
    weight.grad = torch.rand_like(weight)
    optimizer = make([weight])
    optimizer.step()
    # GaLore back-projects through a slab of fixed size.
    allowed = 0.1 if isinstance(optimizer, GaLore) else 0.01
    with threads(2):
        assert peak_bytes(optimizer.step, real_device) < allowed * weight.nbytes


def test_results_do_not_depend_on_the_thread_count(make, dtype):
    results = []
    for count in (1, 3):
        weights = [torch.nn.Parameter(torch.ones(n, 301, dtype=dtype)) for n in (500, 17)]
        optimizer = make(weights)
        with threads(count):
            for step in range(3):
                random_gradients(weights, step)
                optimizer.step()
        results.append(snapshot(optimizer))
    assert_same_snapshot(*results)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_element_counts_as_zero_and_is_reported(make, real_device, dtype, bad):
    def run(value):
        weights = list(make_model(dtype, real_device).parameters())
        optimizer = make(weights)
        for step in range(4):
            random_gradients(weights, step)
            if step == 1:
                weights[0].grad[5, 7] = weights[1].grad[-1] = value
            optimizer.step()
            weights[0].sum().item()  # lets a GPU's count arrive
        return optimizer

    with pytest.warns(NonFiniteGradientWarning, match="^2 gradient elements") as caught:
        optimizer = run(bad)
    assert len(caught) == 1
    assert_same_snapshot(snapshot(optimizer), snapshot(run(0)))


@pytest.mark.parametrize("cause", ["update", "decay"])
def test_small_changes_to_bfloat16_weights_count_on_average(make, real_device, cause):
    if cause == "update" and make.func in (DenseMFAC, SparseMFAC):
        pytest.skip("M-FAC's step shrinks as the gradient grows; its own tests use a smaller one")
    # Signs of an image from both sides spread over all weights, whose mean would drown in noise.
    lr = 1e-2 if cause == "update" and make.keywords.get("proj_type") == "full" else 1e-4

    def moved(dtype, lr=1e-4, **options):
        weight = torch.nn.Parameter(torch.ones(200, 500, dtype=dtype, device=real_device))
        optimizer = make([weight], lr=lr, weight_decay=float(cause == "decay"), **options)
        weight.grad = torch.full_like(weight, float(cause == "update"))
        for _ in range(50):
            optimizer.step()
        return 1 - weight.double().mean().item()

    assert moved(torch.bfloat16, lr) == pytest.approx(moved(torch.float32, lr), rel=0.05)
    assert moved(torch.bfloat16, stochastic_rounding=False) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
class TestOnGpu:
    def test_a_step_does_not_wait_for_the_device(self, make):
        weights = list(make_model(device="cuda").parameters())
        random_gradients(weights)
        optimizer = make(weights)
        optimizer.step()
        torch.cuda._sleep(10**9)
        still_running = torch.cuda.current_stream().record_event()
        optimizer.step()
        assert not still_running.query()

    def test_state_follows_parameters_between_devices(self, make):
        moving, staying = make_model(torch.bfloat16), make_model(torch.bfloat16)
        optimizers = make(moving.parameters()), make(staying.parameters())
        for step, device in enumerate(["cpu", "cuda", "cuda", "cpu"]):
            moving[0].to(device)
            for model, optimizer in zip((moving, staying), optimizers, strict=True):
                random_gradients(model.parameters(), step)
                optimizer.step()
            state = optimizers[0].state[moving[0].weight]
            assert {v.device.type for v in state.values() if torch.is_tensor(v)} == {device}
            assert state["step"] == step + 1
        # Matrix and dot products differ between devices.
        if not isinstance(optimizers[0], GaLore | DenseMFAC | SparseMFAC):
            assert_same_snapshot(*map(snapshot, optimizers))

    def test_saving_reports_what_the_last_step_met(self, make):
        weight = torch.nn.Parameter(torch.ones(10, device="cuda"))
        optimizer = make([weight])
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        weight.grad = weight.grad * math.inf
        torch.cuda._sleep(10**8)
        optimizer.step()
        with pytest.warns(NonFiniteGradientWarning, match="^10 gradient"):
            optimizer.state_dict()

    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_graph_capture_is_refused(self, make):
        optimizer = make(make_model(device="cuda").parameters())
        with (
            pytest.raises(RuntimeError, match="CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            optimizer.step()
