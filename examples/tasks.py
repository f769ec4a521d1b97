"""Two small, real tasks: predicting the bytes of a manual, and reading handwritten digits."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from sklearn.datasets import load_digits
from torch import nn
from training import held_out_loss, random_windows, reference_manual


@dataclasses.dataclass
class Task:
    """A model's `forward` takes a batch and returns its loss."""

    name: str
    model: Callable[[], nn.Module]
    batches: Callable[[], Iterator[torch.Tensor]]
    held_out_loss: Callable[[nn.Module], float]
    steps: int


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each byte from those before it."""
        x = self.embedding(windows[:, :-1]) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def text(layers: int, width: int, context: int, steps: int, device: str = "cpu") -> Task:
    tokens, held_out = (torch.tensor(list(t.encode()), device=device) for t in reference_manual())
    return Task(
        "Transformer on text",
        lambda: Transformer(layers, width, context).to(device),
        lambda: random_windows(tokens, 16, context + 1),
        lambda model: held_out_loss(model, held_out, context + 1),
        steps,
    )


class DigitReader(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
            *(nn.Flatten(), nn.Linear(128, 10)),
        )

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Each row is 64 pixels and a label. Smoothing keeps a memorised set from looking good."""
        return nn.functional.cross_entropy(
            self._logits(rows), rows[:, -1].long(), label_smoothing=0.05
        )

    def accuracy(self, rows: torch.Tensor) -> float:
        return self._logits(rows).argmax(1).eq(rows[:, -1]).float().mean().item()

    def _logits(self, rows: torch.Tensor) -> torch.Tensor:
        return super().forward(rows[:, :-1].view(-1, 1, 8, 8) / 4 - 1)


def digit_rows() -> tuple[torch.Tensor, torch.Tensor]:
    """Return training and held-out UCI digits (Alpaydin and Kaynak, 1998), from scikit-learn."""
    rows = torch.column_stack([*map(torch.tensor, load_digits(return_X_y=True))]).float()
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[500:], rows[:500]


def digits(steps: int) -> Task:
    training, held_out = digit_rows()
    return Task(
        "Convolutional network on digits",
        DigitReader,
        lambda: (training[i[:, 0]] for i in random_windows(torch.arange(len(training)), 32, 1)),
        lambda model: model(held_out).item(),
        steps,
    )
