"""A fitted estimator as plain data, which is how a model file holds it. A linear one predicts without scikit-learn."""

import inspect
from dataclasses import asdict, fields
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from torchgd.history import History
from torchgd.matrix.arrays import Features, Vector, Weights, as_dense
from torchgd.matrix.scores import linear_scores
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.tables.scores.calibration import Calibration

NAIVE_BAYES = ("GaussianNB", "MultinomialNB")
LOCAL = ("device", "logdir")  # parameters that mean something on one machine only
BY_ROW = ("support_", "dual_coef_", "outliers_")  # these grow with the training rows, and a linear model needs none
REAL_VALUED = ("coef_", "intercept_", "dual_coef_", "support_vectors_", "feature_log_prob_", "theta_", "var_")


def _estimator_class(name: str) -> type | None:
    """A file can name only the estimators in `torchgd.estimators.__all__`, and the naive Bayes that `train` fits."""
    module = import_module("sklearn.naive_bayes" if name in NAIVE_BAYES else "torchgd.estimators")
    if name not in module.__all__:
        return None
    found = getattr(module, name)
    return found if hasattr(found, "fit") else None


def is_estimator(model: object) -> bool:
    """Whether it is of one of those very classes. A subclass is code, which a file cannot hold."""
    return hasattr(model, "get_params") and type(model) is _estimator_class(type(model).__name__)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return _is_data(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str | np.generic | np.ndarray)


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def described(name: str, parameters: dict[str, Any], fitted: dict[str, Any]) -> dict[str, Any]:
    """What a file holds of an estimator of this class, with these parameters and fitted attributes."""
    history = fitted.pop("history_", None)
    matrices = {name: fitted.pop(name).tocsr() for name in list(fitted) if sparse.issparse(fitted[name])}
    return {
        "type": "estimator",
        "class": name,
        # Callbacks, splitters and generators are code. They load as their defaults.
        "parameters": {name: value for name, value in parameters.items() if _is_data(value) and name not in LOCAL},
        "attributes": fitted,
        "sparse": {
            name: {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": list(matrix.shape)}
            for name, matrix in matrices.items()
        },
        "history": history and asdict(history),
    }


def describe_estimator(estimator: Any) -> dict[str, Any]:
    fitted = {name: value for name, value in vars(estimator).items() if _is_fitted_name(name)}
    if "n_features_in_" not in fitted:
        raise ValueError(f"this {type(estimator).__name__} is not fitted, so there is nothing to save")
    return described(type(estimator).__name__, estimator.get_params(), fitted)


def _require_real_values(content: dict[str, Any]) -> None:
    for name in REAL_VALUED:  # version 1's checksum does not cover the dtypes
        if np.asarray(content["attributes"].get(name, 0.0)).dtype.kind != "f":
            raise ValueError(f"its {name} does not hold real numbers")


def build_estimator(content: dict[str, Any]) -> Any:
    """The reverse of `describe_estimator`."""
    kind = _estimator_class(content["class"])
    if kind is None:
        raise ValueError(f"this torchgd knows no model of the kind {content['class']!r}")
    _require_real_values(content)
    accepted = inspect.signature(kind).parameters
    estimator = kind(**{name: value for name, value in content["parameters"].items() if name in accepted})
    attributes = dict(content["attributes"])
    for name, parts in content["sparse"].items():
        attributes[name] = sparse.csr_matrix((parts["data"], parts["indices"], parts["indptr"]), tuple(parts["shape"]))
        attributes[name].check_format(full_check=True)  # compiled code trusts the indices
    if history := content["history"]:
        known = [field.name for field in fields(History) if field.name in history]
        attributes["history_"] = History(**{name: history[name] for name in known})
    vars(estimator).update({name: value for name, value in attributes.items() if _is_fitted_name(name)})
    return estimator


class Predictor:
    """The part of a table model that scores the encoded rows.

    Attributes:
        content: the estimator's description.
        linear: its weights, if they are all that it predicts by.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content
        self.name: str = content["class"]
        self.attributes = content["attributes"]
        self.linear: Weights | None = None
        if self.name not in (spec.estimator for spec in LINEAR_MODELS.values()):
            self.estimator = build_estimator(content)  # now, so that a bad file fails as it loads
            return
        _require_real_values(content)
        weights = np.atleast_2d(self.attributes["coef_"])
        bias = np.atleast_1d(self.attributes["intercept_"])
        if weights.shape != (len(bias), self.attributes["n_features_in_"]):
            raise ValueError("its weights have the wrong shape")
        self.linear = (weights, bias)
        for name in BY_ROW:
            self.attributes.pop(name, None)

    @cached_property
    def estimator(self) -> Any:
        return build_estimator(self.content)

    @property
    def is_naive_bayes(self) -> bool:
        return self.name in NAIVE_BAYES

    @property
    def needs_dense(self) -> bool:
        return self.name == "GaussianNB"

    def scores(self, X: Features) -> Vector:
        """(rows, outputs), with a single output for a number or for two classes. Naive Bayes' are log-probabilities."""
        if self.linear:
            return linear_scores(X, *self.linear)
        method = self.estimator.predict_log_proba if self.is_naive_bayes else self.estimator.decision_function
        return method(as_dense(X) if self.needs_dense else X).reshape(X.shape[0], -1)

    def weights(self) -> Weights | None:
        """A weight for each feature and output, and the biases; None for a model that is not linear in its features."""
        if self.name == "MultinomialNB":
            weights = self.attributes["feature_log_prob_"]
            bias = self.attributes["class_log_prior_"]
            return weights - weights.mean(0), bias - bias.mean()
        if not self.linear and hasattr(self.estimator, "coef_") and len(self.attributes["classes_"]) == 2:
            return np.asarray(self.estimator.coef_), self.estimator.intercept_  # the linear kernel
        return self.linear

    def own_calibration(self) -> Calibration | None:
        """For a model whose scores are log-probabilities already. Two classes' scores are −z and z, hence the half."""
        if self.name == LINEAR_MODELS["logistic"].estimator:
            return Calibration(0.5 if len(self.attributes["classes_"]) == 2 else 1.0)
        return Calibration(1.0) if self.is_naive_bayes else None
