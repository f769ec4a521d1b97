import math
import random

import pytest
import torch

import cuda_tools as ct
from support.data import DTYPES, LAYOUTS, PATTERNS, assert_same, reference, with_non_finite


def filled_rows(vectors, density, block_size, dtype):
    length, device = vectors[0].numel(), vectors[0].device
    rows = ct.BlockSparseRows.zeros(
        length, len(vectors) + 1, density, block_size, dtype=dtype, device=device
    )
    for row, vector in enumerate(vectors):
        ct.block_topk(vector, out=rows, row=row)
    return rows


def assert_topk_matches(x, device, density, block_size, layout="contiguous"):
    with reference():
        expected = ct.block_topk(x, density, block_size)
    actual = ct.block_topk(LAYOUTS[layout](x.to(device)), density, block_size)
    assert_same(actual.positions(), expected.positions())
    assert_same(actual.values, expected.values)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_reference_is_a_stable_sort_by_magnitude(pattern):
    x = PATTERNS[pattern](1000)
    expected = []
    for begin in range(0, 1000, 300):
        block = x[begin : begin + 300].tolist()
        ranked = sorted(range(len(block)), key=lambda i: -abs(block[i]))
        expected += sorted(begin + i for i in ranked[: math.ceil(len(block) * 0.07)])
    with reference():
        rows = ct.block_topk(x, 0.07, 300)
    assert rows.positions().tolist() == [expected]
    assert_same(rows.values, x[expected])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_topk_on_awkward_values(device, dtype, pattern):
    assert_topk_matches(PATTERNS[pattern](2 * 4096 + 333).to(dtype), device, 0.01, 4096)


def test_nan_ranks_above_infinity(device, dtype):
    x = with_non_finite(torch.randn(5000)).to(dtype)
    assert_topk_matches(x, device, 0.001, 4096)
    assert_topk_matches(torch.full((300,), math.nan, dtype=dtype), device, 0.1, 128)
    x = torch.tensor([math.inf, math.nan, 1], dtype=dtype, device=device)
    assert ct.block_topk(x, 0.1).positions().tolist() == [[1]]


def test_the_count_is_rounded_up_in_float64(device):
    assert ct.block_topk(torch.randn(100, device=device), 0.07).values.numel() == 8


@pytest.mark.parametrize("pattern", ["normal", "ties", "mostly_zero"])
@pytest.mark.parametrize("density", [0.01, 1])
def test_the_largest_block_uses_all_sixteen_bits(device, pattern, density):
    x = PATTERNS[pattern](65536 + 5)
    x[65535] = 100
    assert_topk_matches(x, device, density, 65536)


@pytest.mark.parametrize("seed", range(40))
def test_random_formats(device, seed):
    draw = random.Random(seed)
    block_size = draw.choice([1, 2, 7, 64, 100, 1000, 4096, 5001, 16384])
    length = draw.randint(1, 3 * block_size)
    density = draw.choice([1e-6, 0.01, 0.05, 0.3, 0.99, 1])
    dense_dtype, row_dtype = draw.choice(DTYPES), draw.choice(DTYPES)
    arrange = LAYOUTS[draw.choice(list(LAYOUTS))]
    vectors = [draw.choice(list(PATTERNS.values()))(length).to(dense_dtype) for _ in range(4)]
    coefficients = torch.randn(4)

    def run(device):
        dense, *sources = (arrange(vector.to(device)) for vector in vectors)
        rows = filled_rows(sources, density, block_size, row_dtype)
        gathered = ct.gather_rows(dense, rows)
        ct.scatter_rows(rows, dense, coefficients.to(device))
        return rows.positions(), rows.values, gathered.values, dense

    with reference():
        expected = run("cpu")
    assert_same(run(device), expected)


def test_gather_and_scatter_agree_with_indexing(device):
    vectors = torch.randn(3, 9000, device=device)
    rows = filled_rows(vectors, 0.05, 4096, torch.float32)
    x = torch.randn(9000, device=device)
    assert_same(ct.gather_rows(x, rows).row_values(), x[rows.positions()])
    expected = x.index_add(0, rows.positions().flatten(), rows.row_values().flatten())
    torch.testing.assert_close(ct.scatter_rows(rows, x), expected)


def test_a_broadcast_tensor_can_be_read(device):
    x = torch.randn(50, device=device).expand(30, 50)
    assert_same(ct.block_topk(x, 0.1, 64).values, ct.block_topk(x.contiguous(), 0.1, 64).values)


def test_empty_tensors(device):
    x = torch.empty(0, 3, device=device)
    rows = ct.block_topk(x, 0.1)
    assert rows.positions().shape == (1, 0)
    assert ct.gather_rows(x, rows).values.numel() == 0
    assert ct.scatter_rows(rows, x) is x


def test_autograd_notices_a_scatter(device):
    x = torch.randn(10, device=device, requires_grad=True)
    loss = x.square().sum()
    ct.scatter_rows(ct.block_topk(x, 0.5), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def fault_in(rows):
    try:
        return rows.validate()
    except IndexError as error:
        return str(error)


def test_validation_finds_the_faults_that_the_reference_does(device):
    draw, faults = random.Random(0), []
    for _ in range(300):
        length, block_size = draw.randint(1, 700), draw.choice([7, 64, 300])
        vectors = torch.randn(2, length, device=device)
        rows = filled_rows(vectors, draw.choice([0.01, 0.2, 1]), block_size, draw.choice(DTYPES))
        entry = draw.randrange(len(rows.offsets))
        if draw.random() < 0.7:
            rows.offsets[entry] = draw.choice([0, -1, block_size, rows.offsets[entry - 1].item()])
        else:
            rows.values[entry] = draw.choice([-0.0, 1, math.nan])
        with reference():
            faults.append(fault_in(rows))
        assert fault_in(rows) == faults[-1]
    assert 50 < faults.count(None) < 250
