"""Time the linear estimators beside scikit-learn: python scripts/bench/estimators.py [svm ridge predict mnist cv]"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from public_data import load
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC
from timing import print_header, print_row, race

from torchgd.estimators import AdalineClassifier, LinearRegressor, LinearSVMClassifier, LinearSVMClassifierCV


def compare(
    work: str, data: str, models: dict[str, Any], rounds: int, note: Callable[[Any], str] = lambda model: ""
) -> None:
    """One row: the first model, ours, beside each of the others."""
    X, y, test_X, test_y = load(data)
    contenders = {name: partial(partial, model.fit, X, y) for name, model in models.items()}
    # Small fits run back to back, as in a search. Before large ones, the last one's threads must stop spinning.
    seconds = race(contenders, rounds, streak=3) if rounds > 20 else race(contenders, rounds, settle=0.15)
    cells = [
        f"{1e3 * seconds[name]:,.4g} ms, {model.score(test_X, test_y):.4f}{note(model)}"
        for name, model in models.items()
    ]
    own, *others = seconds.values()
    peers = "; ".join(f"{name} {cell}" for name, cell in zip(list(models)[1:], cells[1:], strict=True))
    print_row(f"{data}, {work}", cells[0], peers, f"{min(others) / own:.2f}×")


def svms(loss: str, C: float, rows: int) -> dict[str, Any]:
    models = {"torchgd": LinearSVMClassifier(C, loss=loss), "LinearSVC": LinearSVC(C=C, loss=loss)}
    if loss == "hinge":  # with the squared hinge it diverges at its default rate
        models["SGDClassifier"] = SGDClassifier(alpha=1 / (C * rows), n_jobs=2 if rows > 1000 else 1)
    return {name: model.set_params(random_state=0) for name, model in models.items()}


def svm() -> None:
    for data in ("20 Newsgroups", "Banking77", "a9a", "satimage", "iris"):
        for loss in ("hinge", "squared_hinge"):
            compare(loss, data, svms(loss, 1.0, len(load(data)[1])), 100 if data == "iris" else 3)


def mnist() -> None:
    X, y, _, _ = load("MNIST")

    def objective(model: Any) -> float:
        slack = 1 - np.where(y[:, None] == np.arange(10), 1, -1) * model.decision_function(X)
        return np.square(model.coef_).sum() / 2 + slack.clip(0).sum() / 6

    optimum = objective(LinearSVMClassifier(1 / 6, loss="hinge", tol=1e-4).fit(X, y))
    models = svms("hinge", 1 / 6, len(y))
    models["LinearSVC(tol=0.5)"] = clone(models["LinearSVC"]).set_params(tol=0.5)
    compare("hinge, C = 1/6", "MNIST", models, 1, lambda model: f", {objective(model) / optimum - 1:.1%} off")


def ridge() -> None:
    for data in ("MNIST", "20 Newsgroups", "a9a", "iris"):
        models = {"torchgd": AdalineClassifier(1.0), "RidgeClassifier": RidgeClassifier(1.0)}
        compare("alpha = 1", data, models, 100 if data == "iris" else 3)
    for data in ("diabetes", "California", "random 1,000,000 × 20", "random 20,000 × 1,000", "random 1,000 × 20,000"):
        compare(
            "alpha = 1", data, {"torchgd": LinearRegressor(1.0), "Ridge": Ridge(1.0)}, 3 if "random" in data else 100
        )


def predict() -> None:
    for dtype in (np.float32, np.float64):
        X = np.random.default_rng(0).normal(size=(1_000_000, 20)).astype(dtype)
        for pair, y in [
            ((LinearSVMClassifier(), LinearSVC()), X[:1000, :10].argmax(1)),
            ((LinearRegressor(), Ridge()), X[:1000, 0]),
        ]:
            models = {type(model).__name__: model.fit(X[:1000], y) for model in pair}
            for rows in (1, len(X)):
                contenders = {name: partial(partial, model.predict, X[:rows]) for name, model in models.items()}
                own, peer = race(contenders, 200 if rows == 1 else 7, 0.15 * (rows > 1), streak=2).values()
                cells = f"{1e3 * own:.3g} ms", f"{list(models)[1]} {1e3 * peer:.3g} ms", f"{peer / own:.2f}×"
                print_row(f"predict, {rows:,} × 20 {dtype.__name__}", *cells)


def cv() -> None:
    """Timed once: the search takes minutes. SGDClassifier is the quicker peer over these values of C."""
    X, y, test_X, test_y = load("MNIST")
    LinearSVMClassifierCV(2, loss="hinge").fit(X[:3000], y[:3000])  # compiles
    grid = {"alpha": 1 / (np.logspace(-4, 4, 10) * len(y))}
    seconds, cells = [], []
    for model in (
        LinearSVMClassifierCV(loss="hinge", random_state=0),
        GridSearchCV(SGDClassifier(random_state=0), grid, n_jobs=2),
    ):
        start = perf_counter()
        model.fit(X, y)
        seconds.append(perf_counter() - start)
        cells.append(f"{seconds[-1]:.1f} s, {model.score(test_X, test_y):.4f}")
    print_row(
        "MNIST, hinge, 10 values of C × 5 folds",
        cells[0],
        f"GridSearchCV {cells[1]}",
        f"{seconds[1] / seconds[0]:.1f}×",
    )


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    suites = {suite.__name__: suite for suite in (svm, ridge, predict, mnist, cv)}
    print_header("Work", "torchgd: time, test score", "Peers", "Ratio to the fastest")
    for name in sys.argv[1:] or suites:
        suites[name]()


if __name__ == "__main__":
    main()
