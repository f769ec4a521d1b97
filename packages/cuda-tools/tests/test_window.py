"""The window's kernels against their references."""

import itertools
import math

import pytest
import torch

import cuda_tools as ct
from support.data import (
    DTYPES,
    LAYOUTS,
    PATTERNS,
    assert_same,
    distance,
    reference,
    threads,
    with_non_finite,
)

ROW_DTYPES = [torch.float32, torch.bfloat16]
# Density and block size. The last two exceed what a GPU's shared memory holds.
FORMS = [None, (0.01, 4096), (0.3, 100), (1.0, 7), (0.002, 5000), (0.01, 65536)]


def empty_window(length, count, form, dtype, device):
    if form is None:
        values = torch.zeros(length * count, dtype=dtype, device=device)
        return ct.DenseRows(values, length, count), None
    rows = ct.BlockSparseRows.zeros(length, count, *form, dtype=dtype, device=device)
    return rows, torch.zeros(length, dtype=dtype, device=device)


def pieces_of(x):
    """Cut a vector into tensors of every dtype and layout, with gaps between some."""
    cuts = [0, *sorted(torch.randint(len(x) + 1, (8,)).tolist()), len(x)]
    layouts = list(LAYOUTS.values())
    return [
        (begin, layouts[n % 5](x[begin:end].to(DTYPES[n % 3])))
        for n, (begin, end) in enumerate(itertools.pairwise(cuts))
        if n != 4 and end > begin
    ]


def run(device, data, count, form, dtype):
    """Push the rows of `data`, then use the window. Return what must be exact, and the dots."""
    torch.manual_seed(1)
    length = data.shape[1]
    rows, error = empty_window(length, count, form, dtype, device)
    non_finite = torch.zeros((), dtype=torch.int64, device=device)
    dots = []
    for step, gradient in enumerate(data.to(device)):
        filled = min(step + 1, count)
        pieces = pieces_of(gradient)
        dots.append(ct.push_row(rows, step % count, pieces, non_finite, error=error, filled=filled))
    x = torch.randn(length, dtype=torch.float64).to(device)
    dots.append(ct.row_dots(rows, x))
    coefficients = torch.randn(count, dtype=torch.float64).to(device)
    moves = [
        (
            begin,
            ct.DescentSettings(1e-3, 0.99, momentum=n % 2 * 0.9, stochastic_rounding=n < 5, seed=n),
            (
                weight,
                weight,
                {"step": n, "momentum_buffer": weight.new_ones(weight.numel()).float()},
                n,
            ),
        )
        for n, (begin, weight) in enumerate(pieces_of(x))
    ]
    ct.descend_rows(rows, coefficients, moves)
    total = ct.add_rows(rows, coefficients, x.clone())
    stored = [rows.values] if form is None else [rows.values, rows.offsets, error]
    return [stored, non_finite, total, [item for *_, item in moves]], torch.stack(dots)


def compare(device, *arguments):
    exact, dots = run(device, *arguments)
    with reference():
        expected, expected_dots = run("cpu", *arguments)
    assert_same(exact, expected)
    for ours, theirs in zip(dots.cpu(), expected_dots, strict=True):
        assert (ours - theirs).norm() <= 1e-13 * theirs.norm()


@pytest.mark.parametrize("dtype", ROW_DTYPES)
@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("length", [1, 1003, 9000])
def test_forms(device, length, form, dtype):
    length = min(length, 20 * form[1] + 3) if form else length
    compare(device, with_non_finite(torch.randn(12, length)), 10, form, dtype)


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(device, pattern, form):
    data = torch.stack([PATTERNS[pattern](5000) for _ in range(4)])
    compare(device, data, 6, form, torch.float32)


def test_a_block_too_long_for_shared_memory(device):
    compare(device, torch.randn(3, 70_000), 2, FORMS[-1], torch.bfloat16)


def test_more_blocks_than_parts_and_more_rows_than_threads(device):
    compare(device, torch.randn(2, 4200), 2, (0.5, 2), torch.float32)
    compare(device, torch.randn(135, 300), 131, (0.01, 4096), torch.float32)


def test_more_tensors_than_one_launch_carries(device):
    x = torch.randn(3000, device=device)
    rows, _ = empty_window(3000, 1, None, torch.float32, device)
    counter = torch.zeros((), dtype=torch.int64, device=device)
    ct.push_row(rows, 0, [(3 * n, part) for n, part in enumerate(x.split(3))], counter)
    assert_same(rows.values, x)


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_all_cpu_levels_and_thread_counts_give_the_same_bits(form):
    # Half way, rows begin to share most positions, which takes another path.
    data = torch.randn(40, 40_000)
    data[20:, ::128] += 100
    results = []
    for count, level in enumerate(set(ct.cpu_backends()) - {"emulated", "reference"}, 1):
        with ct.use_cpu_backend(level), threads(count):
            exact, dots = run("cpu", data, 30, form, torch.float32)
            results.append([exact, dots, slide("cpu", data[:, :50].double(), 30)])
    assert_same(results[1:], results[:-1])


def slide(device, data, size):
    window = data.new_zeros(size, data.shape[1])
    gram = torch.zeros(size, size, dtype=torch.float64, device=device)
    factor = torch.eye(size, dtype=torch.float64, device=device) * math.sqrt(size * 0.01)
    for step, row in enumerate(data):
        window[step % size] = row
        dots = (window * row).sum(1).to(device)
        solution = ct.slide_factor(gram, factor, dots, step % size, 0.01, 1e-3)
    return gram, factor, solution


@pytest.mark.parametrize("size", [1, 2, 9, 32, 33, 34, 65, 170])
def test_the_sliding_factor_equals_a_fresh_one(device, size):
    data = torch.randn(size + 11, 20, dtype=torch.float64) * torch.rand(size + 11, 1)
    with reference():
        expected = slide("cpu", data, size)
    for ours, theirs in zip(slide(device, data, size), expected, strict=True):
        assert distance(ours, theirs) < 1e-11


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_a_full_gpu(form):
    data = torch.randn(20, 2100 * (form[1] if form else 1024) + 1)
    data[10:, ::128] += 100
    compare("cuda", data, 19, form, torch.bfloat16)


@pytest.mark.gpu
def test_a_full_gpu_slides_a_factor_as_a_cpu_does():
    data = torch.randn(1200, 20, dtype=torch.float64)
    assert max(map(distance, slide("cuda", data, 1100), slide("cpu", data, 1100))) < 1e-11


def test_an_infinite_coefficient_reaches_only_its_rows_positions(device):
    rows = ct.block_topk(torch.arange(100.0, device=device), 0.05)
    out = torch.zeros(100, dtype=torch.float64, device=device)
    ct.add_rows(rows, out.new_tensor([math.inf]), out)
    assert out.tolist() == [0] * 95 + [math.inf] * 5


def test_damaged_offsets_stay_in_their_block(device):
    rows, _ = empty_window(100, 2, (0.1, 4096), torch.float32, device)
    rows.offsets[10:], rows.values[10:] = -1, 2
    padded = torch.zeros(70_000, dtype=torch.float64, device=device)
    ct.add_rows(rows, padded.new_ones(2), padded[:100])
    assert not padded[100:].any()
    padded[100:] = math.nan
    assert ct.row_dots(rows, padded[:100]).isfinite().all()


def test_bad_arguments_change_nothing(device):
    rows, error = empty_window(100, 2, (0.1, 4096), torch.float32, device)
    x, counter = torch.ones(60, device=device), torch.zeros((), dtype=torch.int64, device=device)
    wide = torch.ones(100, dtype=torch.float64, device=device)
    move = 0, ct.DescentSettings(1, momentum=0.5), (x, x, {"step": 0, "momentum_buffer": x[1:]}, 0)
    for call, message in [
        (lambda: ct.push_row(rows, 2, [(0, x)], counter, error=error), "no row 2 among 2"),
        (lambda: ct.push_row(rows, 1, [(0, x)], counter, error=error, filled=1), "no row 1"),
        (lambda: ct.push_row(rows, 0, [(41, x)], counter, error=error), "from position 41"),
        (lambda: ct.push_row(rows, 0, [(0, x), (40, x)], counter, error=error), "from 60 to 100"),
        (lambda: ct.push_row(rows, 0, [(0, x)], counter), "error must be a tensor"),
        (lambda: ct.push_row(rows, 0, [(0, x)], counter, error=error.half()), "must be float32"),
        (lambda: ct.row_dots(rows, wide[1:]), "must have 100 elements"),
        (lambda: ct.row_dots(ct.DenseRows(x, 100, 2), wide), "must have 200 elements"),
        (lambda: ct.add_rows(rows, wide[:3], wide), "from 1 to 2 elements"),
        (lambda: ct.descend_rows(rows, wide[:2], [move]), "momentum_buffer must have 60"),
        (lambda: ct.slide_factor(wide, wide, wide[:9], 0, 1), "gram must have 81"),
        (lambda: ct.slide_factor(wide, wide, wide[:10], 0, 0), "damp must be positive"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()
    assert not rows.values.any()
    assert not error.any()
    assert x.eq(1).all()
    assert wide.eq(1).all()
