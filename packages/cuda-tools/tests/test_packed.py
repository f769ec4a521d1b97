"""Packed symmetric blocks and the Kalman update against their references."""

import itertools
import math

import pytest
import torch

import cuda_tools as ct
from support.data import assert_same, distance, reference, threads

SIZES = [[1], [2, 3, 4, 5], [7, 64, 65], [1100, 1, 33], [3] * 500]


def run(device, sizes, rank):
    torch.manual_seed(1)
    blocks = list(
        zip(itertools.accumulate((size + 1 for size in sizes), initial=2), sizes, strict=False)
    )
    length = sum(blocks[-1]) + 3
    values = torch.randn(sum(map(ct.triangle_length, sizes)), dtype=torch.float64).to(device)
    x, low_rank = (torch.randn(s, dtype=torch.float64).to(device) for s in (length, (rank, length)))
    packed = ct.PackedSymmetric(values, blocks, length)
    deferred = ct.packed_matvec(packed, x, low_rank)
    ct.packed_downdate(packed, low_rank)
    return deferred, ct.packed_matvec(packed, x), values


@pytest.mark.parametrize("rank", [0, 1, 9, 35])
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: str(sizes[:3]))
def test_products_and_downdates(device, sizes, rank):
    with reference():
        expected = run("cpu", sizes, rank)
    actual = run(device, sizes, rank)
    assert max(map(distance, actual, expected)) < 1e-14
    assert distance(actual[0], actual[1]) < 1e-14


@pytest.mark.gpu
def test_a_full_gpu_gives_the_cpus_results():
    assert (
        max(map(distance, *(run(device, [5120, 2501], 35) for device in ("cuda", "cpu")))) < 1e-14
    )


def test_all_cpu_levels_and_thread_counts_give_the_same_bits():
    results = []
    for count, level in enumerate(set(ct.cpu_backends()) - {"emulated", "reference"}, 1):
        with ct.use_cpu_backend(level), threads(count):
            results.append(run("cpu", [1501, 70], 5))
    assert_same(results[1:], results[:-1])


def test_the_format(real_device):
    matrix = torch.tensor([[1.0, 2, 4], [2, 3, 5], [4, 5, 6]], device=real_device)
    assert ct.pack_triangle(matrix).tolist() == [1, 2, 3, 4, 5, 6]
    assert_same(ct.unpack_triangle(ct.pack_triangle(matrix)), matrix)
    packed = ct.PackedSymmetric.identity([(0, 2), (3, 1)], 4, 0.5, device=real_device)
    assert [triangle.tolist() for triangle in packed.triangles()] == [[0.5, 0, 0.5], [0.5]]


@pytest.mark.parametrize("length", [1, 2500])
@pytest.mark.parametrize(
    ("error", "sign", "skips"), [(2, 1, 0), (0, 1, 0), (math.nan, 1, 1), (2, -1, 1)]
)
def test_kalman_update(device, length, error, sign, skips):
    h = torch.rand(length, dtype=torch.float64) + 3

    def update(device):
        tensors = [torch.cat([h, h.new_tensor([error])]), sign * h, h + 1, h.new_tensor([0.5, 7])]
        tensors = [tensor.to(device) for tensor in (*tensors, torch.tensor(0))]
        ct.kalman_update(*tensors, ct.KalmanSettings(3, 0.9, 10))
        return [tensor.cpu() for tensor in tensors[1:]]

    with reference():
        expected = update("cpu")
    torch.testing.assert_close(update(device), expected, rtol=1e-14, atol=0)
    assert expected[-1] == skips


def test_bad_arguments(device):
    values, x = (torch.ones(n, dtype=torch.float64, device=device) for n in (6, 4))
    for blocks, vector, low_rank, message in [
        ([(2, 3)], x, None, "3 rows from 2"),
        ([(0, 2), (1, 2)], x, None, "only those from 2 to 4"),
        ([(0, 0)], x, None, "from 1 to"),
        ([(0, 2)], x, None, "values must have 3 elements"),
        ([(0, 3)], x[1:], None, "x must have 4"),
        ([(0, 3)], x.float(), x, "x must be float64"),
        ([(0, 3)], x, values, "low_rank must have 4"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ct.packed_matvec(ct.PackedSymmetric(values, blocks, 4), vector, low_rank)
