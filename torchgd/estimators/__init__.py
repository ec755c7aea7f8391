"""Estimators with scikit-learn's interface. Each minimises a stated objective by whatever gets there first."""

from torchgd.estimators.kernel_svm import KernelSVMClassifier
from torchgd.estimators.least_squares import AdalineClassifier, LinearRegressor
from torchgd.estimators.linear_svm import CollapsedWeightsWarning, LinearSVMClassifier
from torchgd.estimators.linear_svm_cv import LinearSVMClassifierCV
from torchgd.solvers.svm.margins import InseparableError

__all__ = [
    "AdalineClassifier",
    "CollapsedWeightsWarning",
    "InseparableError",
    "KernelSVMClassifier",
    "LinearRegressor",
    "LinearSVMClassifier",
    "LinearSVMClassifierCV",
]
