"""Running DeePMD-kit's own trainer on a few frames."""

import json
import os
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import lkf

MODEL = {
    "type_map": ["Cu"],
    "descriptor": {
        "type": "se_e2_a",
        "sel": [8],
        "rcut": 5.0,
        "rcut_smth": 1.0,
        "neuron": [4, 8],
        "axis_neuron": 2,
        "seed": 1,
    },
    "fitting_net": {"neuron": [10, 10], "seed": 1},
}


def write_system(folder):
    """One frame, as the trainer does not restore the order of batches."""
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("0\n" * 6)
    coord = np.random.default_rng(0).uniform(0, 4, (1, 18))
    arrays = {"coord": coord, "box": 20 * np.eye(3).reshape(1, 9), "force": np.sin(coord) / 10}
    for name, array in (arrays | {"energy": np.array([-3.0])}).items():
        np.save(folder / "set.000" / name, array)


class _OnTheCpu(torch.nn.parallel.DistributedDataParallel):
    def __init__(self, module, **_):
        super().__init__(module, find_unused_parameters=True)


def train(folder, system, steps, restart=None, *, ours=True):
    """Run `dp --pt train` in `folder`. It saves every other step."""
    from deepmd.main import main
    from deepmd.pt.train import training

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    data = {"training_data": {"systems": [str(system)], "batch_size": 1}}
    config = {
        "model": MODEL,
        "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-4, "decay_steps": 1},
        "loss": {"type": "ener"},
        "optimizer": {"type": "LKF", "kf_blocksize": 100},
        "training": data | {"numb_steps": steps, "save_freq": 2, "seed": 1},
    }
    name = f"input{dist.get_rank() if dist.is_initialized() else ''}.json"
    (folder / name).write_text(json.dumps(config))
    if ours:
        lkf.use_in_deepmd()
    # With several ranks, the trainer takes a GPU for granted, and ends the group.
    with (
        mock.patch.object(torch.cuda, "set_device"),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.object(training, "DDP", _OnTheCpu),
    ):
        restarting = ["--restart", str(restart)] if restart else []
        main(["--pt", "train", name, "--skip-neighbor-stat", *restarting])


def train_and_restart(folder, system):
    """A restart repeats the step that was saved, so both runs take nine."""
    train(folder / "whole", system, 9)
    if dist.is_initialized():
        dist.barrier()
    train(folder / "resumed", system, 8, folder / "whole/model.ckpt-4.pt")
