"""Real models' tensor shapes, with fresh random gradients for every step."""

import random
from collections.abc import Callable

import torch

from benchmarks.harness import Contender

Shapes = list[tuple[int, ...]]


def _gpt2(layers: int, width: int = 768) -> Shapes:
    norm = [(width,), (width,)]
    layer = _layers((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    return [(50257, width), (1024, width), *(2 * norm + layer) * layers, *norm]


def _llama(layers: int, width: int, hidden: int, key_width: int, vocabulary: int) -> Shapes:
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,)]


def _vit(layers: int = 12, width: int = 768) -> Shapes:
    patches = [(width, 3, 16, 16), (width,), (1, 1, width), (1, 197, width)]
    return [*patches, *_gpt2(layers, width)[2:], (1000, width), (1000,)]


def _resnet(convolutions: Shapes, features: int) -> Shapes:
    with_norms = (s for c in [(64, 3, 7, 7), *convolutions] for s in (c, c[:1], c[:1]))
    return [*with_norms, (1000, features), (1000,)]


def _resnet18() -> Shapes:
    convolutions = [(64, 64, 3, 3)] * 4
    for width in 128, 256, 512:
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1)]
        convolutions += [(width, width, 3, 3)] * 3
    return _resnet(convolutions, 512)


def _resnet50() -> Shapes:
    convolutions, inputs = [], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        convolutions.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    return _resnet(convolutions, 2048)


def _layers(*products: tuple[int, int]) -> Shapes:
    return [shape for product in products for shape in (product, product[1:])]


SHAPES: dict[str, Shapes] = {
    "distilgpt2": _gpt2(6),
    "gpt2": _gpt2(12),
    "llama-1b": _llama(16, 2048, 8192, 512, 128256),
    "llama-135m": _llama(30, 576, 1536, 192, 49152),
    "llama-layers": _llama(2, 576, 1536, 192, 0)[1:],
    "vit-base": _vit(),
    "resnet18": _resnet18(),
    "resnet18-channels-last": _resnet18(),
    "resnet50": _resnet50(),
    "resnet50-channels-last": _resnet50(),
    "mlp-2m": [(511, 512), (511,)] * 8,
    "mlp-20m": [(511, 512), (511,)] * 80,
    "potential": _layers((1, 25), (25, 25), (25, 25), (400, 50), (50, 50), (50, 50), (50, 1)),
    "small-potential": _layers((12, 24), (24, 24), (24, 1)),
    "2048x2048": [(2048, 2048)],
    "tiny-tensors": [(100 + n,) for n in range(1000)],
    "tiny-matrices": [(64 + n % 32, 96) for n in range(200)],
    "one-odd-tensor": [(9973, 10007)],
    "small-odd-tensor": [(1999, 2003)],
}

# Each changes normal gradients, given as rows of 256, in place.
GRADIENTS: dict[str, Callable[[torch.Tensor], object]] = {
    "normal": lambda rows: None,
    "loud": lambda rows: rows[:, :5].mul_(100),  # always the same 2% of the elements
    "heavy-tailed": lambda rows: rows.mul_(torch.empty_like(rows).log_normal_(0, 2)),
    "mostly zero": lambda rows: rows.mul_(torch.rand_like(rows[:, :1]) < 0.01),
    # From 1e-15 to below float32's least subnormal, so that states hold such numbers too.
    "vanishing": lambda rows: rows.mul_(10 ** torch.empty_like(rows[:, :1]).uniform_(-44, -13)),
}


def random_gradients(length: int, kind: str, device: torch.device) -> torch.Tensor:
    values = torch.randn(length, device=device).mul_(0.01)
    GRADIENTS[kind](values.unfold(0, 256, 256))
    return values


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, gradients: list[torch.Tensor], *weights: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: object, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(gradient.detach() for gradient in ctx.gradients)  # taken without a copy


def hand_over(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> torch.Tensor:
    """Return a loss whose backward pass only gives each weight its ready gradient."""
    return _Given.apply(gradients, *weights)


class Weights(torch.nn.Module):
    """A model whose input is its gradients."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(weights)

    def forward(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        return hand_over(list(self.weights), gradients)


def _bytes_in(value: object) -> int:
    """Add up the tensors in a state. Peers keep some inside objects and tensor subclasses."""
    if type(value) is torch.Tensor:
        return value.nbytes
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(_bytes_in, inside.values()))


class Model:
    """Parameters that all contenders share. Gradients are random windows of one random pool."""

    _SLACK = 1 << 20

    def __init__(
        self, name: str, dtype: torch.dtype, device: torch.device, gradients: str = "normal"
    ) -> None:
        weights = [0.02 * torch.randn(shape, dtype=dtype, device=device) for shape in SHAPES[name]]
        if name.endswith("channels-last"):
            weights = [
                w.to(memory_format=torch.channels_last) if w.ndim == 4 else w for w in weights
            ]
        self.parameters = [torch.nn.Parameter(weight) for weight in weights]
        self.elements = sum(weight.numel() for weight in weights)
        self._pool = random_gradients(self.elements + self._SLACK, gradients, device).to(dtype)
        self._random = random.Random(0)

    def refresh(self) -> None:
        start = self._random.randrange(self._SLACK)
        for parameter in self.parameters:
            # As aligned as the allocator's own tensors.
            parameter.grad = self._pool.as_strided(
                parameter.shape, parameter.stride(), start & -256
            )
            start += parameter.numel()

    def contender(
        self, name: str, make: Callable[..., torch.optim.Optimizer], traffic: float | None = None
    ) -> Contender:
        optimizer = make(self.parameters)
        return Contender(name, optimizer.step, traffic, lambda: _bytes_in(optimizer.state))
