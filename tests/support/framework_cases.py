"""A stop and a resume in each trainer, in one process or on each rank."""

import os
from functools import partial

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers

import comm_compressors as cc
from micro_adam import AdamW8bit
from support.data import assert_same
from support.distributed_cases import assert_same_on_all_ranks
from support.optimizers import OPTIMIZERS, loss_of, make_model

MAKERS = {
    name: OPTIMIZERS[name] for name in ("MicroAdam", "AdamW8bit", "GaLoreAdamW", "SparseMFAC")
} | {
    "EFSignSGD": partial(cc.EFSignSGD, lr=0.01, momentum=0.5),
    "Choco": lambda weights: cc.Choco(AdamW8bit(weights), compressor=cc.Sign(), topology="ring"),
}


def in_transformers_trainer(make, folder):
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]

    def trained(resume_from=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=8, n_embd=48, n_layer=1, n_head=2
        )
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=6,
            save_steps=3,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            ddp_backend="gloo" if dist.is_initialized() else None,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(make(model.parameters()), None)
        )
        trainer.train(resume_from)
        return model.state_dict()

    whole = trained()
    assert_same(trained(str(folder / "checkpoint-3")), whole)
    return whole


def in_accelerate(make, folder):
    def trained(steps):
        accelerator, model = accelerate.Accelerator(cpu=True), make_model()
        model, optimizer = accelerator.prepare(model, make(model.parameters()))
        if steps.start:
            accelerator.load_state(folder)
        for step in steps:
            if step == 3 and not steps.start:
                accelerator.save_state(folder)
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, step + 10 * accelerator.process_index))
            optimizer.step()
        return model.state_dict()

    whole = trained(range(6))
    assert_same(trained(range(3, 6)), whole)
    return whole


def in_lightning(make, folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return loss_of(self.model, self.global_step + 10 * self.global_rank)

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    ranks = dist.get_world_size() if dist.is_initialized() else 1

    def trained(epochs, resume_from=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        module, trainer = (
            Module(),
            lightning.Trainer(accelerator="cpu", devices=ranks, max_epochs=epochs, **quiet),
        )
        trainer.fit(module, torch.utils.data.DataLoader(range(3)), ckpt_path=resume_from)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
        return module.state_dict()

    trained(1)
    assert_same(trained(3, folder / "1.ckpt"), whole := trained(3))
    return whole


TRAINERS = in_transformers_trainer, in_accelerate, in_lightning


def under_each_trainers_ddp(folder):
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    for trainer in TRAINERS:
        for name in sorted(MAKERS.keys() & OPTIMIZERS.keys()):
            assert_same_on_all_ranks(trainer(MAKERS[name], folder / trainer.__name__ / name))
