"""The linear models in their users' terms, for the estimators and `torchgd train` alike. It needs no scikit-learn."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torchgd.formulas import losses
from torchgd.formulas.losses import Loss
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.arrays import Weights
from torchgd.solvers.solution import Solution


class LinearSpec(NamedTuple):
    """What a linear model minimises. The fields but the first are its estimator's parameters.

    Attributes:
        estimator: the class of `torchgd.estimators` that stands for it in a model file.
        loss: "squared", "huber", "hinge", "squared_hinge" or "logistic".
        C, alpha: the weight of the loss, or if C is None that of the penalty.

    Example:
        >>> LINEAR_MODELS["logistic"].with_parameters({"C": 4, "verbose": True}).objective(classes=3).penalty.strength
        0.25
    """

    estimator: str
    loss: str
    C: float | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    delta: float | None = None
    fit_intercept: bool = True

    def with_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """With the values of those parameters that bear on the objective."""
        return self._replace(**{name: parameters[name] for name in self._fields[1:] if name in parameters})

    def objective(self, classes: int, strength: float | None = None) -> Objective:
        """For so many classes, which for a regression is 0. A `strength` of the penalty stands in for C or alpha."""
        if strength is None:
            strength = self.alpha if self.C is None else 1 / self.C
        return Objective(self._loss(classes), Penalty(strength, self.l1_ratio), self.fit_intercept)

    def _loss(self, classes: int) -> Loss:
        if self.loss == "huber":
            return losses.huber(self.delta)
        if self.loss == "logistic":
            return losses.SOFTMAX if classes > 2 else losses.LOGISTIC
        return {"squared": losses.SQUARED, "hinge": losses.HINGE, "squared_hinge": losses.SQUARED_HINGE}[self.loss]


LINEAR_MODELS = {  # by the names that --model takes
    "svm": LinearSpec("LinearSVMClassifier", "squared_hinge", C=1.0),
    "logistic": LinearSpec("LogisticRegression", "logistic", C=1.0),
    "adaline": LinearSpec("AdalineClassifier", "squared"),
    "regression": LinearSpec("LinearRegressor", "squared"),
}


def weight_attributes(found: Weights, flat: bool = False) -> dict[str, Any]:
    """Weights under scikit-learn's names. They are `flat` for a regression whose target was a single vector."""
    weights, bias = found
    if flat:
        return {"coef_": weights[0], "intercept_": float(bias[0]), "n_features_in_": weights.shape[1]}
    return {"coef_": weights, "intercept_": bias, "n_features_in_": weights.shape[1]}


def fitted_attributes(solution: Solution, loss: Loss, total_weight: float, flat: bool = False) -> dict[str, Any]:
    """What a model keeps of a solver's result, from rows of this total weight."""
    attributes = weight_attributes(solution.found, flat)
    attributes["n_samples_seen_"] = float(total_weight)
    attributes["duality_gap_"] = solution.gap
    if loss.parameters:
        (attributes["delta_"],) = loss.parameters
    return attributes
