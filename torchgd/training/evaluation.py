"""A model's loss and accuracy on whole sets of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchgd.nn import LinearModel
from torchgd.training.rows import BatchLoss, TensorRows


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Train or evaluate for a while. A model in that mode already keeps its layers' own, frozen ones included."""
    before = [(layer, layer.training) for layer in model.modules()]
    if model.training != training:
        model.train(training)
    try:
        yield
    finally:
        for layer, mode in before:
            layer.training = mode


def _chunks(model: nn.Module, rows: TensorRows, batch_size: int) -> Iterator[TensorRows]:
    """Pieces small enough for a network's activations, or a linear model's scores, to fit in memory."""
    size = max(batch_size, (1 << 22) // model.out_features if isinstance(model, LinearModel) else 256)
    return (rows[start : start + size] for start in range(0, len(rows), size))


@torch.no_grad()
def loss_on(model: nn.Module, rows: TensorRows, batch_size: int, reduction: str) -> float:
    loss = BatchLoss(model, reduction, weighted=rows.weights is not None)
    with in_mode(model, training=False):
        return sum(
            float(loss(chunk)) * (len(chunk) / len(rows) if reduction == "mean" else 1)
            for chunk in _chunks(model, rows, batch_size)
        )


def has_classes(model: nn.Module, rows: TensorRows) -> bool:
    """Whether the model has an accuracy and the labels are classes."""
    return hasattr(model, "accuracy") and (not rows.y.is_floating_point() or bool((rows.y.abs() == 1).all()))


@torch.no_grad()
def accuracy_on(model: nn.Module, rows: TensorRows, batch_size: int) -> float | None:
    """None without classes."""
    if not has_classes(model, rows):
        return None
    accuracy: Any = model.accuracy
    with in_mode(model, training=False):
        chunks = _chunks(model, rows, batch_size)
        return sum(float(accuracy(chunk.X, chunk.y)) * (len(chunk) / len(rows)) for chunk in chunks)
