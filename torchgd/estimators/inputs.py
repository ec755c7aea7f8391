"""Check what users pass to an estimator, with scikit-learn's rules and messages.

Its checks take longer than a small fit, so arrays that plainly pass go round them. Whoever next sums over X finds
any NaN or infinity there.
"""

import sys
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_array, column_or_1d, validate_data

from torchgd.matrix.arrays import Features, Vector, require_finite

MOST_FEATURES = 1 << 31
PLAIN_TYPES = (np.ndarray, scipy.sparse.csr_array, scipy.sparse.csr_matrix)


def from_torch(data: Any) -> Any:
    """A tensor as an array or a SciPy matrix; anything else as it is."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(data, torch.Tensor)):
        return data
    from torchgd.nn.inputs import as_array, as_tensor

    return as_array(as_tensor(data.detach(), "X"))


def checked_features(estimator: BaseEstimator, X: Any, reset: bool, training: bool = True) -> Features:
    """A float32 or float64 array, or such a CSR matrix in canonical form. Types that float32 holds become float32."""
    X = from_torch(X)
    plain = type(X) in PLAIN_TYPES and X.ndim == 2 and X.size and X.dtype.kind in "biuf"
    fitted_width = getattr(estimator, "n_features_in_", None)  # a model whose weights were set by hand has none
    if plain and not hasattr(estimator, "feature_names_in_") and (reset or X.shape[1] == fitted_width):
        estimator.n_features_in_ = X.shape[1]
    else:
        X = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    if X.dtype not in (np.float32, np.float64):
        X = X.astype(np.float32 if np.can_cast(X.dtype, np.float32) else np.float64)
    if scipy.sparse.issparse(X):
        if X.shape[1] >= MOST_FEATURES:
            raise ValueError(f"X has {X.shape[1]:,} features, and the limit is {MOST_FEATURES - 1:,}.")
        X.check_format()
        if training and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    return X


def _require_y(estimator: BaseEstimator, y: Any) -> Any:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return from_torch(y)


def _require_rows(y: Any, rows: int) -> Any:
    if len(y) != rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: [{rows}, {len(y)}]")
    return y


def checked_labels(estimator: BaseEstimator, y: Any, rows: int) -> NDArray[Any]:
    y = _require_y(estimator, y)
    kind = y.dtype.kind if type(y) is np.ndarray and y.ndim == 1 else "other"
    if not (kind in "biuU" or (kind == "f" and np.isfinite(y).all() and (y == y.round()).all())):
        y = column_or_1d(y, warn=True)
        if not (y.dtype == object and all(type(label) is str for label in y)):
            check_classification_targets(check_array(y, dtype=None, ensure_2d=False, input_name="y"))
    return _require_rows(y, rows)


def checked_targets(estimator: BaseEstimator, y: Any, rows: int) -> Vector:
    y = _require_y(estimator, y)
    if not (type(y) is np.ndarray and y.ndim in (1, 2) and y.size and y.dtype.kind in "biuf"):
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    y = y.astype(float, copy=False)
    require_finite(np.einsum("i,i", y.ravel(), y.ravel()), y, "y")
    return _require_rows(y, rows)


def checked_weights(sample_weight: ArrayLike | None, X: Features) -> Vector | None:
    if sample_weight is None:
        return None
    weights = _check_sample_weight(from_torch(sample_weight), X, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return np.array(weights)


def encode(y: NDArray[Any], classes: NDArray[Any] | None = None) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The sorted classes, unless they are given, and each row's index among them."""
    if y.dtype == object:  # sorting all the rows would compare them in Python
        classes = np.array(sorted(set(y)), object) if classes is None else classes
        numbers = {label: number for number, label in enumerate(classes.tolist())}
        labels = np.array([numbers.get(label, -1) for label in y], np.intp)
        known = labels >= 0
    else:
        classes = np.unique(y) if classes is None else classes
        labels = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        known = classes[labels] == y
    if not known.all():
        raise ValueError(f"y has the label {y[~known][0]!r}, which is not among the classes {classes.tolist()}.")
    return classes, labels
