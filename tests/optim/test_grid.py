import math

import pytest
import scipy.sparse
import torch
from pytest import approx

from torchgd import LossSurface, fit, grid_search
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGD

X, Y = [[1.0], [2], [6], [8], [10]], [-1, -1, 1, 1, 1]
BOX = [(-10, 10), (-1, 1)]


@pytest.fixture
def surface():
    return LossSurface(Adaline(1), X, Y, reduction="sum")


@pytest.mark.parametrize("chunk", [777, 10**6])
def test_the_worked_grid(surface, chunk):
    found = grid_search(surface, BOX, points=200, chunk=chunk)
    assert found.loss == approx(0.3456478371758288, abs=1e-15)
    assert found.point.tolist() == approx([-1.25628141, 0.26633166], abs=5e-9)
    assert found.evaluations == 40_000


def test_epoch_1767_is_the_first_to_beat_the_grid(surface):
    model = Adaline(1, dtype=torch.float64)
    for p in model.parameters():
        p.data.fill_(-0.9)
    history = fit(model, SGD(model.parameters(), lr=0.001), X, Y, 1800, None, reduction="sum")
    grid = grid_search(surface, BOX, points=200).loss
    # An epoch's loss is that of the weights which the epochs before it left.
    assert next(done for done, loss in enumerate(history.loss) if loss < grid) == 1767


def test_zooming_reaches_the_optimum_and_stays_in_the_box(surface):
    assert grid_search(surface, BOX, points=200, zooms=3).loss == approx(0.3445945946, abs=1e-10)
    assert grid_search(lambda p: p[:, 0], [(2, 3)], points=5, zooms=4).loss == 2


def test_a_hopeless_grid_is_refused_with_its_size_before_any_evaluation():
    with pytest.raises(ValueError, match=r"10\^1570 evaluations"):
        grid_search(pytest.fail, [(-1, 1)] * 785)
    with pytest.raises(ValueError, match="10,000,000,000 evaluations"):
        grid_search(pytest.fail, [(-1, 1)] * 5)


def test_a_point_without_a_finite_value_is_never_chosen():
    assert grid_search(lambda p: p[:, 0].log(), [(-1, 1)], points=5).point.item() == 0.5
    with pytest.raises(ValueError, match="not finite at any point"):
        grid_search(lambda p: p[:, 0] * math.nan, [(-1, 1)])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("form", [lambda X: X, scipy.sparse.csr_matrix])
def test_the_surface_is_the_models_loss(reduction, form):
    model, X, y = LinearSVM(3, init="random", dtype=torch.float64), torch.randn(9, 3).numpy(), torch.arange(9) % 2
    point = [model.bias.item(), *model.weight[0].tolist()]
    assert LossSurface(model, form(X), y, reduction)([point]).item() == approx(model.loss(X, y, reduction).item())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": [(1, 0), (0, 1)]}, "bounds"),
        ({"bounds": [(0, math.inf)]}, "bounds"),
        ({"bounds": [(0, 1)]}, "2 numbers in all"),
        ({"points": 3, "zooms": 1}, "4 to zoom"),
        ({"chunk": 0}, "chunk"),
        ({"function": torch.sum}, "one value for each"),
    ],
)
def test_bad_arguments_are_named(surface, arguments, message):
    with pytest.raises(ValueError, match=message):
        grid_search(**{"function": surface, "bounds": BOX} | arguments)
