"""Stopping and resuming in the trainers that people use, and with packages combined."""

from functools import partial

import accelerate
import lightning
import pytest
import torch
import transformers

import comm_compressors as cc
from micro_adam import AdamW8bit
from support import combination_cases
from support.data import assert_same, through_a_file
from support.optimizers import OPTIMIZERS, loss_of, make_model, train
from support.ranks import run_ranks

MAKERS = {
    name: OPTIMIZERS[name] for name in ("MicroAdam", "AdamW8bit", "GaLoreAdamW", "SparseMFAC")
} | {
    "EFSignSGD": partial(cc.EFSignSGD, lr=0.01, momentum=0.5),
    "Choco": lambda weights: cc.Choco(AdamW8bit(weights), compressor=cc.Sign(), topology="ring"),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def test_transformers_trainer(make, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]

    def trained(resume_from=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=8, n_embd=48, n_layer=1, n_head=2
        )
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(make(model.parameters()), None)
        )
        trainer.train(resume_from)
        return model.state_dict()

    whole = trained()
    assert_same(trained(str(tmp_path / "checkpoint-3")), whole)


def test_accelerate(make, tmp_path):
    def trained(steps):
        accelerator, model = accelerate.Accelerator(cpu=True), make_model()
        model, optimizer = accelerator.prepare(model, make(model.parameters()))
        if steps.start:
            accelerator.load_state(tmp_path)
        for step in steps:
            if step == 3 and not steps.start:
                accelerator.save_state(tmp_path)
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, step))
            optimizer.step()
        return model.state_dict()

    whole = trained(range(6))
    assert_same(trained(range(3, 6)), whole)


def test_lightning(make, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return loss_of(self.model, self.global_step)

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def trained(epochs, resume_from=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        module, trainer = Module(), lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(range(3)), ckpt_path=resume_from)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    trained(1)
    assert_same(trained(3, tmp_path / "1.ckpt"), trained(3))


def test_a_compiled_model(make):
    def job():
        model = torch.compile(make_model())
        return model, make(model.parameters())

    whole, resumed = job(), job()
    train(*whole, range(3))
    for theirs, ours in zip(whole, resumed, strict=True):
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert train(*whole, range(3, 6)) == train(*resumed, range(3, 6))
    assert_same(resumed[0].state_dict(), whole[0].state_dict())


def test_packages_combined_on_two_ranks(tmp_path):
    run_ranks(2, tmp_path, combination_cases.they_train_and_resume_exactly)
