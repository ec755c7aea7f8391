"""A fit whose gradient has a closed form: a chain of linear layers, with a loss that has a formula."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.operands import Batches
from torchgd.formulas.activations import Activation
from torchgd.formulas.losses import Loss
from torchgd.nn.base import ScoringModel
from torchgd.training.chains import Chain, read_chain
from torchgd.training.criterion import Criterion, overridden
from torchgd.training.rows import TensorRows
from torchgd.training.torch_losses import Labelled, TorchLoss, read_loss


class Recognised(NamedTuple):
    """A model and its loss as they are at one moment. Two of these are equal if the same closed form serves both."""

    chain: Chain
    loss: Loss | TorchLoss


class WeightedMean(NamedTuple):
    """With weights on classes, or rows that are ignored, torch divides a batch's loss by the sum of its rows' counts.

    The engines divide by the number of rows. So before each epoch, the ratio of the two goes into the rows' weights.

    Attributes:
        factors: on each row's loss, before any division.
    """

    factors: NDArray[np.float64]
    counts: NDArray[np.float64]

    def set_weights(self, weights: Tensor, steps: Batches) -> None:
        """For consecutive steps that take no row twice."""
        steps = steps.trimmed()
        first = steps.starts[0]
        last = steps.starts[-1] + steps.sizes[-1]
        rows = np.arange(first, last) if steps.order is None else steps.order.cpu().numpy()
        divisors = np.add.reduceat(self.counts[rows], steps.starts - first)
        ratios = steps.sizes / np.where(divisors == 0, 1, divisors)
        shares = torch.from_numpy(self.factors[rows] * np.repeat(ratios, steps.sizes))
        weights[torch.from_numpy(rows).to(weights.device)] = shares.to(weights.dtype).to(weights.device)


class ClosedForm(NamedTuple):
    """A fit as the fused and eager engines see it.

    Attributes:
        parameters: each layer's weight and then its bias. A missing bias is a frozen tensor of zeros.
        hidden: the width and the activation of each layer but the last.
        loss: of the last layer's scores.
        outputs: the last layer's width.
        rows: with X as a matrix, y as class indices or targets, and weights that make the two losses equal.
        weighted_mean: if there is one, the rows' weights change between runs of steps, and must not be copied.
    """

    parameters: tuple[Tensor, ...]
    hidden: tuple[tuple[int, Activation], ...]
    loss: Loss
    outputs: int
    rows: TensorRows
    weighted_mean: WeightedMean | None = None

    @property
    def activations(self) -> list[Activation]:
        return [activation for _, activation in self.hidden]

    def runs(self, steps: Batches) -> Iterator[Batches]:
        """The steps, in as few runs as may be. The rows' weights are right for each run until the next is asked for."""
        if not self.weighted_mean:
            yield steps
            return
        assert self.rows.weights is not None
        epoch_ends = np.flatnonzero(np.cumsum(steps.sizes)[:-1] % len(self.rows) == 0) + 1
        for first, last in zip([0, *epoch_ends], [*epoch_ends, len(steps.sizes)], strict=True):
            run = steps.part(first, last)
            self.weighted_mean.set_weights(self.rows.weights, run)
            yield run


def recognise(criterion: Criterion, rows: TensorRows) -> Recognised | str:
    """The model and the loss for rows like these, or why their closed-form gradient might not be autograd's."""
    model = criterion.model
    chain = read_chain(model, tuple(rows.X.shape[1:]))
    if isinstance(chain, str):
        return chain
    if criterion.function:
        loss = read_loss(criterion.function, chain)
        return loss if isinstance(loss, str) else Recognised(chain, loss)
    if not isinstance(model, ScoringModel):
        return f"{type(model).__name__}.loss cannot be read; pass one of torch's losses as loss="
    if chain.log_softmax or chain.output_shape != (model.out_features,):
        return "the model's last layer has been changed"
    return overridden(model, ScoringModel, ("loss", "loss_of")) or Recognised(chain, model.objective)


def _labelled(recognised: Recognised, criterion: Criterion, y: Tensor) -> Labelled | str:
    chain, loss = recognised
    if isinstance(loss, TorchLoss):
        return loss.labelled(criterion.targets(y, chain.output_shape, chain.layers[0].weight.dtype), chain)
    assert isinstance(criterion.model, ScoringModel)
    return Labelled(loss, criterion.model.labels(y, len(y)))


def closed_form(recognised: Recognised, criterion: Criterion, rows: TensorRows) -> ClosedForm | str:
    """The fit on these rows in closed form, or why they allow none."""
    chain = recognised.chain
    if rows.X.dtype != chain.layers[0].weight.dtype:
        return f"X holds {rows.X.dtype}, which the model's weights do not"
    labelled = _labelled(recognised, criterion, rows.y)
    if isinstance(labelled, str):
        return labelled
    X = rows.X if rows.X.dim() == 2 else rows.X.reshape(len(rows), -1)
    weights, weighted_mean = _row_weights(labelled, rows, criterion.mean)

    parameters: list[Tensor] = []
    for layer in chain.layers:
        parameters += layer.weight, layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    *widths, outputs = (len(layer.weight) for layer in chain.layers)
    hidden = tuple(zip(widths, chain.activations, strict=True))
    own_rows = TensorRows(X, labelled.y, weights, rows.memo)
    return ClosedForm(tuple(parameters), hidden, labelled.loss, outputs, own_rows, weighted_mean)


def _row_weights(labelled: Labelled, rows: TensorRows, mean: bool) -> tuple[Tensor | None, WeightedMean | None]:
    """The user's weights, times the factors that turn the formula's sum, or its mean over rows, into torch's loss."""
    factors = labelled.factors
    counts = labelled.counts if mean else 1
    if not isinstance(counts, Tensor):
        factors = factors / counts
    if not isinstance(factors, Tensor):
        if factors == 1:
            return rows.weights, None
        factors = torch.full((len(rows),), factors, dtype=rows.X.dtype, device=rows.X.device)
    if rows.weights is not None:
        factors = factors * rows.weights
    if isinstance(counts, Tensor):
        return factors.clone(), WeightedMean(factors.cpu().double().numpy(), counts.cpu().double().numpy())
    return factors, None


def form_of(criterion: Criterion, rows: TensorRows) -> ClosedForm | str:
    """`recognise` and then `closed_form`, for rows that come only once."""
    recognised = recognise(criterion, rows)
    return recognised if isinstance(recognised, str) else closed_form(recognised, criterion, rows)
