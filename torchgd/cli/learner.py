"""Which estimator the command line fits, and how. Importing this loads neither torch nor scikit-learn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any, Self

from typer import BadParameter, Option

from torchgd.cli import options

FOLDS = 5
KERNEL_CS = (0.1, 1.0, 10.0, 100.0)
FEW_FEATURES = 50
MAX_DENSE_CELLS = 200_000_000


class Kind(StrEnum):
    SVM = "svm"
    ADALINE = "adaline"
    KERNEL_SVM = "kernel-svm"
    REGRESSION = "regression"
    NAIVE_BAYES = "naive-bayes"


class Kernel(StrEnum):
    RBF = "rbf"
    POLY = "poly"
    LINEAR = "linear"
    SIGMOID = "sigmoid"


SVMS = (Kind.SVM, Kind.KERNEL_SVM)
LEAST_SQUARES = (Kind.ADALINE, Kind.REGRESSION)
TAKEN_BY = {
    "C": SVMS,
    "cv": SVMS,
    "alpha": LEAST_SQUARES,
    "kernel": (Kind.KERNEL_SVM,),
    "gamma": (Kind.KERNEL_SVM,),
    "solver": (Kind.SVM, *LEAST_SQUARES),
    "balanced": (*SVMS, Kind.ADALINE, Kind.NAIVE_BAYES),
}


@dataclass(frozen=True)
class Learner:
    """A kind of model and its settings. The fields are options of `torchgd train`."""

    model: Annotated[
        Kind | None,
        Option(case_sensitive=False, show_default="regression for a number, svm for classes", help="The model."),
    ] = None
    C: Annotated[float | None, Option("--C", "-C", show_default="1", help="An SVM's cost of a margin error.")] = None
    cv: Annotated[bool, Option("--cv", help="Choose C by cross-validation on the training rows.")] = False
    alpha: Annotated[
        float | None, Option(show_default="0, or 1 with many features", help="The ridge penalty of least squares.")
    ] = None
    kernel: Annotated[Kernel | None, Option(case_sensitive=False, show_default="rbf", help="The SVM's kernel.")] = None
    gamma: Annotated[float | None, Option(show_default="by the features' variance", help="The kernel's scale.")] = None
    solver: Annotated[str | None, Option(show_default="auto", help="A linear model's, as sgd, sgdm, adagrad.")] = None
    balanced: Annotated[bool, Option("--balanced", help="Weigh every class alike, however rare.")] = False
    device: Annotated[options.DeviceName, Option(case_sensitive=False, help="Where to fit.")] = options.DeviceName.CPU

    def __post_init__(self) -> None:
        if self.cv and self.C is not None:
            raise BadParameter("--cv chooses C, so give one or the other.")
        if self.C is not None and not self.C > 0:
            raise BadParameter("--C must be above 0.")
        for name in ("alpha", "gamma"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise BadParameter(f"--{name} must be a finite number of 0 or more.")
        for name, kinds in TAKEN_BY.items() if self.model else ():
            if getattr(self, name) is not getattr(Learner, name) and self.model not in kinds:
                raise BadParameter(f"--{name} is for --model {' or '.join(kinds)}, and this model is {self.model}.")

    def for_target(self, regression: bool) -> Self:
        return replace(self, model=self.model or (Kind.REGRESSION if regression else Kind.SVM))

    def with_C(self, X: Any, y: Any, seed: int) -> Self:
        """With the C that cross-validation on these rows chooses, if it was asked for."""
        if not self.cv:
            return self
        from sklearn.model_selection import GridSearchCV, StratifiedKFold

        from torchgd import estimators

        folds = StratifiedKFold(FOLDS, shuffle=True, random_state=seed)
        if self.model == Kind.SVM:
            settings = replace(self, solver=None)._settings(seed)  # every solver has the same optimum at a given C
            chosen = self._fit(estimators.LinearSVMClassifierCV(cv=folds, **settings), X, y).C_
        else:
            search = GridSearchCV(
                self._estimator(X, seed), {"C": KERNEL_CS}, cv=folds, refit=False, error_score="raise"
            )
            chosen = self._fit(search, X, y).best_params_["C"]
        return replace(self, C=float(chosen), cv=False)

    def fit(self, X: Any, y: Any, seed: int, callbacks: Sequence[Any] = (), label: str = "") -> Any:
        """A fitted estimator. With a `label`, the fit shows a progress bar."""
        from torchgd.report import ProgressBar

        estimator = self._estimator(X, seed)
        if self.model == Kind.NAIVE_BAYES:
            return self._fit(estimator, X if estimator.__sklearn_tags__().input_tags.sparse else _dense(X), y)
        estimator.set_params(callbacks=[*callbacks, *([ProgressBar(label)] if label else [])])
        return self._fit(estimator, X, y).set_params(callbacks=(), verbose=False)

    def _fit(self, estimator: Any, X: Any, y: Any) -> Any:
        from sklearn.utils.class_weight import compute_sample_weight

        return estimator.fit(X, y, **({"sample_weight": compute_sample_weight("balanced", y)} if self.balanced else {}))

    def device_name(self) -> str:
        return options.chosen_device(self.device)

    def _settings(self, seed: int) -> dict[str, Any]:
        given = {"C": self.C, "gamma": self.gamma, "solver": self.solver, "kernel": self.kernel and str(self.kernel)}
        return {"random_state": seed, "device": self.device_name()} | {
            key: value for key, value in given.items() if value is not None
        }

    def _estimator(self, X: Any, seed: int) -> Any:
        if self.model == Kind.NAIVE_BAYES:
            from sklearn.naive_bayes import GaussianNB, MultinomialNB

            # Both smoothings suit our features: TF-IDF values are well below a count of 1, and a category that a
            # class never has must not rule it out.
            return MultinomialNB(alpha=0.1) if X.min() >= 0 else GaussianNB(var_smoothing=1e-2)
        from torchgd import estimators

        if self.model == Kind.KERNEL_SVM:
            return estimators.KernelSVMClassifier(**self._settings(seed))
        return self.linear(X.shape[0], X.shape[1], seed)

    def linear(self, rows: int, width: int, seed: int) -> Any:
        """A linear model's estimator for a matrix of this shape, not yet fitted."""
        from torchgd import estimators

        settings = self._settings(seed)
        if self.model == Kind.SVM:
            return estimators.LinearSVMClassifier(**settings)
        # Plain least squares is exact on a narrow table, and fits the noise of a wide one or of text.
        alpha = float(width > FEW_FEATURES and 20 * width > rows) if self.alpha is None else self.alpha
        kind = estimators.AdalineClassifier if self.model == Kind.ADALINE else estimators.LinearRegressor
        return kind(alpha=alpha, **settings)


class TooLarge(ValueError):
    """This kind of model cannot take data of this size."""


def _dense(X: Any) -> Any:
    if not hasattr(X, "toarray"):
        return X
    if math.prod(X.shape) > MAX_DENSE_CELLS:
        raise TooLarge(
            f"naive Bayes on numbers needs a full matrix, and {X.shape[0]:,} rows of {X.shape[1]:,} features are over "
            f"the limit of {MAX_DENSE_CELLS:,} cells. Use --ignore on the numbers or on the text"
        )
    return X.toarray()
