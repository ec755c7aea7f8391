"""Logistic regression and the L1 penalties, timed to within 0.1% of the optimum.

torchgd has its default settings, and must find for itself that it is there. Each peer is stopped from outside, at the
first of a ladder of settings that gets there, and only that run is timed. With an L1 penalty torchgd is stopped in the
same way, as its duality gap proves 0.1% only well after it is there, and its time by default is given too.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import skglm
import torch
from cyanure.estimators import Classifier as Cyanure
from public_data import load
from scipy.special import logsumexp
from sklearn import linear_model
from sklearn.base import clone
from sklearnex.linear_model import LogisticRegression as Intelex
from timing import OURS, Result, Row, race

from torchgd.estimators import LinearRegressor, LinearRegressorCV, LogisticRegression, LogisticRegressionCV

GOAL = 1e-3
COMPUTERS = (1, 2, 3, 4, 5, 11, 12, 13, 14)  # the newsgroups on computers and science, in alphabetical order


class Ladder(NamedTuple):
    """A peer, and values of one setting that make it work longer and longer."""

    model: Any
    setting: str
    values: Sequence[float]


def iterations(model: Any, first: int) -> Ladder:
    """The first value is a little short of what it needed on one machine, which spares the earlier runs."""
    return Ladder(model.set_params(tol=1e-12), "max_iter", sorted({round(first * 1.2**k) for k in range(12)}))


def tolerances(model: Any) -> Ladder:
    return Ladder(model, "tol", [10 ** (-k / 2) for k in range(1, 24)])


def weights_of(model: Any, features: int) -> tuple[Any, Any]:
    """w as (features, outputs), and b."""
    w = np.asarray(model.coef_, float)
    return w.reshape(features, -1) if isinstance(model, Cyanure) else w.reshape(-1, features).T, np.ravel(
        model.intercept_
    )


def compare(X: Any, y: Any, ours: Any, peers: dict[str, Ladder], objective: Callable[..., float]) -> dict[str, Result]:
    def value(model: Any) -> float:
        w, b = weights_of(model, X.shape[1])
        return objective(w, X @ w.astype(X.dtype) + b)

    logging.disable(logging.INFO)  # Cyanure's
    optimum = value(clone(ours).set_params(tol=1e-5).fit(X, y))
    seconds = race({OURS: lambda: partial(ours.fit, X, y)}, 5, budget=1)[OURS]
    results = {OURS: Result(seconds, f"{value(ours) / optimum - 1:.3%} above")}
    by_default = "" if OURS not in peers else f"; {seconds:.2g} s by default"
    for name, (model, setting, values) in peers.items():
        results[name] = Result(inf)
        if name in ("skglm", OURS):
            model.set_params(tol=1e-4).fit(X, y)  # which compiles
        for own in values:
            fit, start = partial(model.set_params(**{setting: own}).fit, X, y), perf_counter()
            fit()
            seconds, excess = perf_counter() - start, value(model) / optimum - 1
            if excess <= GOAL:
                seconds = seconds if seconds > 1 else race({name: partial(partial, fit)}, 3)[name]
                results[name] = Result(seconds, f"{excess:.3%} above" + by_default * (name == OURS))
                break
            if name != OURS and seconds > min(results[peer].seconds for peer in results.keys() - {OURS}):
                results[name] = Result(inf, "already slower")
                break
    return results


def log_loss(scores: Any, y: Any) -> float:
    scores = scores if scores.shape[1] > 1 else np.column_stack([0 * scores, scores])
    return (logsumexp(scores, 1) - scores[np.arange(len(y)), y]).sum()


def training_rows(data: str) -> tuple[Any, Any]:
    X, y, *_ = load(data)
    return X, np.unique(y, return_inverse=True)[1]


def smooth(data: str, C: float, firsts: dict[str, int]) -> dict[str, Result]:
    X, y = training_rows(data)
    classes = {"multi_class": "multinomial"} if y.max() > 1 else {}
    cyanure = {"lambda_1": 1 / (C * len(y)), "duality_gap_interval": 1000, "n_threads": torch.get_num_threads()}
    peers = {
        "Cyanure": Cyanure("logistic", "l2", fit_intercept=True, verbose=False, **cyanure, **classes),
        "intelex": Intelex(C=C),
        **{
            name: linear_model.LogisticRegression(C=C, solver=name)
            for name in ("newton-cg", "newton-cholesky", "lbfgs")
        },
    }
    ladders = {name: iterations(peers[name], first) for name, first in firsts.items()}
    return compare(X, y, LogisticRegression(C), ladders, lambda w, z: np.square(w).sum() / 2 + C * log_loss(z, y))


def two_groups(data: str) -> tuple[Any, Any]:
    X, y = training_rows(data)
    return X, (y % 2 if data == "MNIST" else np.isin(y, COMPUTERS)).astype(int)


def lasso(data: str) -> dict[str, Result]:
    X, y = two_groups(data)
    y, sparse = (2 * y - 1).astype(X.dtype), scipy.sparse.issparse(X)
    alpha = 0.01 * float(np.abs(X.T @ (y - y.mean())).max())
    peers = {"Lasso": tolerances(linear_model.Lasso(alpha / len(y), precompute=not sparse))}
    if sparse:  # on dense tall rows it takes ten times as long
        peers["skglm"] = tolerances(skglm.Lasso(alpha / len(y)))
    ours = LinearRegressor(alpha, l1_ratio=1)
    peers[OURS] = tolerances(clone(ours))
    return compare(X, y, ours, peers, lambda w, z: alpha * np.abs(w).sum() + np.square(z[:, 0] - y).sum() / 2)


def l1_logistic(data: str, C: float) -> dict[str, Result]:
    X, y = two_groups(data)
    # LIBLINEAR penalises the bias, but hardly once its column is this large.
    liblinear = linear_model.LogisticRegression(C=C, l1_ratio=1, solver="liblinear", intercept_scaling=10)
    peers = {"LIBLINEAR": tolerances(liblinear), "skglm": tolerances(skglm.SparseLogisticRegression(1 / (C * len(y))))}
    peers[OURS] = iterations(LogisticRegression(C, l1_ratio=1), 4)  # a loose tol has no effect on it
    return compare(X, y, LogisticRegression(C, l1_ratio=1), peers, lambda w, z: np.abs(w).sum() + C * log_loss(z, y))


def by_default(data: str, ours: Any, peer: Any) -> dict[str, Result]:
    X, y, *test = load(data)
    models = {OURS: ours, type(peer).__name__: peer}
    contenders = {name: partial(partial, model.fit, X, y) for name, model in models.items()}
    seconds = race(contenders, 3, budget=1, ready=models.keys() - {OURS})
    return {name: Result(seconds[name], f"score {model.score(*test):.4f}") for name, model in models.items()}


def rows() -> Iterator[Row]:
    near = f"to within {GOAL:.1%} of the optimum"
    for data, C, firsts in (
        ("a9a", 1, {"Cyanure": 4, "newton-cholesky": 3, "intelex": 30}),
        ("satimage", 1, {"Cyanure": 4, "newton-cholesky": 3, "newton-cg": 5, "intelex": 20}),
        ("MNIST", 1, {"Cyanure": 16, "intelex": 160}),
        ("Banking77 embeddings", 30, {"newton-cg": 9, "intelex": 75, "Cyanure": 13}),
        ("20 Newsgroups", 30, {"newton-cg": 7, "Cyanure": 8}),
        ("made-up embeddings, 1,000 classes", 1, {"intelex": 50}),
    ):
        yield Row("estimator", f"Logistic regression, C = {C}, {near}: {data}", partial(smooth, data, C, firsts))
    for data in ("20 Newsgroups", "MNIST"):
        yield Row("estimator", f"Lasso, {near}: {data}", partial(lasso, data))
    yield Row(
        "estimator", f"L1 logistic regression, C = 10, {near}: 20 Newsgroups", partial(l1_logistic, "20 Newsgroups", 10)
    )
    searching = linear_model.LogisticRegressionCV(n_jobs=torch.get_num_threads())
    for work, data, ours, peer in (
        (
            "Logistic regression",
            "iris",
            LogisticRegression(),
            linear_model.LogisticRegression(solver="newton-cholesky"),
        ),
        ("Logistic regression, 10 values of C × 5 folds", "Banking77 embeddings", LogisticRegressionCV(), searching),
        ("Huber regression", "California", LinearRegressor(loss="huber"), linear_model.HuberRegressor()),
        (
            "Ridge, 10 values of alpha",
            "California",
            LinearRegressorCV(),
            linear_model.RidgeCV(np.logspace(-4, 4, 10), cv=5),
        ),
    ):
        yield Row("estimator", f"{work}: {data}", partial(by_default, data, ours, peer))
