"""Whole networks, for methods that watch the forward and backward passes."""

import torch
from torch import nn


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, self.stride), nn.ReLU(), _convolution(outputs, outputs)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        if self.stride > 1:
            x = nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))
        return (x + y).relu()


def resnet20() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Return the model, a batch of 64 and its labels."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(_Residual, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(_convolution(3, 16), nn.ReLU(), *blocks, *head)
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


def small_batch_resnet20() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    model, x, labels = resnet20()
    return model, x[:8], labels[:8]


def wide_cnn() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    stem = nn.Conv2d(3, 48, 7, 4, 3), nn.ReLU(), nn.Conv2d(48, 130, 5, 2, 2), nn.ReLU()
    head = nn.Conv2d(130, 500, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(500, 10)
    model = nn.Sequential(*stem, _Residual(130, 130), *head)
    return model, torch.randn(16, 3, 96, 96), torch.randint(10, (16,))


def mlp(width: int, depth: int, batch: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    layers = (part for _ in range(depth) for part in (nn.Tanh(), nn.Linear(width, width)))
    return nn.Sequential(*layers), torch.randn(batch, width), torch.randint(width, (batch,))


class _Block(nn.Module):
    """Plain linear layers, as the other packages cannot watch `nn.MultiheadAttention`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        heads = (
            layer(normed).unflatten(2, (4, -1)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )
        return x + self.mlp(x)


def transformer() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Return two blocks of width 256, 2048 embedded tokens and their labels."""
    model = nn.Sequential(_Block(256), _Block(256), nn.Linear(256, 256), nn.Flatten(0, 1))
    return model, torch.randn(16, 128, 256), torch.randint(256, (2048,))
