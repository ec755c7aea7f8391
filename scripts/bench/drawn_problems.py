"""Everyday problems of random size, correlation, signal and penalty. A new seed gives one that nothing was tuned to."""

from collections.abc import Callable
from math import exp, log
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.random import Generator
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize, scale
from timing import sized

from torchgd.matrix.arrays import Features, Floats, Indices

COMMON_FACTORS = 5


class Problem(NamedTuple):
    """Features, with a target and a penalty for classifiers and for regressors.

    Attributes:
        lasso_share: the lasso's alpha, as a share of the least that leaves every weight at zero.
    """

    name: str
    X: Features
    labels: Indices
    numbers: Floats
    C: float
    lasso_share: float


def log_uniform(random: Generator, low: int, high: int) -> int:
    return round(exp(random.uniform(log(low), log(high))))


def correlated_columns(random: Generator, rows: int, features: int) -> Features:
    """Standardised. A few factors that all the columns share are absent, weak or strong."""
    loadings = random.choice([0, 0.3, 1]) * random.standard_normal((COMMON_FACTORS, features))
    X = random.standard_normal((sized(rows), features))
    X += random.standard_normal((len(X), COMMON_FACTORS)) @ loadings
    return scale(X, copy=False)


def zipf(random: Generator, kinds: int, rows: int, draws: int) -> Indices:
    """Numbers below `kinds`, of which the k-th is about 1/k times as frequent as the first."""
    return np.exp(random.uniform(0, log(kinds), (sized(rows), draws))).astype(np.int64) - 1


def counted(columns: Indices, features: int) -> Features:
    """How often each row of `columns` names each feature."""
    rows = np.indices(columns.shape, np.int32)[0]
    places = rows.ravel(), columns.ravel().astype(np.int32)
    return scipy.sparse.csr_matrix((np.ones(columns.size), places), (len(columns), features))


def small_table(random: Generator) -> Features:
    return correlated_columns(random, log_uniform(random, 100, 3000), log_uniform(random, 4, 60))


def table(random: Generator) -> Features:
    return correlated_columns(random, log_uniform(random, 5000, 200_000), log_uniform(random, 10, 200))


def wide(random: Generator) -> Features:
    return correlated_columns(random, log_uniform(random, 60, 600), log_uniform(random, 1000, 20_000))


def embeddings(random: Generator) -> Features:
    X = correlated_columns(random, log_uniform(random, 1000, 20_000), random.choice([128, 384, 768]))
    return normalize(X).astype(np.float32)


def text(random: Generator) -> Features:
    vocabulary = log_uniform(random, 5000, 100_000)
    words = zipf(random, vocabulary, log_uniform(random, 1000, 30_000), log_uniform(random, 10, 150))
    return TfidfTransformer(sublinear_tf=True).fit_transform(counted(words, vocabulary))


def one_hot(random: Generator) -> Features:
    columns = log_uniform(random, 5, 30)
    categories = log_uniform(random, 10, 3000)
    cells = zipf(random, categories, log_uniform(random, 5000, 200_000), columns)
    return counted(cells + categories * np.arange(columns), categories * columns)


FAMILIES: dict[str, Callable[[Generator], Features]] = {
    "small": small_table,
    "table": table,
    "wide": wide,
    "embeddings": embeddings,
    "text": text,
    "one-hot": one_hot,
}


def family_of(seed: int) -> str:
    """Consecutive seeds take the families in turn."""
    return list(FAMILIES)[seed % len(FAMILIES)]


def draw(seed: int) -> Problem:
    """The targets come from a linear teacher, in which a few features matter far more than the rest."""
    random = np.random.default_rng(seed)
    family = family_of(seed)
    X = FAMILIES[family](random)
    rows, features = X.shape

    classes = min(random.choice([2, 3, 5, 20], p=[3 / 6, 1 / 6, 1 / 6, 1 / 6]), rows // 20)
    signal = random.choice([0.3, 1, 3, 10])
    importance = random.exponential(size=(features, 1)) ** 2
    scores = signal * scale(X @ (importance * random.standard_normal((features, classes))))
    log_priors = random.standard_normal(classes)
    labels = np.argmax(scores + log_priors + random.gumbel(size=scores.shape), axis=1)  # a draw from their softmax
    labels[: 2 * classes] = np.tile(np.arange(classes), 2)  # so that every class has rows
    numbers = (scores[:, 0] + random.standard_normal(rows)).astype(X.dtype)

    has_unit_rows = family in ("embeddings", "text")
    C = float(random.choice([1, 1, 10, 30] if has_unit_rows else [0.1, 1, 1]))
    lasso_share = float(random.choice([0.1, 0.03, 0.01]))
    name = f"{family}, {rows:,} × {features:,}, {classes} classes, signal {signal:g}, C = {C:g}"
    return Problem(name, X, labels, numbers, C, lasso_share)
