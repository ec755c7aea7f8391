"""A few long rows are solved in the space that they span. Sparse rows never are, and so give the expected answers."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from torchgd.estimators import LinearSVMClassifier, LogisticRegression
from torchgd.formulas.losses import LOGISTIC
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.row_space import row_space_of

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def wide_rows():
    """They span less than their number would allow: two are equal, one is zero, and the columns are centred."""
    random = np.random.default_rng(0)
    X = random.normal(size=(30, 200))
    X[1] = X[0]
    X[:-1] -= X[:-1].mean(0)
    X[-1] = 0
    return X, np.arange(30) % 3, random.integers(3, size=30)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", [LogisticRegression, LinearSVMClassifier])
def test_the_weights_are_those_of_the_whole_problem(kind, intercept, dtype):
    X, y, weights = wide_rows()
    X = X.astype(dtype)
    model = kind(fit_intercept=intercept, tol=1e-10).fit(X, y, weights)
    expected = kind(fit_intercept=intercept, tol=1e-10).fit(scipy.sparse.csr_array(X.astype(float)), y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-4)


def test_validation_sees_the_original_features():
    X, y, _ = wide_rows()
    model = LogisticRegression().fit(X, y, validation=(X, y))
    assert model.history_.validation_accuracy[-1] == pytest.approx(model.score(X, y))


def test_a_column_that_would_drown_the_others_keeps_the_rows_as_they_are():
    X, y, _ = wide_rows()
    objective = Objective(LOGISTIC, Penalty(1.0))
    assert row_space_of(objective, MemoryRows(X, y % 2, 1)).rows.features == 30
    X[:, 0] *= 1e8
    assert row_space_of(objective, MemoryRows(X, y % 2, 1)) is None
