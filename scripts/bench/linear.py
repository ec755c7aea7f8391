"""The linear estimators beside scikit-learn's and scikit-learn-intelex's, with default settings."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
import torch
from made_up import MadeUp
from public_data import load
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC
from sklearnex.linear_model import Ridge as IntelexRidge
from timing import OURS, Result, Row, plain_results, race, sized

from torchgd.estimators import AdalineClassifier, LinearRegressor, LinearSVMClassifier, LinearSVMClassifierCV

Models: TypeAlias = Callable[[Any], dict[str, Any]]  # the contenders for this X
SMALL = 1000  # rows


def timed(works: dict[str, Callable[[], object]], rows: int) -> dict[str, float]:
    """Small calls run back to back, as in a search. Before a large one, the last one's threads must stop spinning."""
    contenders = {name: partial(partial, work) for name, work in works.items()}
    if rows < SMALL:
        return race(contenders, 50, streak=3, budget=0.3)
    return race(contenders, 3, settle=0.1, budget=0.8, ready=works.keys() - {OURS})


def score(model: Any, X: Any, y: Any) -> str:
    return ("{:.2%}" if is_classifier(model) else "R² {:.4f}").format(model.score(X, y))


def fitting(data: str | MadeUp, contenders: Models) -> dict[str, Result]:
    X, y, *test = load(data)
    models = contenders(X)
    seconds = timed({name: partial(model.fit, X, y) for name, model in models.items()}, len(y))
    return {name: Result(seconds[name], score(model, *test)) for name, model in models.items()}


def svms(X: Any, loss: str, C: float = 1.0, solver: str = "auto") -> dict[str, Any]:
    models = {OURS: LinearSVMClassifier(C, loss=loss, solver=solver), "LinearSVC": LinearSVC(C=C, loss=loss)}
    if loss == "hinge":  # with the squared hinge it diverges at its default rate
        jobs = torch.get_num_threads() if X.shape[0] > SMALL else 1
        models["SGDClassifier"] = SGDClassifier(alpha=1 / (C * X.shape[0]), n_jobs=jobs)
    return {name: model.set_params(random_state=0) for name, model in models.items()}


def adalines(X: Any) -> dict[str, Any]:
    return {OURS: AdalineClassifier(1.0), "RidgeClassifier": RidgeClassifier(1.0)}


def ridges(X: Any) -> dict[str, Any]:
    models = {OURS: LinearRegressor(1.0), "Ridge": Ridge(1.0)}
    # intelex is for dense data with more rows than features.
    return models if scipy.sparse.issparse(X) or X.shape[1] > len(X) else models | {"intelex": IntelexRidge(1.0)}


def searches(X: Any, loss: str) -> dict[str, Any]:
    Cs = np.logspace(-4, 4, 10)
    peer, grid = LinearSVC(), {"C": Cs}
    if loss == "hinge":  # the quicker over these values of C
        peer, grid = SGDClassifier(), {"alpha": 1 / (Cs * X.shape[0])}
    search = GridSearchCV(peer.set_params(random_state=0), grid, n_jobs=torch.get_num_threads())
    search.fit(*load("iris")[:2])  # starts its workers
    return {OURS: LinearSVMClassifierCV(loss=loss, random_state=0), f"GridSearchCV, {type(peer).__name__}": search}


def predicting(data: MadeUp, contenders: Models, rows: int) -> dict[str, Result]:
    X, y, _, _ = load(data)
    models = {name: model.fit(X[:SMALL], y[:SMALL]) for name, model in contenders(X).items()}
    return plain_results(timed({name: partial(model.predict, X[:rows]) for name, model in models.items()}, rows))


def in_chunks(data: MadeUp, chunk: int) -> dict[str, Result]:
    X, y, *test = load(data)
    models = {name: model for name, model in svms(X, "hinge").items() if hasattr(model, "partial_fit")}

    def one_pass(name: str) -> None:
        models[name] = clone(models[name])
        for start in range(0, len(y), chunk):
            models[name].partial_fit(X[start : start + chunk], y[start : start + chunk], np.arange(data.classes))

    seconds = timed({name: partial(one_pass, name) for name in models}, len(y))
    return {name: Result(seconds[name], score(model, *test)) for name, model in models.items()}


def svm_row(data: str | MadeUp, loss: str) -> Row:
    return Row("estimator", f"Linear SVM, {loss}: {data}", partial(fitting, data, partial(svms, loss=loss)))


def ridge_row(data: str | MadeUp) -> Row:
    return Row("estimator", f"Regression: {data}", partial(fitting, data, ridges))


def rows() -> Iterator[Row]:
    data: str | MadeUp
    for data, loss in product(("20 Newsgroups", "Banking77", "a9a", "satimage", "iris"), ("hinge", "squared_hinge")):
        yield svm_row(data, loss)
    for loss in ("hinge", "squared_hinge"):
        yield svm_row(MadeUp(5_000, 40_000, 8, "float64", 0.003, "CSR"), loss)
    yield svm_row(MadeUp(60_000, 11, 2, "float64"), "squared_hinge")
    yield svm_row(MadeUp(6_000, 170, 6), "hinge")
    yield svm_row(MadeUp(5_000, 45, 40, layout="F"), "squared_hinge")
    yield svm_row(MadeUp(4_000, 64, 3, "uint8"), "squared_hinge")
    yield svm_row(MadeUp(400, 6_000, 4, "float64"), "squared_hinge")
    yield svm_row(MadeUp(80_000, 30_000, 2, "float64", 0.001, "CSR"), "hinge")
    yield svm_row(MadeUp(10_000, 2_000, 7, "float32", 0.05, "CSR"), "squared_hinge")
    for solver in ("sgd", "adagrad"):
        gradient = partial(fitting, "a9a", partial(svms, loss="hinge", solver=solver))
        yield Row("estimator", f'Linear SVM, hinge, solver="{solver}": a9a', gradient)
    for data, loss in (("satimage", "squared_hinge"), ("Banking77", "hinge"), ("MNIST", "hinge")):
        search = partial(fitting, data, partial(searches, loss=loss))
        yield Row("estimator", f"Linear SVM, {loss}, 10 values of C × 5 folds: {data}", search, slow=loss == "hinge")
    for data in ("MNIST", "20 Newsgroups", "a9a", "iris", MadeUp(40_000, 190, 33, "uint8")):
        yield Row("estimator", f"ADALINE: {data}", partial(fitting, data, adalines))
    for data in (
        "diabetes",
        "California",
        MadeUp(1_000_000, 20, 0, "float64"),
        MadeUp(20_000, 1_000, 0, "float64"),
        MadeUp(1_000, 20_000, 0, "float64"),
        MadeUp(150_000, 130, 0),
        MadeUp(150_000, 60, 0, "float64", layout="F"),
        MadeUp(50_000, 20_000, 0, "float64", 0.002, "CSR"),
    ):
        yield ridge_row(data)
    for dtype, count in (("float64", 1), ("float32", 1_000_000), ("float64", 1_000_000)):
        for name, classes, models in (("Linear SVM", 10, partial(svms, loss="hinge")), ("Regression", 0, ridges)):
            work = f"{name}, predict: {MadeUp(count, 20, classes, dtype)}"
            data = MadeUp(max(count, SMALL), 20, classes, dtype)
            yield Row("estimator", work, partial(predicting, data, models, sized(count)))
    data = MadeUp(40_000, 90, 5)
    for chunk in (200, 10_000):
        yield Row("estimator", f"Linear SVM, partial_fit by {chunk:,} rows: {data}", partial(in_chunks, data, chunk))
