"""Any permutation or slice of a tensor is read and written in its logical order."""

import random

import pytest
import torch

import cuda_tools as ct
from support.data import assert_same

COPY = ct.RuleSettings(ct.rules.Descent(), lr=-1, overwrite=True, stochastic_rounding=False)


def assert_copies_both_ways(memory, view_of):
    view, counter = view_of(memory), memory.new_zeros((), dtype=torch.int64)
    read, new = memory.new_empty(view.shape), torch.randn(view.shape).to(memory)
    expected, old = memory.clone(), view.clone()
    view_of(expected).copy_(new)
    for target, source in (read, view), (view, new):
        ct.rule_step([(COPY, [(target, source, {"step": 0}, 0)])], counter)
    assert_same(read, old)
    assert_same(memory, expected)


@pytest.mark.parametrize(
    "shape", [(5, 64, 3, 3), (3, 515, 3, 3), (40, 3, 7, 7), (2, 37, 16, 16), (70, 9, 1, 3)]
)
def test_channels_last_filters(device, dtype, shape):
    outputs, channels, *area = shape
    memory = torch.randn(outputs, *area, channels).to(device, dtype)
    assert_copies_both_ways(memory, lambda x: x.permute(0, 3, 1, 2))


@pytest.mark.parametrize("seed", range(20))
def test_random_views(device, dtype, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 8, 9, 21]) for _ in range(draw.randint(2, 4))]
    cuts = [slice(draw.randrange(min(n, 2)), None, draw.choice([1, 1, 1, 2])) for n in shape]
    order = draw.sample(range(len(shape)), len(shape))
    memory = torch.randn(shape).to(device, dtype)
    assert_copies_both_ways(memory, lambda x: x[tuple(cuts)].permute(order))
