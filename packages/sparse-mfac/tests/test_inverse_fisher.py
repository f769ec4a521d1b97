"""The products agree with a float64 solve, however ill-conditioned the window is."""

import copy
import itertools
import math

import pytest
import torch

import cuda_tools
from sparse_mfac import InverseFisher
from support.data import assert_same, distance, through_a_file

LENGTH = 300

ROWS = {
    "independent": lambda n: torch.randn(n, LENGTH),
    "nearly_parallel": lambda n: torch.randn(LENGTH) + 1e-4 * torch.randn(n, LENGTH),
    "drifting": lambda n: torch.randn(LENGTH) + 1e-2 * torch.randn(n, LENGTH).cumsum(0),
    "repeated": lambda n: torch.randn(LENGTH).repeat(n, 1),
    "three_in_turn": lambda n: torch.randn(3, LENGTH).repeat(n, 1)[:n],
    "low_rank": lambda n: torch.randn(n, 4) @ torch.randn(4, LENGTH),
}


def gradients(kind, count, norm):
    return norm * torch.nn.functional.normalize(ROWS[kind](count))


def stored_rows(fisher):
    """Return the window as a float64 matrix, and its newest row's number."""
    state = fisher.state_dict()
    form, values = state["options"], state["window_values"].cpu()
    if form["k_init"]:
        numbers = (form[key] for key in ("d", "m", "k_init", "topk_block_size"))
        rows = cuda_tools.BlockSparseRows(state["window_offsets"].cpu(), values, *numbers)
        matrix = values.new_zeros(form["m"], form["d"])
        matrix.scatter_(1, rows.positions(), rows.row_values())
    else:
        matrix = cuda_tools.DenseRows(values, form["d"], form["m"]).row_values()
    return matrix.double(), (state["pushes"] - 1) % form["m"]


def exact_update(fisher):
    """Solve by the singular values, which never forms G G^T."""
    matrix, newest = stored_rows(fisher)
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    return (u[newest] * s / (fisher.damp + s**2 / len(matrix))) @ vh


def exact_solve(fisher, x):
    matrix, _ = stored_rows(fisher)
    _, s, vh = torch.linalg.svd(matrix)
    curvature = torch.nn.functional.pad(s**2 / len(matrix), (0, len(vh) - len(s)))
    return (vh @ x.double() / (fisher.damp + curvature)) @ vh


@pytest.mark.parametrize("use_bf16", [False, True])
@pytest.mark.parametrize("k_init", [None, 0.05])
@pytest.mark.parametrize("kind", ROWS)
def test_every_damping_and_norm(real_device, kind, k_init, use_bf16):
    for damp, norm in itertools.product([1e-8, 1e-6, 1e-4, 1e-2, 1], [1e-3, 1e-1, 10, 1e2, 1e3]):
        fisher = InverseFisher(
            LENGTH, 24, damp, k_init=k_init, use_bf16=use_bf16, device=real_device
        )
        for step, gradient in enumerate(gradients(kind, 60, norm).to(real_device)):
            update = fisher.precondition(gradient)
            assert update.isfinite().all()
            if step in (0, 9, 59) and norm**2 / damp < 1.01e10:
                assert distance(update, exact_update(fisher)) < 1e-4, (damp, norm, step)


@pytest.mark.parametrize("k_init", [None, 0.05])
@pytest.mark.parametrize("kind", ["independent", "nearly_parallel", "repeated"])
def test_ten_thousand_steps_do_not_drift(real_device, kind, k_init):
    fisher = InverseFisher(LENGTH, 64, 1e-6, k_init=k_init, device=real_device)
    for gradient in gradients(kind, 10_000, 100).to(real_device):
        update = fisher.precondition(gradient)
    assert distance(update, exact_update(fisher)) < 1e-4


@pytest.mark.parametrize("kind", ROWS)
def test_it_stays_finite_through_vast_gradients_and_is_exact_once_they_have_left(device, kind):
    fisher = InverseFisher(LENGTH, 40, 1e-8, device=device)
    scales = 10.0 ** torch.randint(-20, 38, (50, 1))
    for gradient in torch.cat([gradients(kind, 50, 1e15), gradients(kind, 50, 1) * scales]):
        assert fisher.precondition(gradient.to(device)).isfinite().all()
    for gradient in gradients(kind, 40, 1).to(device):
        update = fisher.precondition(gradient)
    assert distance(update, exact_update(fisher)) < 1e-4


@pytest.mark.parametrize("k_init", [None, 0.3])
@pytest.mark.parametrize(("d", "m"), [(1, 1), (1, 5), (7, 96), (50, 1), (50, 33), (20, 1100)])
def test_any_length_and_window(real_device, d, m, k_init):
    fisher = InverseFisher(d, m, 1e-6, k_init=k_init, device=real_device)
    x = torch.randn(d)
    assert distance(fisher.solve(x.to(real_device)), x / 1e-6) < 1e-6
    for gradient in torch.randn(m + 3, d, device=real_device):
        update = fisher.precondition(gradient)
    assert distance(update, exact_update(fisher)) < 1e-5
    assert distance(fisher.solve(x.to(real_device)), exact_solve(fisher, x)) < 1e-5


@pytest.mark.parametrize("k_init", [None, 0.05])
def test_solving_changes_nothing_and_survives_cancellation(real_device, k_init):
    fisher = InverseFisher(LENGTH, 16, 1e-2, k_init=k_init, device=real_device)
    for gradient in gradients("independent", 21, 30).to(real_device):
        fisher.add(gradient)
    fisher.damp = 1e-6
    before = copy.deepcopy(fisher.state_dict())
    within = stored_rows(fisher)[0][3]
    assert distance(fisher.solve(within.to(real_device)), exact_solve(fisher, within)) < 1e-6
    assert_same(fisher.state_dict(), before)


@pytest.mark.parametrize("k_init", [None, 0.05])
def test_damp_may_change_at_any_step(real_device, k_init):
    fisher = InverseFisher(LENGTH, 7, 1.0, k_init=k_init, device=real_device)
    for step, gradient in enumerate(gradients("drifting", 30, 5).to(real_device)):
        fisher.damp = 10.0 ** -(step // 2 % 8)
        assert distance(fisher.precondition(gradient), exact_update(fisher)) < 1e-5


@pytest.mark.parametrize("k_init", [None, 0.5])
@pytest.mark.parametrize("dtype", cuda_tools.checks.ALL_FLOAT_DTYPES)
def test_vectors_keep_their_form_and_values(real_device, dtype, k_init):
    fisher = InverseFisher(12, 3, 1.0, k_init=k_init, device=real_device)
    x = torch.randn(3, 4).to(real_device, dtype).T.requires_grad_()
    before = x.detach().clone()
    assert not fisher.precondition(torch.zeros_like(x)).any()
    for result in fisher.precondition(x), fisher.solve(x):
        assert (result.shape, result.dtype, result.requires_grad) == (x.shape, dtype, False)
    assert distance(result.flatten(), exact_solve(fisher, before.cpu().flatten())) < 1e-2
    assert_same(x, before)


def test_a_non_finite_element_counts_as_zero():
    fisher, twin = InverseFisher(3, 2, 1.0), InverseFisher(3, 2, 1.0)
    with pytest.warns(cuda_tools.NonFiniteGradientWarning, match="^2 gradient"):
        update = fisher.precondition(torch.tensor([math.nan, 1, -math.inf]))
    assert_same(update, twin.precondition(torch.tensor([0.0, 1, 0])))


@pytest.mark.parametrize("k_init", [None, 0.05])
def test_it_resumes_exactly_or_not_at_all(real_device, k_init):
    fisher, resumed = (
        InverseFisher(LENGTH, 5, d, k_init=k_init, device=real_device) for d in (1, 2)
    )
    data = gradients("independent", 12, 1).to(real_device)
    for gradient in data[:7]:
        fisher.add(gradient)
    saved = through_a_file(fisher.state_dict())
    resumed.load_state_dict(saved)
    for damage, message in [
        ({"format_version": 2}, "upgrade"),
        ({"options": saved["options"] | {"m": 6}}, "m is 6 there and 5 here"),
        ({"window_values": saved["window_values"] * math.inf}, "window_values holds a NaN"),
        ({"factor": saved["factor"] * 0}, "singular"),
        ({"pushes": -1}, "pushes must be"),
    ]:
        with pytest.raises(cuda_tools.CheckpointError, match=message):
            resumed.load_state_dict(saved | damage)
    for gradient in data[7:]:
        assert_same(resumed.precondition(gradient), fisher.precondition(gradient))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"would need 4,096,000,016,777,216 bytes.*lower m"):
        InverseFisher(10**12, 1024, 1e-6)
    with pytest.raises(ValueError, match=r"damp must be .* not 0"):
        InverseFisher(5, 2, 0)
    with pytest.raises(ValueError, match="x has 4 elements on cpu, but this InverseFisher has d=5"):
        InverseFisher(5, 2, 1).solve(torch.ones(4))
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        InverseFisher(5, 2, 1).add(torch.arange(5))
