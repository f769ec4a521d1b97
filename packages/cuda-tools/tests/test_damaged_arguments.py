"""A call with one randomly damaged argument raises and changes nothing, or else stays in bounds.

`./run sanitize` checks the bounds.
"""

import copy
import inspect
import random

import pytest
import torch

import cuda_tools as ct
from cuda_tools import selfcheck
from support.damage import damaged, tensors_in
from support.data import assert_same

OTHER_REFUSALS = {ct.eigh: [torch.linalg.LinAlgError]}


def calls_of(case, device):
    """Return the last call that a case makes of each public function."""
    calls = {}

    def recording(function):
        def call(*args, **keywords):
            calls[function] = copy.deepcopy((args, keywords))
            return function(*args, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, function in inspect.getmembers(ct, inspect.isfunction):
            if name not in ("allocate_state", "rule_state_specs", "triangle_length"):
                patch.setattr(ct, name, recording(function))
        case(torch.randn(3, selfcheck.LENGTH, device=device))
    return calls


def values_in(arguments):
    return [t for t in tensors_in(arguments) if not (t.is_meta or t.is_sparse)]


@pytest.mark.filterwarnings("ignore::cuda_tools.FallbackWarning")
@pytest.mark.parametrize("case", selfcheck.CASES)
def test_random_damage(real_device, case):
    draw, refused = random.Random(case), 0
    for function, good in calls_of(selfcheck.CASES[case], real_device).items():
        for _ in range(40):
            args = keywords = before = None
            try:
                (args, keywords), what = damaged(copy.deepcopy(good), draw, keep_types=True)
                print(function.__name__, what)
                before = copy.deepcopy(values_in((args, keywords)))
                function(*args, **keywords)
            except (ValueError, TypeError, LookupError, *OTHER_REFUSALS.get(function, ())):
                refused += 1
                assert_same(values_in((args, keywords)), before or [])
    assert refused
