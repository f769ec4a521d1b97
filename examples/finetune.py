"""Fine-tune a pretrained language model on Python's reference manual, at several learning rates."""

import argparse
from functools import partial

import torch
from training import held_out_loss, random_windows, reference_manual, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from micro_adam import MicroAdam

BATCH, LENGTH = 4, 128
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, weight_decay=0, fused=True),
    "MicroAdam": MicroAdam,
}


def loss_of(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16):
        return model(windows, labels=windows, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    encoded = tokenizer(list(reference_manual()), verbose=False).input_ids
    tokens, held_out = (torch.tensor(ids, device=args.device) for ids in encoded)

    def pretrained() -> torch.nn.Module:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)

    def evaluate(model: torch.nn.Module) -> float:
        return held_out_loss(partial(loss_of, model.eval()), held_out, LENGTH)

    print(f"{len(tokens)} training and {len(held_out)} held-out tokens")
    print(f"Held-out loss before fine-tuning: {evaluate(pretrained()):.3f}")
    for name in args.optimizers:
        losses = {}
        for rate in args.rates:
            model = pretrained().train()
            optimizer = OPTIMIZERS[name](model.parameters(), lr=rate)
            label = f"{name}, lr {rate:g}"
            batches = random_windows(tokens, BATCH, LENGTH)
            run = train(label, partial(loss_of, model), optimizer, batches, args.steps)
            losses[rate] = evaluate(model)
            print(f"{label}: held-out loss {losses[rate]:.3f}", flush=True)
        best = min(losses, key=losses.__getitem__)
        print(
            f"{name} at its best, lr {best:g}: held-out loss {losses[best]:.3f}, "
            f"state {run.state_bytes / 1e6:.0f} MB, optimizer step {run.step_seconds * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    main()
