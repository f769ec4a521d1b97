"""Gram matrices of patches, and the triangles that hold them."""

import random
import sys
import threading

import pytest
import torch
from torch.nn import functional

import cuda_tools as ct
from support.data import DTYPES, assert_same, distance, reference, threads


def by_unfolding(images, patches, groups):
    padded = functional.pad(images.double(), patches.padding)
    columns = functional.unfold(padded, patches.kernel, patches.dilation, 0, patches.stride)
    rows = columns.unflatten(1, (groups, -1))
    return torch.einsum("ngis,ngjs->gij", rows, rows)


def check(device, images, patches, groups=1, dtype=torch.float32):
    expected = by_unfolding(images, patches, groups)
    out = ct.pack_triangle(expected.to(device, dtype))
    with torch.autocast(device.type):
        ct.add_patch_gram(images.to(device), patches, out, scale=0.5, weight=8)
    assert distance(ct.unpack_triangle(out), 3 * expected) < (
        1e-5 if dtype == torch.float32 else 1e-14
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_geometries(device, seed):
    choose = random.Random(seed).choice

    def pair(*choices):
        return choose(choices), choose(choices)

    patches = ct.Patches(
        pair(1, 2, 3, 3), pair(1, 1, 2, 5), pair(1, 1, 2), pair(0, 1, 3), pair(0, 1, 3)
    )
    images = torch.randn(choose([1, 3]), choose([1, 3, 8, 17]), *pair(5, 6, 19)).to(choose(DTYPES))
    arrange = choose(
        [torch.clone, lambda x: x.to(memory_format=torch.channels_last), lambda x: x.mT]
    )
    check(device, arrange(images), patches)


@pytest.mark.parametrize("shape", [(1, 1), (7, 47), (200, 64), (9001, 5), (100, 131)])
def test_plain_rows(device, shape):
    check(device, torch.randn(shape)[:, :, None, None], ct.Patches())


def test_many_images_groups_long_kernels_and_float64(device):
    same = ct.Patches((3, 3), before=(1, 1), after=(1, 1))
    check(device, torch.randn(37, 4, 20, 20), same)
    check(device, torch.randn(2, 4, 1, 1), same)
    check(device, torch.randn(2, 6, 5, 5), same, groups=3)
    check(device, torch.randn(2, 1, 1, 80), ct.Patches((1, 65)))
    check(device, torch.randn(2, 3, 5, 5).double(), same, dtype=torch.float64)


@pytest.mark.parametrize("shape", [(2, 6, 30, 9), (1, 6, 1, 200)])
def test_a_large_image_is_taken_in_pieces(real_device, shape, monkeypatch):
    module, patches = sys.modules["cuda_tools.patch_gram"], ct.Patches((1, 3), after=(0, 2))
    monkeypatch.setattr(module, "_CHUNK_ELEMENTS", 500)
    check(real_device, images := torch.randn(shape), patches, groups=3)
    assert max(chunk.numel() for chunk in module._chunks(images, patches)) < 1000


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [
        (torch.bfloat16, 1e-25, 1e25),
        (torch.bfloat16, 1e25, 1e-25),
        (torch.bfloat16, 1e19, 1e-4),
        (torch.float16, 1e-4, 1e20),
    ],
)
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_scale_brings_extreme_images_into_range(device, dtype, size, scale, kind, monkeypatch):
    if ct.cpu_backend() == "emulated":  # it stands in for tensor cores
        monkeypatch.setattr(sys.modules["cuda_tools.patch_gram"], "has_tensor_cores", bool)
        monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: a.float() @ b.float())
    images, out = (size * torch.randn(9, 5, 1, 1)).to(dtype), torch.zeros(1, 15, device=device)
    given = scale if kind is float else torch.tensor(scale, device=device)
    ct.add_patch_gram(images.to(device), ct.Patches(), out, scale=given)
    assert (
        distance(ct.unpack_triangle(out), by_unfolding(images, ct.Patches(), 1) * scale**2) < 1e-5
    )


def test_the_thread_count_does_not_matter():
    images, results = torch.randn(40, 20, 16, 16), []
    for count in 1, 3:
        with threads(count):
            results.append(ct.add_patch_gram(images, ct.Patches((2, 2)), torch.zeros(1, 3240)))
    assert_same(*results)


def test_bad_arguments(device):
    images, out = torch.ones(1, 2, 3, 3, device=device), torch.zeros(1, 36, device=device)
    for arguments, message in [
        ((images[0], ct.Patches(), out), "are not"),
        ((images, ct.Patches(), out), "out must have 3 columns"),
        ((images, ct.Patches((4, 1)), out), "exceeds the padded images"),
        ((images, ct.Patches((2, 2), (0, 1)), out), "stride.* 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ct.add_patch_gram(*arguments)
    with pytest.raises(ValueError, match="must be square"):
        ct.pack_triangle(images[0, :, 0])
    with pytest.raises(ValueError, match="must have 3 elements"):
        ct.unpack_triangle(torch.ones(4, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (32, 32), (3, 33, 33), (2, 2, 100, 100)])
def test_triangles(device, shape, dtype):
    matrices = torch.randn(shape, dtype=dtype)

    def both_ways(x):
        triangles = ct.pack_triangle(x.mT, add_to=ct.pack_triangle(x), weight=0.3)
        return triangles, ct.unpack_triangle(triangles)

    with reference():
        expected = both_ways(matrices)
    assert_same(both_ways(matrices.to(device)), expected)


def test_jobs_run_side_by_side_and_errors_come_back():
    both_started = threading.Barrier(2, timeout=30)
    with threads(2):
        assert sorted(ct.map_on_threads(lambda _: both_started.wait(), "ab")) == [0, 1]
        with pytest.raises(ZeroDivisionError):
            ct.map_on_threads(lambda x: 1 / x, [1, 0, 2])
