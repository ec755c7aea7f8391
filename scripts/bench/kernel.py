"""The kernel SVM beside SVC and scikit-learn-intelex.

All solve the same problem. A time counts only if the model's test accuracy is within 0.2 points of that of intelex
at its default tolerance. The peers also run at a loose tolerance, which is quicker wherever it passes that test.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from math import inf
from typing import Any

import scipy.sparse
from linear import timed
from made_up import MadeUp
from public_data import load
from sklearn.svm import SVC
from sklearnex.svm import SVC as IntelexSVC
from timing import OURS, Result, Row, plain_results, race

from torchgd.estimators import KernelSVMClassifier

SVC_ROWS = 5000  # past them SVC takes ten times as long as intelex
WARM_UP_ROWS = 2500
LOOSE_TOL = 0.5  # the peers' default is 0.001, and intelex takes none from 1 up
ALLOWED_SHORTFALL = 0.002


def dense(data: str | MadeUp) -> tuple[Any, Any, Any, Any]:
    """intelex is quicker on these."""
    X, y, test_X, test_y = load(data)
    if scipy.sparse.issparse(X):
        X, test_X = X.toarray().astype("float32"), test_X.toarray().astype("float32")
    return X, y, test_X, test_y


def machines(X: Any, kernel: str = "rbf", C: float = 1.0) -> dict[str, Any]:
    options: dict[str, Any] = {"C": C, "kernel": kernel, "cache_size": 2000}
    models = {OURS: KernelSVMClassifier(**options)}
    for name, kind in ({"intelex": IntelexSVC} | ({"SVC": SVC} if len(X) <= SVC_ROWS else {})).items():
        models |= {name: kind(**options), f"{name}, tol={LOOSE_TOL}": kind(**options, tol=LOOSE_TOL)}
    return models


def at_equal_accuracy(results: dict[str, Result], models: dict[str, Any], X: Any, y: Any) -> dict[str, Result]:
    """Note each model's accuracy, with tied votes broken alike, and strike out the times of those that fall short."""

    def accuracy(model: Any) -> float:
        scores = model.decision_function(X)
        return (model.classes_[scores.argmax(1) if scores.ndim > 1 else (scores > 0) * 1] == y).mean()

    found = {name: accuracy(model) for name, model in models.items()}
    goal = found["intelex"] - ALLOWED_SHORTFALL - 1e-9
    return {
        name: result._replace(seconds=result.seconds if found[name] >= goal else inf, note=f"{found[name]:.2%}")
        for name, result in results.items()
    }


@lru_cache(maxsize=1)  # the row that times `predict` comes next
def fitted(data: str | MadeUp, kernel: str, C: float) -> tuple[dict[str, Any], dict[str, float]]:
    X, y, _, _ = dense(data)
    models = machines(X, kernel, C)
    if len(y) <= SVC_ROWS:
        return models, timed({name: partial(model.fit, X, y) for name, model in models.items()}, len(y))
    for model in models.values():
        model.fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])  # loads or compiles its code
    contenders = {name: partial(partial, model.fit, X, y) for name, model in models.items()}
    return models, race(contenders, 1, settle=0.1, budget=2, ready=models)


def fitting(data: str | MadeUp, kernel: str, C: float) -> dict[str, Result]:
    models, seconds = fitted(data, kernel, C)
    return at_equal_accuracy(plain_results(seconds), models, *dense(data)[2:])


def predicting(data: str | MadeUp, kernel: str, C: float) -> dict[str, Result]:
    models, (X, y) = fitted(data, kernel, C)[0], dense(data)[2:]
    seconds = timed({name: partial(model.predict, X) for name, model in models.items()}, len(X))
    return at_equal_accuracy(plain_results(seconds), models, X, y)


def fit_row(data: str | MadeUp, kernel: str, C: float) -> Row:
    return Row("estimator", f"Kernel SVM, {kernel}, C = {C}: {data}", partial(fitting, data, kernel, C))


def rows() -> Iterator[Row]:
    for data, C in {"heart_scale": 1, "satimage": 10, "a9a": 1, "MNIST, 10,000 rows": 10, "MNIST": 10}.items():
        yield fit_row(data, "rbf", C)
        yield Row("estimator", f"Kernel SVM, rbf, C = {C}, predict: {data}", partial(predicting, data, "rbf", C))
    yield fit_row(MadeUp(12_000, 6, 2, "float64"), "rbf", 3)
    yield fit_row(MadeUp(6_000, 75, 4, layout="F"), "poly", 1)
    yield fit_row(MadeUp(3_000, 40, 30, "uint8"), "rbf", 30)
    yield fit_row(MadeUp(1_200, 30, 2, "float64"), "sigmoid", 1)
    yield fit_row(MadeUp(8_000, 300, 2), "rbf", 10)
    yield fit_row(MadeUp(4_000, 20, 100), "rbf", 1)
