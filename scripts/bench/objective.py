"""The linear SVM's time to within 1% of the optimum, from runs of several lengths. These rows make the chart."""

from collections.abc import Iterator
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

import numpy as np
from linear import score, svms
from public_data import load
from sklearn.base import clone
from timing import OURS, Result, Row

GOAL = 0.01
FLOOR = 1e-4  # how closely the optimum is known
LENGTHS: dict[str, list[dict[str, Any]]] = {
    OURS: [{"tol": tol} for tol in (5, 1, 0.3, 0.1, 0.02)],
    "LinearSVC": [{"max_iter": passes} for passes in (3, 10, 30, 100, 300)],
    "SGDClassifier": [{"max_iter": epochs, "tol": None} for epochs in (1, 5, 25)],
}


def to_the_optimum(data: str, C: float) -> dict[str, Result]:
    X, y, *test = load(data)
    signs = np.where(y[:, None] == np.unique(y), 1, -1)

    def objective(model: Any) -> float:
        return np.square(model.coef_).sum() / 2 + C * (1 - signs * model.decision_function(X)).clip(0).sum()

    models, results = svms(X, "hinge", C), {}
    optimum = objective(clone(models[OURS]).set_params(tol=FLOOR).fit(X, y))
    for name, lengths in LENGTHS.items():
        curve, best = [], Result(inf)
        for length in lengths:
            model, start = clone(models[name]).set_params(**length), perf_counter()
            model.fit(X, y)
            seconds, excess = perf_counter() - start, max(FLOOR, objective(model) / optimum - 1)
            curve.append((seconds, excess))
            if excess <= GOAL and seconds < best.seconds:
                best = Result(seconds, f"{score(model, *test)}, {excess:.1%} above")
        results[name] = best._replace(curve=curve)
    return results


def rows() -> Iterator[Row]:
    for data, name, C in (("MNIST", "1/6", 1 / 6), ("20 Newsgroups", "1", 1.0)):
        work = f"Linear SVM, hinge, C = {name}, to within {GOAL:.0%} of the optimum: {data}"
        yield Row("estimator", work, partial(to_the_optimum, data, C))
