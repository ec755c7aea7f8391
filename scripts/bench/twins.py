"""The estimators that have scikit-learn's names, each beside its twin there, with default settings on both sides."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from linear import fitting
from made_up import MadeUp
from sklearn import linear_model, svm
from timing import OURS, Row

from torchgd import estimators

REGRESSORS = (
    "LinearRegression",
    "Ridge",
    "RidgeCV",
    "Lasso",
    "LassoCV",
    "ElasticNet",
    "ElasticNetCV",
    "HuberRegressor",
)
CLASSIFIERS = ("RidgeClassifier", "LinearSVC", "SVC")
ARGUMENTS = {"Lasso": {"alpha": 0.01}, "ElasticNet": {"alpha": 0.01}}  # the default of 1 would leave no weight


def twins(name: str, X: Any) -> dict[str, Any]:
    theirs = getattr(svm if name.endswith("SVC") else linear_model, name)
    arguments = ARGUMENTS.get(name, {})
    return {OURS: getattr(estimators, name)(**arguments), f"scikit-learn's {name}": theirs(**arguments)}


def rows() -> Iterator[Row]:
    for name in (*REGRESSORS, *CLASSIFIERS):
        classes = 4 if name in CLASSIFIERS else 0
        large = 7_000 if name == "SVC" else 35_000
        for data in (MadeUp(330, 14, classes, "float64"), MadeUp(large, 140, classes, "float64")):
            yield Row("estimator", f"{name}: {data}", partial(fitting, data, partial(twins, name)))
