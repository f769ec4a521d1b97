"""Train a small transformer on the bytes of Python's reference manual, with each optimizer."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from training import Run, held_out_loss, reference_manual, train

from micro_adam import AdamW8bit, GaLoreAdamW8bit, MicroAdam, galore_groups

CONTEXT, WIDTH, BATCH = 64, 128, 16
OPTIMIZERS = {
    "AdamW (fused)": lambda m: torch.optim.AdamW(m.parameters(), 2e-3, weight_decay=0, fused=True),
    "MicroAdam": lambda m: MicroAdam(m.parameters(), 2e-3),
    "AdamW8bit": lambda m: AdamW8bit(m.parameters(), 2e-3, weight_decay=0),
    "GaLoreAdamW8bit": lambda m: GaLoreAdamW8bit(
        galore_groups(m, rank=32, update_proj_gap=50, scale=1), 5e-3, weight_decay=0
    ),
}


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.02)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each byte from those before it."""
        x = self.embedding(windows[:, :-1]) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def plot(runs: dict[str, Run], parameters: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss (20-step mean)"})
    for name, run in runs.items():
        smooth = [chunk.mean().item() for chunk in torch.tensor(run.losses).split(20)]
        label = f"{name}: {run.state_bytes / parameters:.2f} bytes of state per parameter"
        axes.plot(range(10, 20 * len(smooth), 20), smooth, label=label)
    axes.set_title(f"A {parameters / 1e6:.1f}M-parameter transformer, from scratch")
    axes.legend()
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--picture", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    texts = reference_manual()
    tokens, held_out = (torch.tensor(list(text.encode()), device=args.device) for text in texts)
    runs, lines = {}, []
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(0)
        model = Transformer().to(args.device)
        run = train(name, model, make(model), tokens, args.steps, (BATCH, CONTEXT + 1))
        runs[name] = run
        loss = held_out_loss(model, held_out, CONTEXT + 1)
        lines.append(
            f"{name:18}{loss:14.3f}{run.step_seconds * 1e3:21.2f}{run.state_bytes / 1e6:12.2f}"
        )
    print(f"\n{'':18}{'held-out loss':>14}{'optimizer step (ms)':>21}{'state (MB)':>12}")
    print(*lines, sep="\n")
    plot(runs, sum(parameter.numel() for parameter in model.parameters()), args.picture)
    print(f"\nThe loss curves are in {args.picture}")


if __name__ == "__main__":
    main()
