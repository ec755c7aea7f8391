"""Take a streamed fit the rest of the way, by Newton's method with one pass over the shards for each step.

    minimise  mean over the rows of c·loss(w·x + b, y) + ½ Σ decayⱼ·wⱼ²,  for each output

A few epochs of descent leave it far off where features are correlated or heavy-tailed, or a class is rare. Newton's
steps care about none of that, and need only sums over the rows. The loss is the squared one or the squared hinge, whose
curvature is the same wherever it has any.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch
from scipy import sparse

from torchgd.formulas.losses import Loss
from torchgd.matrix.compiled import Vector
from torchgd.nn.inputs import as_labels, targets_of
from torchgd.training.sources import Shards

TOLERANCE = 1e-7  # the share of the objective that a further step may promise
MOST_PASSES = 100
MOST_NUMBERS = 1 << 24  # in the Hessians
ROW_WORK, PASS_WORK = 8000, 4e9  # nanoseconds, roughly: a pass must be within one of these
RIDGE = 1e-11  # on a Hessian with a unit diagonal, for directions that have no effect
BLOCK_NUMBERS = 1 << 19


def affordable(loss: Loss, rows: float, features: int, outputs: int, entries: float, dense: bool) -> bool:
    """Whether the Hessians are small and quick enough, for rows with this many entries."""
    hessians = 1 if loss.margin is None else outputs
    work = hessians * (features**2 / 16 if dense else 4 * entries**2)
    return hessians * features**2 <= MOST_NUMBERS and work <= max(ROW_WORK, PASS_WORK / rows)


class _Sums(NamedTuple):
    """For each output; the squared loss has one Hessian for them all. The bias is the last weight."""

    values: Vector
    gradients: Vector
    hessians: Vector


def _product(left: Any, right: Any) -> Vector:
    """Dense ones by torch, whose threads the formulas have woken already."""
    if not sparse.issparse(left):
        return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
    product = left @ right
    return product.toarray() if sparse.issparse(product) else product


def _newton_step(hessian: Vector, gradient: Vector) -> Vector:
    scale = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1))
    scaled = hessian / scale / scale[:, None]
    np.fill_diagonal(scaled, 1 + RIDGE)
    return -scipy.linalg.cho_solve(scipy.linalg.cho_factor(scaled.T, overwrite_a=True), gradient / scale) / scale


@dataclass
class Finishing:
    """One objective over this rank's shards.

    Attributes:
        rows: their number over all the ranks.
        add_up: replaces an array with its sum over the ranks.
        columns: a few features to use alone, as a dense matrix.
    """

    loss: Loss
    shards: Shards
    rows: int
    decay: Vector
    add_up: Callable[[Vector], None]
    columns: Any = None

    def _add(self, sums: _Sums, weights: Vector, outputs: Any, X: Any, y: Any, factors: Any = None) -> None:
        ones = np.ones((len(y), 1))
        A: Any = sparse.hstack([X, sparse.csr_matrix(ones)], "csr") if sparse.issparse(X) else np.hstack([X, ones])
        like = torch.from_numpy(weights)
        targets = targets_of(as_labels(y, len(y), like, signs_only=False), like)[:, outputs]
        scores, c = torch.from_numpy(_product(A, weights[outputs].T)), ones if factors is None else factors[:, None]
        slopes = self.loss.slope(scores, targets).numpy() * c
        sums.values[:] += (self.loss.value(scores, targets).numpy() * c).sum(0)
        sums.gradients[:] += _product(A.T, slopes).T
        if factors is not None:
            A = A.multiply(np.sqrt(c)).tocsr() if sparse.issparse(A) else A * np.sqrt(c)
        for hessian, own in zip(sums.hessians, slopes.T, strict=False):
            curved = A if self.loss.margin is None else A[np.flatnonzero(own)]
            hessian += _product(curved.T, curved)

    def _sums(self, weights: Vector, outputs: Any) -> _Sums:
        count, width = len(outputs), weights.shape[1]
        hessians = np.zeros((1 if self.loss.margin is None else count, width, width))
        sums = _Sums(np.zeros(count), np.zeros((count, width)), hessians)
        for index in range(len(self.shards)):
            shard = self.shards.read(index)
            if self.columns is not None:
                X = shard[0][:, self.columns]
                shard = X.toarray() if sparse.issparse(X) else X, *shard[1:]
            block = max(width, BLOCK_NUMBERS // (count + (1 if sparse.issparse(shard[0]) else width)))
            for start in range(0, len(shard[1]), block):
                self._add(sums, weights, outputs, *(part[start : start + block] for part in shard))
        for array in sums:
            self.add_up(array)
            array /= self.rows
        decay, own = np.append(self.decay if self.columns is None else self.decay[self.columns], 0), weights[outputs]
        hessians *= self.loss.slope(0.0, 1.0) - self.loss.slope(-1.0, 1.0)
        hessians[:, range(width), range(width)] += decay
        return _Sums(sums.values + (decay * own * own).sum(1) / 2, sums.gradients + decay * own, hessians)

    def __call__(self, weight: Vector, bias: Vector) -> tuple[Vector, Vector]:
        """The optimum, from a start (outputs, features) and (outputs,). It is never worse than the start."""
        best = np.column_stack([weight, bias])
        steps, lowest, promised = np.zeros_like(best), np.full(len(best), np.inf), np.zeros(len(best))
        unfinished = np.ones(len(best), bool)
        for _ in range(MOST_PASSES):
            outputs = np.flatnonzero(unfinished)
            sums = self._sums(best + steps, outputs)
            for place, (output, value, gradient) in enumerate(zip(outputs, sums.values, sums.gradients, strict=True)):
                if value < lowest[output]:
                    best[output], lowest[output] = best[output] + steps[output], value
                    steps[output] = _newton_step(sums.hessians[place % len(sums.hessians)], gradient)
                    promised[output] = -gradient @ steps[output]
                else:  # too far: go back to the bottom of the parabola through what is known, within bounds
                    share = np.clip(promised[output] / 2 / (value - lowest[output] + promised[output]), 0.1, 0.5)
                    steps[output], promised[output] = steps[output] * share, promised[output] * share
                unfinished[output] = promised[output] > TOLERANCE * lowest[output] + 1e-14
            if not unfinished.any():
                break
        return best[:, :-1], best[:, -1]
