"""A checkpoint with random damage is refused whole, unless it is still one that works."""

import copy
import random

import pytest
import torch

from cuda_tools import CheckpointError
from support import releases
from support.damage import damaged, places
from support.data import assert_same


def assert_same_state(actual, expected):
    for (path, ours), (same_path, theirs) in zip(places(actual), places(expected), strict=True):
        assert path == same_path
        if isinstance(ours, torch.Tensor):
            assert_same(ours, theirs)
        elif not isinstance(ours, dict | list | tuple):
            assert ours == theirs, path


def damaged_checkpoint(saved, draw):
    """What a gossip method wraps checks its own state, and PyTorch's optimizers do not."""
    if "gossip" not in saved:
        return damaged(saved, draw)
    own, description = damaged(saved["gossip"], draw)
    return saved | {"gossip": own}, description


@pytest.mark.parametrize("name", releases.RUNS)
def test_random_damage(name):
    draw, refused = random.Random(name), 0
    with releases.one_rank():
        saved = releases.recorded(releases.RUNS[name])["states"]
        run = releases.Run(releases.RUNS[name])
        run.train(range(1))
        own = copy.deepcopy([each.state_dict() for each in run.held])
        for _ in range(80):
            which = draw.randrange(len(run.held))
            state, description = damaged_checkpoint(saved[which], draw)
            print(description)
            try:
                run.held[which].load_state_dict(state)
            except CheckpointError:
                refused += 1
                assert_same_state([each.state_dict() for each in run.held], own)
                continue
            run.train(range(1))
            run = releases.Run(releases.RUNS[name])
            run.train(range(1))
    assert refused > 40
