"""Turning a batch of residuals into one measurement."""

import itertools
import operator
import weakref

import torch

_last_missing: weakref.WeakKeyDictionary[object, list[int]] = weakref.WeakKeyDictionary()


def differentiable(prediction: torch.Tensor) -> torch.Tensor:
    if not prediction.requires_grad:
        raise ValueError("the prediction has no graph; compute it with gradients enabled")
    return prediction


def refuse_reentrant_checkpoints(prediction: torch.Tensor) -> None:
    """The weights inside one are not in the graph, and would silently get no gradient."""
    waiting, seen = [prediction.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                raise ValueError("LKF needs use_reentrant=False in activation checkpointing")
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)


def label_for(prediction: torch.Tensor, label: torch.Tensor, name: str) -> torch.Tensor:
    """Return a label in its prediction's shape. It is never broadcast."""
    # One may merge neighbouring dimensions of the other, as DeePMD-kit's forces do.
    theirs, ours = ({1, *itertools.accumulate(t.shape, operator.mul)} for t in (label, prediction))
    agrees = (
        label.shape[:1] == prediction.shape[:1] and (theirs <= ours or ours <= theirs)
    ) or label.squeeze().shape == prediction.squeeze().shape
    if not agrees or label.numel() != prediction.numel() or not label.numel():
        raise ValueError(
            f"{name} has the shape {list(label.shape)} and the prediction "
            f"{list(prediction.shape)}; they must hold the same entries, and at least one"
        )
    return label.detach().reshape(prediction.shape).to(prediction.device)


def backward(
    optimizer: torch.optim.Optimizer,
    outputs: torch.Tensor,
    residual: torch.Tensor,
    weight: float | torch.Tensor = 1,
) -> torch.Tensor:
    """Set the gradients to those of sum(weight * sign(residual) * outputs). Return sum(|residual|).

    A residual of zero counts as positive.
    """
    trainable = [p for p in optimizer.param_groups[0]["params"] if p.requires_grad]
    for parameter in trainable:
        parameter.grad = None
    signs = (residual < 0).to(outputs.dtype).mul_(-2).add_(1).mul_(weight)
    differentiable(outputs).backward(signs, inputs=trainable)
    # Forces never depend on the last bias, so the graph is searched only when these change.
    missing = [number for number, p in enumerate(trainable) if p.grad is None]
    if missing and missing != _last_missing.get(optimizer):
        refuse_reentrant_checkpoints(outputs)
        _last_missing[optimizer] = missing
    return torch.linalg.vector_norm(residual, 1, dtype=torch.float64)  # type: ignore[no-any-return]
