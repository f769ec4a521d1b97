"""Checkpoints of every released format load, and go on as they did then."""

from pathlib import Path

import pytest
import torch

from support import hook_cases, releases
from support.ranks import run_ranks

FOLDER = Path(__file__).parent / "checkpoints"
FILES = sorted(FOLDER.glob("format-*.pt"))


@pytest.mark.parametrize("name", releases.RUNS)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_checkpoint_goes_on(path, name):
    saved = torch.load(path, weights_only=True)[name]
    with releases.one_rank():
        run = releases.Run(releases.RUNS[name])
        run.model.load_state_dict(saved["weights"])
        for each, state in zip(run.held, saved["states"], strict=True):
            each.load_state_dict(state)
        # The model's own arithmetic differs between processors.
        torch.testing.assert_close(
            run.train(releases.CONTINUED), saved["continued"], rtol=0, atol=1e-5
        )


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("*-two-ranks")), ids=lambda path: path.name)
def test_released_checkpoints_of_two_ranks_go_on(tmp_path, folder):
    run_ranks(2, tmp_path, hook_cases.released_checkpoints_go_on, folder)
