"""What all the estimators share: parameters' checks, labels, and warnings."""

import warnings
from functools import cache
from numbers import Integral, Real
from os import PathLike
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions

from torchgd.devices import choose_device
from torchgd.estimators import inputs
from torchgd.matrix.arrays import Vector

NON_NEGATIVE = Interval(Real, 0, None, closed="left")
L1_RATIO = [Interval(Real, 0, 1, closed="both")]
CLASS_WEIGHT = [dict, StrOptions({"balanced"}), None]


class Estimator(BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "tol": [NON_NEGATIVE],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "device": "no_validation",  # torch checks any other than "cpu"
        "verbose": ["verbose"],
        "logdir": [str, PathLike, None],
        "callbacks": [list, tuple],
    }
    tol: float
    max_iter: int
    random_state: Any

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments as they are, which is all that scikit-learn lets it do."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """scikit-learn would read the constructor's signature at every fit, which takes a fifth of a small one."""
        return super()._get_param_names()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def _begin_fit(self, X: Any) -> Any:
        """Check the parameters and X. A fit that fails must not leave parts of the last one to be taken for its own."""
        self._validate_params()
        if self.device != "auto":
            choose_device(self.device)
        for name in [name for name in vars(self) if name.endswith("_") and name != "feature_names_in_"]:
            delattr(self, name)
        return inputs.checked_features(self, X, reset=True)

    def _fitted_features(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")
        return inputs.checked_features(self, X, reset=False, training=False)

    def _seed(self) -> int:
        """Without a `random_state` it is 0, so that the same data gives the same model."""
        if self.random_state is None or isinstance(self.random_state, Integral):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(1 << 31))

    def _warn_short(self, shortfall: str) -> None:
        more = (
            "raise max_iter or tol"
            if self.n_iter_ >= self.max_iter
            else "raise the penalty, since progress had stalled"
        )
        message = f"{type(self).__name__} stopped after {self.n_iter_} iterations {shortfall}."
        warnings.warn(f"{message} Scale the features, or {more}.", ConvergenceWarning, stacklevel=2)


class Classifier(ClassifierMixin, Estimator):
    """One output for two classes, and otherwise one for each class against the rest."""

    class_weight: Any

    @property
    def _outputs(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _labels(self, X: Any, y: Any, sample_weight: Any) -> tuple[NDArray[np.intp], Vector | None]:
        """Set `classes_`. Returns each row's class index, and its weight with its class's."""
        self.classes_, labels = inputs.encode(inputs.checked_labels(self, y, X.shape[0]))
        weights = inputs.checked_weights(sample_weight, X)
        weights = inputs.with_class_weights(self.class_weight, self.classes_, labels, weights)
        inputs.require_two_classes(labels, weights)
        return labels, weights

    def _encoded(self, y: Any, rows: int) -> NDArray[np.intp]:
        return inputs.encode(inputs.checked_labels(self, y, rows), self.classes_)[1]

    def _best_outputs(self, X: Any) -> NDArray[np.int64]:
        return self._scores(X).argmax(1)

    def _class_indices(self, X: Any) -> NDArray[np.integer]:
        return self._best_outputs(X) if self._outputs > 1 else (self._scores(X)[:, 0] > 0).view(np.uint8)

    def decision_function(self, X: Any) -> Vector:
        """The scores: (rows,) for two classes, where a positive one means `classes_[1]`, or (rows, classes)."""
        scores = self._scores(self._fitted_features(X))
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """Each row's class."""
        indices = self._class_indices(self._fitted_features(X))
        return self.classes_[indices]
