"""The lasso along a path of 100 penalties, cross-validated on 5 folds and fitted again, beside adelie and scikit-learn.

    python scripts/bench/paths.py --seed 100

All get the same penalties and folds, and every thread, and each has its default tolerance. The note on each result is
its least cross-validated error, which shows that they did the same work.
"""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
from sklearn import linear_model
from sklearn.model_selection import KFold
from timing import OURS, SMOKE, Result, Row, print_header, print_row, race

from torchgd.estimators import LassoCV
from torchgd.matrix.arrays import Features, Indices, Vector
from torchgd.runtime.parallel import one_blas_thread, thread_count

SHAPES = ((100, 8000), (400, 3000), (20_000, 200))
VALUES, FOLDS, RANGE = 100, 5, 0.01  # the weakest penalty is this share of the strongest
PUBLISHED_SEED = 9000


def made_up(rows: int, features: int, seed: int) -> tuple[Vector, Vector]:
    """Standardised columns that share five factors, and a noisy target in which a few of them count for most."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features)) + 0.3 * random.normal(size=(rows, 5)) @ random.normal(size=(5, features))
    X = (X - X.mean(0)) / X.std(0)
    scores = X @ (random.normal(size=features) * random.exponential(size=features) ** 2)
    return X, 3 * scores / scores.std() + random.normal(size=rows)


def by_estimator(model: LassoCV | linear_model.LassoCV, X: Vector, y: Vector) -> float:
    return float(model.fit(X, y).mse_path_.mean(1).min())


def by_adelie(X: Vector, y: Vector, alphas: Vector) -> float:
    """Its own `cv_grpnet` fits each fold twice and one after another. This runs them side by side, once."""
    import adelie

    def path(train: Indices, values: Vector) -> tuple[Features, Vector]:
        targets = adelie.glm.gaussian(y[train])
        options = {"lmda_path": values, "early_exit": False, "progress_bar": False}
        state = adelie.grpnet(np.asfortranarray(X[train]), targets, **options)
        return state.betas, state.intercepts

    def errors(split: tuple[Indices, Indices]) -> Vector:
        train, test = split
        weights, biases = path(train, alphas)
        return np.square(X[test] @ weights.toarray().T + biases - y[test, None]).mean(0)

    with one_blas_thread(), ThreadPoolExecutor(thread_count()) as pool:
        mean_errors = np.mean(list(pool.map(errors, KFold(FOLDS).split(X))), axis=0)
    path(np.arange(len(y)), alphas[: mean_errors.argmin() + 1])
    return float(mean_errors.min())


def compare(rows: int, features: int, seed: int) -> dict[str, Result]:
    X, y = made_up(*((rows // 4, features // 20) if SMOKE else (rows, features)), seed)
    alphas = np.abs(X.T @ (y - y.mean())).max() / len(y) * np.geomspace(1, RANGE, VALUES)
    theirs = linear_model.LassoCV(alphas=alphas, cv=FOLDS, n_jobs=thread_count())
    works: dict[str, Callable[[], float]] = {
        OURS: partial(by_estimator, LassoCV(alphas=alphas, cv=FOLDS), X, y),
        "scikit-learn": partial(by_estimator, theirs, X, y),
    }
    if find_spec("adelie"):
        works["adelie"] = partial(by_adelie, X, y, alphas)
    errors = {}

    def run(name: str) -> None:
        errors[name] = works[name]()

    contenders = {name: partial(partial, run, name) for name in works}
    seconds = race(contenders, 3, settle=0.1, budget=1, ready=["scikit-learn"])
    return {name: Result(seconds[name], f"error {errors[name]:.4f}") for name in works}


def rows() -> Iterator[Row]:
    for count, features in SHAPES:
        work = f"Lasso, {VALUES} values × {FOLDS} folds: made-up {count:,} × {features:,}"
        yield Row("estimator", work, partial(compare, count, features, PUBLISHED_SEED))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, required=True)
    seed = parser.parse_args().seed
    print_header("Shape", "Contender", "Seconds", "Times ours", "Note")
    for count, features in SHAPES:
        results = compare(count, features, seed)
        for name, result in results.items():
            ratio = result.seconds / results[OURS].seconds
            print_row(f"{count:,} × {features:,}", name, f"{result.seconds:.3f}", f"{ratio:.2f}", result.note)


if __name__ == "__main__":
    main()
