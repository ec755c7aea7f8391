"""The linear models along a stretch of a path, held so that one product scores them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchgd.matrix.arrays import Features, Indices, Vector, Weights, as_dense


class Models(NamedTuple):
    """Under an L1 penalty few features have a weight in any of them, and only those are kept.

    Attributes:
        used: those of all the `features`; None for all.
        weights, biases: (models, outputs, used features) and (models, outputs).
        gaps: as `Solution.gap`.
    """

    features: int
    used: Indices | None
    weights: Vector
    biases: Vector
    gaps: Vector

    @classmethod
    def of(cls, found: Sequence[Weights], gaps: Sequence[float]) -> "Models":
        weights, biases = zip(*found, strict=True)
        stacked = weights[0][None] if len(found) == 1 else np.array(weights)
        return cls(stacked.shape[2], None, stacked, np.array(biases), np.array(gaps))

    def weights_of(self, model: int) -> Weights:
        if self.used is None:
            return self.weights[model], self.biases[model]
        weights = np.zeros((self.biases.shape[1], self.features))
        weights[:, self.used] = self.weights[model]
        return weights, self.biases[model]

    def scores(self, X: Features) -> Vector:
        """(rows, models, outputs)"""
        columns = X if self.used is None or len(self.used) == self.features else X[:, self.used]
        scores = as_dense(columns @ self.weights.reshape(self.biases.size, -1).T) + self.biases.ravel()
        return scores.reshape(-1, *self.biases.shape)
