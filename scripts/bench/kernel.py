"""The kernel SVM beside SVC and scikit-learn-intelex."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import scipy.sparse
from linear import score, timed
from made_up import MadeUp
from public_data import load
from sklearn.svm import SVC
from sklearnex.svm import SVC as IntelexSVC
from timing import OURS, Result, Row, plain_results, race

from torchgd.estimators import KernelSVMClassifier

SVC_ROWS = 5000  # past them SVC takes ten times as long as intelex
WARM_UP_ROWS = 2500


def dense(data: str | MadeUp) -> tuple[Any, Any, Any, Any]:
    """intelex is quicker on these."""
    X, y, test_X, test_y = load(data)
    if scipy.sparse.issparse(X):
        X, test_X = X.toarray().astype("float32"), test_X.toarray().astype("float32")
    return X, y, test_X, test_y


def machines(X: Any, kernel: str = "rbf", C: float = 1.0) -> dict[str, Any]:
    kinds = {OURS: KernelSVMClassifier, "intelex": IntelexSVC} | ({"SVC": SVC} if len(X) <= SVC_ROWS else {})
    return {name: kind(C=C, kernel=kernel, cache_size=2000, random_state=0) for name, kind in kinds.items()}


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
    (models, seconds), test = fitted(data, kernel, C), dense(data)[2:]
    return {name: Result(seconds[name], score(model, *test)) for name, model in models.items()}


def predicting(data: str | MadeUp, kernel: str, C: float) -> dict[str, Result]:
    models, X = fitted(data, kernel, C)[0], dense(data)[2]
    return plain_results(timed({name: partial(model.predict, X) for name, model in models.items()}, len(X)))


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
