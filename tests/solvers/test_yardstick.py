import numpy as np
import pytest
import scipy.optimize

from torchgd.formulas import losses
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.yardstick import Yardstick, best_constant

LOSSES = [losses.LOGISTIC, losses.SOFTMAX, losses.HINGE, losses.SQUARED_HINGE, losses.SQUARED, losses.huber(0.5)]


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.name)
@pytest.mark.parametrize("intercept", [True, False])
def test_no_constant_does_better_than_the_best(loss, intercept):
    random = np.random.default_rng(0)
    y = random.choice(3, 200, p=[0.7, 0.2, 0.1]) if loss.takes_classes else random.lognormal(size=(200, 3))
    rows, zero = MemoryRows(np.zeros((200, 1)), y, 3, random.random(200)), np.zeros((3, 1))
    best = best_constant(Objective(loss, Penalty(1.0), intercept), rows)

    def value(bias):
        return rows.loss(loss, (zero, bias)).sum()

    lowest = scipy.optimize.minimize(value, np.zeros(3), method="Powell").fun if intercept else value(np.zeros(3))
    assert best.values.sum() == pytest.approx(value(best.bias))
    assert best.values.sum() == pytest.approx(lowest, rel=1e-5)


def test_a_squared_loss_on_classes_has_the_constant_of_their_signs():
    rows = MemoryRows(np.zeros((4, 1)), np.array([0, 0, 1, 2]), 3)
    assert best_constant(Objective(losses.SQUARED, Penalty(0.0)), rows).bias == pytest.approx([0, -0.5, -0.5])


def test_the_gap_is_held_against_the_gain_and_the_objective_down_to_rounding():
    yardstick = Yardstick(tol=0.01, constant=100.0, floor=1e-6)
    allowed = yardstick.allowed_gap(np.array([99.0, 10.0, 0.0]))
    assert allowed == pytest.approx([0.01, 0.1, 1e-8])
    assert 0 < yardstick._replace(floor=0.0).allowed_gap(100.0) < 1e-10
