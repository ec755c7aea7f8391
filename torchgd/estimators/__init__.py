"""Estimators with scikit-learn's interface. Each minimises a stated objective by whatever gets there first."""

from torchgd.estimators.cross_validation import LinearRegressorCV, LinearSVMClassifierCV, LogisticRegressionCV
from torchgd.estimators.least_squares import AdalineClassifier, LinearRegressor
from torchgd.estimators.logistic import LogisticRegression
from torchgd.estimators.svm import KernelSVMClassifier, LinearSVMClassifier
from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.solvers.svm.margins import InseparableError

__all__ = [
    "AdalineClassifier",
    "CollapsedWeightsWarning",
    "InseparableError",
    "KernelSVMClassifier",
    "LinearRegressor",
    "LinearRegressorCV",
    "LinearSVMClassifier",
    "LinearSVMClassifierCV",
    "LogisticRegression",
    "LogisticRegressionCV",
]
