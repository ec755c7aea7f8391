"""What torchgd's models have in common: they give each row scores, and carry a loss of those."""

import torch
from torch import Tensor, nn

from torchgd.formulas import losses
from torchgd.formulas.operations import evaluate
from torchgd.nn.inputs import Data, as_labels, targets_of


def total(values: Tensor) -> Tensor:
    """The sum, accumulated in float64 on every device that has it."""
    return values.sum(dtype=torch.float32 if values.is_mps else torch.float64)


def check_reduction(reduction: str, allowed: tuple[str, ...] = ("mean", "sum")) -> None:
    if reduction not in allowed:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, allowed))}, not {reduction!r}.")


def _finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        row = int(scores.isfinite().all(1).int().argmin())
        raise ValueError(f"Row {row} has no finite score: X or the weights hold NaN or infinity, or overflow.")
    return scores


def softmax_loss(outputs: int) -> losses.Loss:
    """One output stands for two classes, and softmax is then the logistic loss."""
    return losses.SOFTMAX if outputs > 1 else losses.LOGISTIC


def class_probabilities(scores: Tensor) -> Tensor:
    """Under `softmax_loss`, as (rows, classes)."""
    scores = _finite(scores)
    if scores.shape[1] == 1:
        scores = nn.functional.pad(scores, (1, 0))  # the first class's score is 0
    return losses.probabilities(scores)


class ScoringModel(nn.Module):
    """A module that gives scores of shape (rows, out_features), with the `Loss` of them that it is trained on.

    In every method, X is a tensor or an array of shape (rows, in_features), dense or sparse. Integer y holds
    classes: indices for several outputs, and 0 and 1 or −1 and 1 for one. Floating y holds targets, used as given.
    """

    objective: losses.Loss
    in_features: int
    out_features: int

    @property
    def first_weight(self) -> Tensor:
        """The weight that multiplies the rows. X and y take its dtype and device."""
        raise NotImplementedError

    def labels(self, y: Data, rows: int) -> Tensor:
        """y, checked, as class indices (rows,) or targets (rows, out_features)."""
        labels = as_labels(y, rows, self.out_features, self.first_weight, signs_only=self.objective.takes_classes)
        if self.objective.tied and labels.is_floating_point() and ((labels > 0).sum(1) != 1).any():
            raise ValueError(f"The {self.objective.name} loss needs exactly one class, a target of +1, in each row.")
        return labels

    def _targets(self, y: Data, rows: int) -> Tensor:
        return targets_of(self.labels(y, rows), self.out_features, self.first_weight.dtype)

    def _classes_of(self, scores: Tensor) -> Tensor:
        if self.out_features > 1:
            return _finite(scores).argmax(1)
        return torch.where(_finite(scores)[:, 0] >= 0, 1, -1)

    @torch.no_grad()
    def predict(self, X: Data) -> Tensor:
        """Each row's class: the output with the largest score, or for one output +1 where z ≥ 0 and −1 elsewhere."""
        return self._classes_of(self(X))

    def accuracy(self, X: Data, y: Data) -> float:
        """The share of rows that `predict` gets right. Floating y must hold ±1."""
        return self._share_right(self.predict(X), y)

    def accuracy_of(self, scores: Tensor, y: Data) -> float:
        """`accuracy`, from scores that are at hand."""
        return self._share_right(self._classes_of(scores), y)

    def _share_right(self, predicted: Tensor, y: Data) -> float:
        labels = as_labels(y, len(predicted), self.out_features, self.first_weight, signs_only=True)
        if self.out_features == 1:
            right = predicted == labels[:, 0]
        elif labels.is_floating_point():
            right = labels.gather(1, predicted[:, None]) > 0
        else:
            right = predicted == labels
        return int(right.sum()) / len(right)

    def loss(self, X: Data, y: Data, reduction: str = "mean") -> Tensor:
        """The loss summed over outputs, then over rows averaged ("mean"), summed ("sum") or left apart ("none")."""
        return self.loss_of(self(X), y, reduction)

    def loss_of(self, scores: Tensor, y: Data, reduction: str = "mean") -> Tensor:
        """`loss`, from scores that are at hand."""
        check_reduction(reduction, ("mean", "sum", "none"))
        values = evaluate(self.objective.value, scores, self._targets(y, len(scores)))
        if reduction == "none":
            return values.sum(1)
        divisor = len(scores) if reduction == "mean" else 1
        return (total(values) / divisor).to(scores.dtype)
