"""Minimise Σ cᵢ·loss(zᵢ, yᵢ) + penalty/2·‖w‖² with one of our optimizers, through `fit`.

The optimizer works on v = w·scale, for features divided by their scale. The penalty is still that of w, which makes
it a different weight decay for each feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.extmath import row_norms
from torch.optim.lr_scheduler import LambdaLR

from torchgd.formulas.losses import Loss
from torchgd.matrix.compiled import Vector
from torchgd.matrix.scaling import ColumnFacts, Scaling
from torchgd.nn import LinearModel
from torchgd.solvers.decay import new_optimizer, set_decay
from torchgd.solvers.iterating import Weights
from torchgd.training.fit import fit
from torchgd.training.rates import suggest_lr

METHODS = ("sgd", "sgdm", "adagrad")
BATCH_SIZE = 16
FEWEST_STEPS = 100  # in an epoch, where there are that many rows
UNAVERAGED_STEPS = 1000  # the way in from zero, which would weigh on the average for long
TRUSTED_ROWS = 50
FULL_RATE_STEPS = 100  # of a stream, after which SGD's rate falls


def _weighted_rows(X: Any, y: Any, weights: Vector | None) -> tuple[Any, Any, Vector | None]:
    """Without the rows of weight 0, which must have no say in the scales."""
    if weights is None or weights.all():
        return X, y, weights
    rows = np.flatnonzero(weights)
    return X[rows], y[rows], weights[rows]


@dataclass
class GradientDescent:
    """A linear model in scaled coordinates, and its optimizer.

    In its methods y holds class indices, or targets (rows, outputs), and `weights` holds each row's cᵢ or is None.

    Args:
        start: the weights to go on from, and
        seen: the total weight of the rows that they were trained on.
    """

    loss: Loss
    penalty: float
    intercept: bool
    method: str
    device: torch.device
    start: Weights
    seen: float

    def __post_init__(self) -> None:
        outputs, features = self.start[0].shape
        self._x_facts, self._y_facts = ColumnFacts(features, self.intercept), ColumnFacts(outputs, self.intercept)
        self._model: Any = None

    def weights(self) -> Weights:
        if self._model is None:
            return self.start
        v, c = (p.detach().cpu().double().numpy() * self._y_scale[:, None] for p in self._parameters())
        coefficients = np.asfortranarray(v / self._x.scale)
        return coefficients, c[:, 0] + self._y_centre - coefficients @ self._x.centre

    def _parameters(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._model.weight, self._model.bias[:, None]

    def _rescale(self, dtype: Any, history: float) -> None:
        """Move the present weights into coordinates that suit the rows so far, with a new optimizer.

        Args:
            history: about what Adagrad's sums would have reached by now.
        """
        coefficients, intercepts = self.weights()
        self._x = Scaling(self._x_facts, self.penalty / self.seen, dtype)
        self._y = Scaling(self._y_facts, 0, float) if self._y_facts.rows else None
        self._y_centre = self._y.centre if self._y else np.zeros(len(intercepts))
        self._y_scale = self._y.scale if self._y else np.ones(len(intercepts))
        shape, options = coefficients.shape[::-1], {"device": self.device, "dtype": getattr(torch, dtype.name)}
        self._model = LinearModel(self.loss, *shape, **options)
        self._model.bias.requires_grad = self.intercept
        values = coefficients * self._x.scale, (intercepts + coefficients @ self._x.centre - self._y_centre)[:, None]
        for p, value in zip(self._parameters(), values, strict=True):
            p.detach().copy_(torch.from_numpy(value / self._y_scale[:, None]))
        self._optimizer = new_optimizer(self.method, self._model.weight, self._model.bias, history)

    def _prepared(self, X: Any, y: Any, weights: Vector | None) -> tuple[Any, Any, int]:
        """The scaled data, and a batch size: small, but with as many entries as a step has weights to decay."""
        rows, features = X.shape
        regression = self.loss.margin is None and y.dtype.kind == "f"
        self._x_facts.add(X)
        if regression:
            self._y_facts.add(y)
        before, self.seen = self.seen, self.seen + (rows if weights is None else float(weights.sum()))
        entries = max(X.nnz, 1) if scipy.sparse.issparse(X) else X.size
        batch_size = min(max(BATCH_SIZE, rows * features // entries * (self.penalty > 0)), max(1, rows // FEWEST_STEPS))
        if not self._model or self._x.is_outgrown(self._x_facts) or (self._y and self._y.is_outgrown(self._y_facts)):
            self._rescale(X.dtype, history=0.3 * before / batch_size**2)
        decay = self.penalty / self.seen
        set_decay(self._optimizer, torch.from_numpy(decay / self._x.scale.astype(float) ** 2))
        return self._x(X), self._y(y) if self._y else y, batch_size

    def _steady_rate(self, X: Any, weights: Vector | None, batch_size: int) -> float:
        """A rate from the curvature: a step overshoots on neither the usual row nor the longest."""
        usual = 1 + float((self._x_facts.mean_squares(self._x.centre) / self._x.scale.astype(float) ** 2).sum())
        if self.method == "adagrad":
            return usual**-0.5
        longest = ((1 + row_norms(X, squared=True)) * (1 if weights is None else weights / weights.mean())).max()
        return min(1 / usual, batch_size / float(longest)) / (20 if self.method == "sgdm" else 2)

    def _set_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate

    def converge(
        self, X: Any, y: Any, weights: Vector | None, epochs: int, seed: int, stop: Callable[[], bool]
    ) -> Weights:
        """Average the iterates after the first few, with the rate falling as 1/√epoch, until `stop` says so."""
        X, y, weights = _weighted_rows(X, y, weights)
        X, y, batch_size = self._prepared(X, y, weights)
        model, optimizer = self._model, self._optimizer
        # Trials judge the last iterate, whose noise averaging removes: a rate below the steady one would only be slow.
        tried = suggest_lr(model, optimizer, X, y, batch_size, sample_weight=weights, seed=seed)
        self._set_rate(max(tried, self._steady_rate(X, weights, batch_size)))
        falling = None if self.method == "adagrad" else LambdaLR(optimizer, lambda epoch: (1 + epoch) ** -0.5)
        first_averaged = min(epochs, 1 + ceil(UNAVERAGED_STEPS * batch_size / X.shape[0]))
        options: dict[str, Any] = {"sample_weight": weights, "average": first_averaged, "seed": seed}
        fit(model, optimizer, X, y, epochs, batch_size, scheduler=falling, stop=lambda run: stop(), **options)
        return self.weights()

    def one_pass(self, X: Any, y: Any, weights: Vector | None, seed: int) -> None:
        """Train once on each row of a chunk, which may be too small for trials of the rate."""
        X, y, weights = _weighted_rows(X, y, weights)
        if not len(y):
            return
        X, y, batch_size = self._prepared(X, y, weights)
        falling = (batch_size / (1 + self.seen / batch_size / FULL_RATE_STEPS)) ** 0.5
        # Scales from a handful of rows are guesses, which must not undo what many more rows have taught.
        trust = min(1.0, self._x_facts.rows / min(self.seen, TRUSTED_ROWS)) ** 2
        self._set_rate(
            trust * self._steady_rate(X, weights, batch_size) * (1 if self.method == "adagrad" else min(1, falling))
        )
        fit(self._model, self._optimizer, X, y, 1, batch_size, sample_weight=weights, seed=seed)
