"""Estimators with scikit-learn's interface. Each minimises a stated objective by whatever gets there first."""

from torchgd.estimators.cross_validation import LinearRegressorCV, LinearSVMClassifierCV, LogisticRegressionCV
from torchgd.estimators.huber import HuberRegressor
from torchgd.estimators.lasso import ElasticNet, Lasso
from torchgd.estimators.lasso_cv import ElasticNetCV, LassoCV, lasso_path
from torchgd.estimators.least_squares import AdalineClassifier, LinearRegressor
from torchgd.estimators.logistic import LogisticRegression
from torchgd.estimators.ridge import LinearRegression, Ridge, RidgeClassifier
from torchgd.estimators.ridge_cv import RidgeCV
from torchgd.estimators.svc import SVC, LinearSVC
from torchgd.estimators.svm import KernelSVMClassifier, LinearSVMClassifier
from torchgd.formulas.losses import CollapsedWeightsWarning
from torchgd.solvers.svm.margins import InseparableError

__all__ = [
    "SVC",
    "AdalineClassifier",
    "CollapsedWeightsWarning",
    "ElasticNet",
    "ElasticNetCV",
    "HuberRegressor",
    "InseparableError",
    "KernelSVMClassifier",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LinearRegressor",
    "LinearRegressorCV",
    "LinearSVC",
    "LinearSVMClassifier",
    "LinearSVMClassifierCV",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Ridge",
    "RidgeCV",
    "RidgeClassifier",
    "lasso_path",
]
