"""`to_sklearn`: the fitted scikit-learn estimator that predicts as one of ours does, and needs no torchgd to load.

A twin also gets the parameters that describe the same objective, so fitting it again gives about the same model.
"""

import inspect
from copy import deepcopy
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import linear_model, svm
from sklearn.base import BaseEstimator
from sklearn.preprocessing import LabelBinarizer

from torchgd.formulas.penalties import Penalty

# The fitted attributes that mean the same on both sides.
SHARED = (
    *("coef_", "intercept_", "classes_", "n_features_in_", "feature_names_in_", "n_iter_"),
    *("alpha_", "alphas_", "l1_ratio_", "mse_path_", "dual_gap_", "best_score_", "scale_"),
)


def namesake(estimator: BaseEstimator) -> BaseEstimator:
    """scikit-learn's class of the same name, with the parameters that the two have in common."""
    names = (kind.__name__ for kind in type(estimator).__mro__ if kind.__module__.startswith("torchgd."))
    name = next(names)
    kind = getattr(svm, name, None) or getattr(linear_model, name)
    # Our solvers are not theirs; and where the defaults are the same, theirs may be spelt another way by now.
    ours, theirs = inspect.signature(type(estimator)).parameters, inspect.signature(kind).parameters
    given = {name: getattr(estimator, name) for name in ours.keys() & theirs.keys() - {"solver"}}
    return kind(**{name: value for name, value in given.items() if repr(value) != repr(ours[name].default)})


def logistic_twin(penalty: Penalty, **options: Any) -> BaseEstimator:
    if penalty.l1:
        options |= {"solver": "saga", "l1_ratio": penalty.l1_ratio}
        if linear_model.LogisticRegression().get_params().get("penalty") == "l2":  # before 1.8, l1_ratio needs it
            options["penalty"] = "elasticnet"
    return linear_model.LogisticRegression(C=_C(penalty), **options)


def linear_svm_twin(penalty: Penalty, **options: Any) -> BaseEstimator:
    """LinearSVC has no elastic net, which matters only if the twin is fitted again."""
    return svm.LinearSVC("l1" if penalty.l1_ratio == 1 else "l2", C=_C(penalty), **options)


def regression_twin(penalty: Penalty, loss: str, rows: float, outputs: int, fit_intercept: bool) -> BaseEstimator:
    """Its penalty is for so many rows."""
    if loss == "huber":
        if outputs > 1:
            raise ValueError("This model has no twin: scikit-learn's HuberRegressor predicts a single target.")
        return linear_model.HuberRegressor(alpha=penalty.strength, fit_intercept=fit_intercept)
    if not penalty.strength:
        return linear_model.LinearRegression(fit_intercept=fit_intercept)
    if not penalty.l1:
        return linear_model.Ridge(penalty.strength, fit_intercept=fit_intercept)
    if not penalty.l2:
        return linear_model.Lasso(penalty.strength / rows, fit_intercept=fit_intercept)
    return linear_model.ElasticNet(penalty.strength / rows, l1_ratio=penalty.l1_ratio, fit_intercept=fit_intercept)


def _C(penalty: Penalty) -> float:
    return 1 / penalty.strength if penalty.strength else np.inf


def with_linear_fit(twin: BaseEstimator, ours: BaseEstimator) -> BaseEstimator:
    fitted = {name: deepcopy(value) for name, value in vars(ours).items() if name in SHARED}
    if isinstance(twin, linear_model.RidgeClassifier):
        twin._label_binarizer = LabelBinarizer(pos_label=1, neg_label=-1).fit(ours.classes_)
    if isinstance(twin, linear_model.LogisticRegression) and "n_iter_" in fitted:
        fitted["n_iter_"] = np.array([fitted["n_iter_"]], np.int32)
    vars(twin).update(fitted)
    return twin


def with_kernel_fit(twin: svm.SVC, ours: BaseEstimator) -> svm.SVC:
    """SVC predicts from private attributes. A fit of one row for each class sets those that ours does not replace."""
    classes = len(ours.classes_)
    if len(ours.intercept_) != classes * (classes - 1) // 2 or len(ours.dual_coef_) != classes - 1:
        raise ValueError(
            "This model has no twin: it has a machine for each class against the rest, and SVC has one for each pair "
            "of classes. Fit it again."
        )
    vectors, beta = ours.support_vectors_.astype(np.float64), np.array(ours.dual_coef_, order="C")
    placeholders = scipy.sparse.eye(classes, vectors.shape[1], format="csr")
    parameters = twin.get_params()
    twin.set_params(C=1.0, gamma=ours.gamma_, class_weight=None, max_iter=-1, verbose=False)
    twin.fit(placeholders if scipy.sparse.issparse(vectors) else placeholders.toarray(), ours.classes_)
    twin.set_params(**parameters)

    if scipy.sparse.issparse(vectors):
        vectors = scipy.sparse.csr_matrix(vectors).sorted_indices()
        vectors.indices, vectors.indptr = vectors.indices.astype(np.int32), vectors.indptr.astype(np.int32)
        beta = _with_every_entry(beta)
    else:
        vectors = np.ascontiguousarray(vectors)
    sign = -1 if classes == 2 else 1  # LIBSVM's score speaks for a pair's first class
    twin.support_vectors_ = vectors
    twin.support_ = ours.support_.astype(np.int32)
    twin._n_support = ours.n_support_.astype(np.int32)
    twin.dual_coef_, twin._dual_coef_ = beta, sign * beta
    twin.intercept_, twin._intercept_ = ours.intercept_.copy(), sign * ours.intercept_
    twin.shape_fit_ = getattr(ours, "shape_fit_", vectors.shape)
    if hasattr(ours, "feature_names_in_"):
        twin.feature_names_in_ = ours.feature_names_in_.copy()
    return twin


def _with_every_entry(matrix: np.ndarray) -> scipy.sparse.csr_matrix:
    """LIBSVM reads a sparse model's coefficients as a full array, so its zeros must be stored."""
    stored = scipy.sparse.csr_matrix(np.ones_like(matrix))
    stored.data = matrix.ravel()
    return stored
