"""Runs that are too long or too large for every change: `./run test -m long`."""

import gc
import sys

import psutil
import pytest
import torch

import cuda_tools as ct
import micro_adam
from support import releases
from support.data import assert_same, distance

pytestmark = pytest.mark.long


def held():
    gc.collect()
    return psutil.Process().memory_info().rss, sys.getallocatedblocks()


@pytest.mark.parametrize("name", releases.RUNS)
def test_memory_does_not_grow_in_10000_steps(name):
    with releases.one_rank():
        run, batches = releases.Run(releases.RUNS[name]), torch.randn(50, 5, 7)
        marks = []
        for steps in 1000, 10000:
            for step in range(steps):
                run.step(batches[step % 50])
            marks.append(held())
    (resident, objects), (later_resident, later_objects) = marks
    assert later_resident - resident < 500_000  # the least tensor left by each step would be more
    assert later_objects - objects < 1000
    assert all(weight.isfinite().all() for weight in run.model.parameters())


HEAD, TAIL = 1 << 31, 3 * 4096 + 77


@pytest.fixture
def huge(real_device):
    """Zeros, and then normal numbers where positions no longer fit in an int32."""
    x = torch.zeros(HEAD + TAIL, dtype=torch.bfloat16, device=real_device)
    x[HEAD:].normal_()
    return x


def assert_only_the_tail_is(actual, expected):
    assert_same(actual[HEAD:], expected)
    assert not any(part.any() for part in actual[:HEAD].split(1 << 26))


@pytest.mark.parametrize("make", [micro_adam.MicroAdam, micro_adam.AdamW8bit, micro_adam.Lion8bit])
def test_a_step_past_2_to_the_31(huge, make):
    weights = []
    for gradient in huge, huge[HEAD:]:
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        weight.grad = gradient
        optimizer = make([weight], stochastic_rounding=False)
        optimizer.step()
        first = weight.detach()[-TAIL:].clone()
        optimizer.step()
        weights.append((first, weight.detach()))
    (first, second), (small_first, small_second) = weights
    assert_same(first, small_first)
    assert distance(second[HEAD:], small_second) < 0.02  # 8-bit codes round by their position
    assert_only_the_tail_is(second, second[HEAD:])


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda x: ct.decode4(ct.encode4(x), x.dtype),
        lambda x: ct.decode8(ct.encode8(x.sign()), x.dtype),
        lambda x: ct.scatter_rows(ct.gather_rows(x, ct.block_topk(x, 0.01)), torch.zeros_like(x)),
    ],
    ids=["4-bit", "8-bit", "rows"],
)
def test_a_code_past_2_to_the_31(huge, round_trip):
    assert_only_the_tail_is(round_trip(huge), round_trip(huge[HEAD:]))


def test_a_message_past_2_to_the_31_is_refused():
    source, flag = torch.empty(HEAD + TAIL), torch.zeros((), dtype=torch.int32)
    job = ct.Slot(ct.Codec.TOP_K, 1), source, None, None
    with pytest.raises(ValueError, match="elements"):
        ct.encode_messages([job], torch.zeros(8, dtype=torch.uint8), 0, flag)
