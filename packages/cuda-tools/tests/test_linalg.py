"""The eigensolver and the inverse are stable on the matrices that trouble them."""

import math

import pytest
import torch

import cuda_tools as ct
from support.data import distance


def with_spectrum(values):
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    return basis * values @ basis.T


def tridiagonal(diagonal, coupling):
    return diagonal.diag() + coupling.diag(1) + coupling.diag(-1)


def gram(rows):
    return rows.T @ rows


MATRICES = {
    "random": lambda n: (x := torch.randn(n, n)) + x.T,
    "zero": lambda n: torch.zeros(n, n),
    "identity": torch.eye,
    "diagonal": lambda n: torch.randn(n).diag(),
    "ones": lambda n: torch.ones(n, n),
    "low_rank": lambda n: gram(torch.randn(3, n)),
    "identity_and_low_rank": lambda n: torch.eye(n) + 1e-2 * gram(torch.randn(n // 4, n)),
    "dead_units": lambda n: gram(torch.randn(n, n).relu() * (torch.rand(n) < 0.5)),
    "graded": lambda n: gram(torch.randn(n, n) * torch.logspace(0, -15, n)),
    "graded_upwards": lambda n: gram(torch.randn(n, n) * torch.logspace(-15, 0, n)),
    "geometric": lambda n: with_spectrum(torch.logspace(0, -12, n)),
    "clusters": lambda n: with_spectrum(torch.arange(n) % 3 + 1e-6 * torch.randn(n)),
    "second_difference": lambda n: tridiagonal(torch.full((n,), 2.0), -torch.ones(n - 1)),
    "wilkinson": lambda n: tridiagonal((torch.arange(n) - (n - 1) / 2).abs(), torch.ones(n - 1)),
    "glued_wilkinson": lambda n: tridiagonal(
        (torch.arange(n) % 21 - 10.0).abs(), torch.where(torch.arange(n - 1) % 21 == 20, 1e-5, 1)
    ),
    "weakly_coupled": lambda n: tridiagonal(torch.ones(n), 10 ** (-9 * torch.rand(n - 1))),
}


def check(matrices):
    values, vectors = (x.double() for x in ct.eigh(matrices))
    wide, size = matrices.double(), matrices.shape[-1]
    bound = 4 * math.sqrt(size) * torch.finfo(torch.float32).eps
    norm = torch.linalg.eigvalsh(wide).abs().max()
    assert (values - torch.linalg.eigvalsh(wide)).abs().max() <= bound * norm
    assert (wide @ vectors - vectors * values.unsqueeze(-2)).norm(dim=-2).max() <= bound * norm
    assert (vectors.mT @ vectors - torch.eye(size)).abs().max() <= bound


@pytest.fixture(params=sorted(set(ct.cpu_backends()) - {"emulated", "reference"}), autouse=True)
def level(request):
    with ct.use_cpu_backend(request.param):
        yield


@pytest.mark.parametrize("kind", MATRICES)
def test_awkward_matrices(kind):
    for size in 24, 33, 64, 97, 300:
        check(MATRICES[kind](size).float())


@pytest.mark.parametrize("scale", [1e-35, 1e35])
def test_extreme_scales(scale):
    check(MATRICES["random"](50) * scale)


def test_batches_strides_and_small_sizes():
    check(torch.stack([MATRICES["random"](60) for _ in range(6)]).view(2, 3, 60, 60)[..., ::2, ::2])
    check(MATRICES["random"](3))


def test_a_non_finite_matrix_gives_nan():
    matrix = torch.eye(30)
    matrix[7, 2] = math.inf
    assert all(result.isnan().all() for result in ct.eigh(matrix))


def inverses_of(matrices):
    # MKL's LU fails on a batch once the thread count has been set.
    return torch.stack([torch.linalg.inv(matrix) for matrix in matrices.double()])


@pytest.mark.parametrize("condition", [10, 1e3, 1e5])
@pytest.mark.parametrize("size", [3, 24, 63, 64, 65, 200, 333])
def test_inverses(size, condition):
    spectrum = torch.logspace(0, math.log10(condition), size)
    matrices = torch.stack([with_spectrum(spectrum) for _ in range(2)]).float()
    matrices = (matrices + matrices.mT) / 2
    error = distance(ct.spd_inverse(matrices), inverses_of(matrices))
    assert error < condition * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("bad", [0, -1, math.nan])
@pytest.mark.parametrize("size", [3, 70])
def test_only_an_indefinite_matrix_gets_nan(size, bad):
    matrices = torch.eye(size).repeat(2, 1, 1)
    matrices[0, -1, -1] = bad
    inverses = ct.spd_inverse(matrices)
    assert inverses[0].isnan().any()
    assert inverses[1].equal(matrices[1])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 33, 300, 600])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_gpu_decomposes_and_inverts_batches(size, tf32, monkeypatch):
    spectrum = torch.logspace(0, 2, size)
    matrices = torch.stack([with_spectrum(spectrum) for _ in range(3)]).float().cuda()[None]
    with torch.autocast("cuda"), monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda.matmul, "allow_tf32", tf32)
        (values, vectors), inverses = ct.eigh(matrices), ct.spd_inverse(matrices)
    assert distance(inverses, inverses_of(matrices[0].cpu())[None]) < 1e-5
    assert distance(vectors * values[..., None, :] @ vectors.mT, matrices) < 1e-5
    matrices[0, 0, -1, -1] = -1
    assert ct.spd_inverse(matrices).isnan().any((-2, -1)).tolist() == [[True, False, False]]
