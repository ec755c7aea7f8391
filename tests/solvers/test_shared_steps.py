"""The line search and the conjugate gradients that the solvers share."""

import numpy as np
import pytest

from torchgd.formulas.line_search import Trial
from torchgd.solvers.conjugate_gradients import Search, advance, begin
from torchgd.solvers.line_search import search_line


@pytest.mark.parametrize("wall", [1e-9, 0.3, 50])
@pytest.mark.parametrize("stiffness", [1, 1e12])
def test_a_search_ends_where_rows_cross_their_margin(wall, stiffness):
    tried = []

    def along(length):
        beyond = max(0, length - wall)
        tried.append(length)
        return Trial(length, stiffness * beyond**2 - length, 2 * stiffness * beyond - 1)

    length = search_line(along, slope=-1, noise=0, flatness=0.1)
    assert length == tried[-1] and len(tried) <= 20
    assert along(length).rise < 0 and along(length).slope >= -0.1


def test_a_search_goes_by_the_slope_where_rounding_hides_the_rise():
    assert search_line(lambda t: Trial(t, 0.0, 100 * t - 1), slope=-1, noise=1e3, flatness=0.1) == pytest.approx(
        0.01, 0.5
    )


def test_conjugate_gradients_solve_a_system_and_count_their_gain():
    random = np.random.default_rng(0)
    X, b = random.normal(size=(30, 6)) * 10.0 ** np.arange(6), random.normal(size=6)
    A = X.T @ X
    search = Search(np.zeros(6), b.copy(), np.zeros(6), A.diagonal().copy())
    norm, gained = begin(search), 0
    for _ in range(6):
        norm, gain = advance(search, A @ search.direction, norm)
        gained += gain
    np.testing.assert_allclose(search.solution, np.linalg.solve(A, b), rtol=1e-8)
    assert gained == pytest.approx(b @ search.solution / 2)
