"""Checkpoints of every released format load, and go on as they did then."""

from pathlib import Path

import pytest
import torch

from support import releases

FILES = sorted((Path(__file__).parent / "checkpoints").glob("format-*.pt"))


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
