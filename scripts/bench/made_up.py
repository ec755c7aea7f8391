"""Seeded inputs of any shape, whose targets come from a noisy linear teacher."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize
from timing import sized

TEST_ROWS = 2000
NOISE = 0.3  # of the teacher's scores, whose deviation is 1


@dataclass(frozen=True)
class MadeUp:
    """Normal features, or uniform ones in uint8.

    Attributes:
        classes: 0 for a number as the target.
        density: the share of features that are not zero.
        layout: "C" or "F" for an array in that order, or "CSR" for rows of length 1 whose columns, like words, are
            of very different frequencies.
    """

    rows: int
    features: int
    classes: int
    dtype: str = "float32"
    density: float = 1.0
    layout: Literal["C", "F", "CSR"] = "C"

    def __str__(self) -> str:
        traits = {
            f"{self.classes} classes": self.classes,
            self.dtype: self.dtype != "float32",
            f"{100 * self.density:g}% non-zero": self.density < 1,
            "Fortran order": self.layout == "F",
            "CSR": self.layout == "CSR",
        }
        return ", ".join([f"{self.rows:,} × {self.features:,}", *(name for name, holds in traits.items() if holds)])

    def load(self) -> tuple[Any, Any, Any, Any]:
        """Training X and y, then test X and y."""
        random, rows = np.random.default_rng(0), sized(self.rows)
        X = (self._sparse if self.layout == "CSR" else self._dense)(random, rows + TEST_ROWS)
        scores = X @ random.standard_normal((self.features, self.classes if self.classes > 2 else 1), np.float32)
        scores = (scores - scores.mean(0)) / scores.std(0) + NOISE * random.standard_normal(scores.shape, np.float32)
        y = scores.argmax(1) if self.classes > 2 else (scores[:, 0] > 0).astype(int) if self.classes else scores[:, 0]
        return np.asfortranarray(X[:rows]) if self.layout == "F" else X[:rows], y[:rows], X[rows:], y[rows:]

    def _dense(self, random: np.random.Generator, rows: int) -> Any:
        shape = rows, self.features
        if self.dtype == "uint8":
            return random.integers(256, size=shape, dtype=np.uint8)
        X = random.standard_normal(shape, np.float32).astype(self.dtype, copy=False)
        return X if self.density == 1 else X * (random.random(shape, np.float32) < self.density)

    def _sparse(self, random: np.random.Generator, rows: int) -> Any:
        each = round(self.density * self.features)
        columns = (self.features * random.random(rows * each) ** 3).astype(np.int32)
        bounds = np.arange(rows + 1, dtype=np.int32) * each
        values = random.random(rows * each).astype(self.dtype)
        X = scipy.sparse.csr_matrix((values, columns, bounds), (rows, self.features))
        X.sum_duplicates()
        return normalize(X)


def embeddings(rows: int, features: int, classes: int) -> tuple[Any, Any]:
    """Like a network's last layer: 64 hidden numbers that tell the class, widened through a ReLU."""
    random = np.random.default_rng(0)
    y = random.integers(classes, size=rows)
    hidden = random.normal(size=(classes, 64))[y] + 1.3 * random.normal(size=(rows, 64))
    return ((hidden @ random.normal(size=(64, features))).clip(0) / 12).astype(np.float32), y
