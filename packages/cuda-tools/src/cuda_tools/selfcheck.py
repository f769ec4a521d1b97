"""Comparing each kernel with its reference on one device."""

from collections.abc import Callable

import torch

import cuda_tools as ct

LENGTH = 3 * 4096 + 77

Case = Callable[[torch.Tensor], list[torch.Tensor]]


def _rows(x: torch.Tensor) -> ct.BlockSparseRows:
    rows = ct.BlockSparseRows.zeros(LENGTH, len(x), 0.01, dtype=x.dtype, device=x.device)
    for row, vector in enumerate(x):
        ct.block_topk(vector, out=rows, row=row)
    return rows


def _encoded(x: torch.Tensor) -> list[torch.Tensor]:
    coded = ct.encode4(x)
    return [coded.codes, coded.lo, coded.hi]


def _micro_adam(x: torch.Tensor) -> list[torch.Tensor]:
    settings = ct.MicroAdamSettings(lr=0.1, m=2, weight_decay=0.1)
    weight = x[0].to(torch.float32, copy=True)
    state = ct.allocate_state(settings.state_specs(LENGTH), x.device)
    non_finite = torch.zeros((), dtype=torch.int64, device=x.device)
    for gradient in x:
        ct.micro_adam_step([(settings, [(weight, gradient, state, 0)])], non_finite)
    return [weight, state["window_offsets"], state["error_codes"]]


def _rule_step(x: torch.Tensor) -> list[torch.Tensor]:
    settings = ct.RuleSettings(ct.rules.Adam(), lr=0.1, decay=0.99)
    weight = x[0].clone()
    state = ct.allocate_state(ct.rule_state_specs(settings.rule, LENGTH, coded=True), x.device)
    non_finite = torch.zeros((), dtype=torch.int64, device=x.device)
    for gradient in x:
        ct.rule_step([(settings, [(weight, gradient, state, 0)])], non_finite)
    return [weight, state["exp_avg"], state["exp_avg_sq"]]


def _window(x: torch.Tensor, *, sparse: bool) -> list[torch.Tensor]:
    # Small integers make the sums exact, in whatever order a device forms them.
    x = x.mul(8).round()
    rows: ct.Window = ct.DenseRows(x.new_zeros(x.numel(), dtype=torch.float32), LENGTH, len(x))
    if sparse:
        rows = ct.BlockSparseRows.zeros(LENGTH, len(x), 0.01, device=x.device)
    error, counter = rows.values.new_zeros(LENGTH), x.new_zeros((), dtype=torch.int64)
    for row, gradient in enumerate(x):
        dots = ct.push_row(rows, row, [(0, gradient)], counter, error=error)
    weight = x[0].clone()
    ct.descend_rows(rows, dots, [(0, ct.DescentSettings(1e-6), (weight, weight, {"step": 0}, 0))])
    return [weight, ct.row_dots(rows, x[0].double()), ct.add_rows(rows, dots, x[0].double())]


def _slide_factor(x: torch.Tensor) -> list[torch.Tensor]:
    factor = torch.eye(64, dtype=torch.float64, device=x.device) * 8
    gram, vectors = torch.zeros_like(factor), x[0, :6400].view(64, 100).double()
    for row, dots in enumerate((vectors @ vectors.T).tril()):
        solution = ct.slide_factor(gram, factor, dots, row, 1.0)
    return [solution.half()]  # the reference decomposes afresh, and so rounds otherwise


def _kalman(x: torch.Tensor) -> list[torch.Tensor]:
    # Small integers again, up to the gain.
    vectors = x[:, :1301].mul(4).round().double()
    low_rank, measurement = vectors[1:, :-1].contiguous(), vectors[0]
    packed = ct.PackedSymmetric.identity([(0, 1100), (1100, 200)], 1300, 1e6, device=x.device)
    ct.packed_downdate(packed, low_rank)
    product = ct.packed_matvec(packed, measurement[:-1], low_rank)
    scalars, skipped = measurement.new_tensor([0.5, 2]), x.new_zeros((), dtype=torch.int64)
    ct.kalman_update(
        measurement, product, low_rank[0], scalars, skipped, ct.KalmanSettings(2, 0.5, 3)
    )
    return [packed.values, product, low_rank.float(), scalars]


def _patch_gram(x: torch.Tensor) -> list[torch.Tensor]:
    images = x[:, :720].mul(4).round().view(3, 20, 6, 6)
    out = x.new_zeros(1, ct.triangle_length(180), dtype=torch.float32)
    return [ct.unpack_triangle(ct.add_patch_gram(images, ct.Patches((3, 3), before=(1, 1)), out))]


def _eigh(x: torch.Tensor) -> list[torch.Tensor]:
    integers = x[0, :10000].mul(4).round().float().view(100, 100)
    values, vectors = ct.eigh(integers + integers.T)
    twice_inverted = ct.spd_inverse(
        ct.spd_inverse(integers + integers.T + 200 * torch.eye(100, device=x.device))
    )
    return [
        (vectors.double() * values @ vectors.double().T).mul(64).round(),
        twice_inverted.mul(64).round(),
    ]


def _messages(x: torch.Tensor) -> list[torch.Tensor]:
    source, results = x[0].mul(64).round().float(), []
    for codec, size in zip(ct.Codec, (0, 0, 4, 100, 100, 0, 0), strict=True):
        slot, residual = ct.Slot(codec, size), source.new_ones(LENGTH + 1)
        buffer = source.new_zeros(slot.nbytes(LENGTH), dtype=torch.uint8)
        overflow, target = source.new_zeros((), dtype=torch.int32), source.clone()
        ct.encode_messages([(slot, source, residual, residual)], buffer, 1, overflow)
        ct.decode_messages([(slot, target)], [ct.Sender(buffer, 0.5, 1)], keep=2)
        results += [residual, target]
    return results


CASES: dict[str, Case] = {
    "block_topk": lambda x: [_rows(x).positions(), _rows(x).values],
    "gather_rows": lambda x: [ct.gather_rows(x[0], _rows(x)).values],
    "scatter_rows": lambda x: [ct.scatter_rows(_rows(x), x[0].clone())],
    "encode4": _encoded,
    "decode4": lambda x: [ct.decode4(ct.encode4(x), x.dtype)],
    "encode8": lambda x: [ct.encode8(x).codes, ct.encode8(x.abs(), signed=False).codes],
    "decode8": lambda x: [ct.decode8(ct.encode8(x), x.dtype)],
    "micro_adam": _micro_adam,
    "rule_step": _rule_step,
    "dense window": lambda x: _window(x, sparse=False),
    "sparse window": lambda x: _window(x, sparse=True),
    "slide_factor": _slide_factor,
    "packed, kalman": _kalman,
    "gram, triangles": _patch_gram,
    "eigh, inverse": _eigh,
    "messages": _messages,
}


def mismatch(case: Case, device: torch.device) -> str | None:
    """Return how a kernel departs from its reference on `device`, or None if it does not."""
    data = torch.randn(3, LENGTH, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        with ct.use_cpu_backend("reference"):
            expected = case(data.to(dtype))
        try:
            actual = [tensor.cpu() for tensor in case(data.to(device, dtype))]
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        except (AssertionError, RuntimeError) as error:
            return f"{dtype}: {' '.join(str(error).split())}"
    return None
