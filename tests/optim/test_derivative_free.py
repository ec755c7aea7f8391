import io
import math
from functools import partial

import pytest
import torch
from pytest import approx

from torchgd import DivergenceError, fit, suggest_lr
from torchgd.nn import Adaline
from torchgd.optim import SGD, ConstantStepDescent, EstimatedGradientDescent, GradientRandomSearch, RandomSearch

OPTIMIZERS = {
    "constant step": ConstantStepDescent,
    "estimate": partial(EstimatedGradientDescent, lr=0.05, directions=3),
    "estimate on axes": partial(EstimatedGradientDescent, lr=0.05, directions="axes"),
    "gradient random": partial(GradientRandomSearch, lr=0.3),
    "random": RandomSearch,
}
X, Y = [[1.0], [2], [6], [8], [10]], [-1, -1, 1, 1, 1]


@pytest.fixture(params=OPTIMIZERS)
def make(request):
    return OPTIMIZERS[request.param]


def point(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def bowl(*parameters):
    return lambda: sum((p - 0.7).abs().square().sum().double().cpu() for p in parameters)


def run(optimizer, closure, steps):
    return [optimizer.step(closure).item() for _ in range(steps)]


def test_fit_drives_them_on_batches_without_a_gradient(make):
    """How near they get to the worked optimum is tested through `torchgd race`."""
    model = Adaline(1, dtype=torch.float64)
    history = fit(model, make(model.parameters(), lr=0.001), X, Y, 5, 3, reduction="sum")
    assert history.steps == 10
    assert model.loss(X, Y, "sum") < 2.5  # that of zero weights
    assert model.weight.grad is None


def test_fit_takes_a_loss_that_has_no_gradient():
    class Mistakes(Adaline):
        def loss(self, X, y):
            return (self.predict(X) != y).double().mean()

    model = Mistakes(1)
    fit(model, RandomSearch(model.parameters(), shortest=1), X, Y, 300, None)
    assert model.accuracy(X, Y) == 1


def test_fit_reports_divergence_and_a_rate_can_be_suggested():
    model = Adaline(1, dtype=torch.float64)
    optimizer = GradientRandomSearch(model.parameters(), lr=10)
    assert suggest_lr(model, optimizer, X * 200, Y * 200, None) < 0.5
    with pytest.raises(DivergenceError):
        fit(model, optimizer, X * 200, Y * 200, 100, None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_parameters_of_any_shape_and_type_move_and_frozen_ones_do_not(make, device):
    moving = [
        torch.zeros((), device=device),
        torch.zeros(2, 2, dtype=torch.float64).T,
        torch.zeros(1, dtype=torch.complex64, device=device),
        torch.zeros(0),
    ]
    frozen, resting = torch.zeros(1), point(0.0)
    groups = [{"params": [frozen, *(p.requires_grad_() for p in moving)]}, {"params": [resting], "lr": 0}]
    losses = run(make(groups), bowl(*moving), 150)
    assert losses[-1] < losses[0] / 50
    assert frozen.item() == resting.item() == 0


def test_a_closure_written_for_lbfgs_serves(make):
    p = point(0.0)
    optimizer = make([p])

    def closure():
        optimizer.zero_grad()
        (loss := bowl(p)()).backward()
        return loss

    assert run(optimizer, closure, 30)[-1] < 0.01


def test_resuming_from_a_saved_state_takes_the_same_steps(make):
    p = point(0.123, -2.0)
    whole, file = make([p]), io.BytesIO()
    run(whole, bowl(p), 6)
    torch.save(whole.state_dict(), file)
    q = point(*p.tolist())
    resumed = make([q], lr=123)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert run(resumed, bowl(q), 10) == run(whole, bowl(p), 10)
    assert torch.equal(p, q)
    assert resumed.evaluations == whole.evaluations


@pytest.mark.parametrize("kind", [EstimatedGradientDescent, GradientRandomSearch, RandomSearch])
def test_the_seed_alone_decides_the_steps(kind):
    def losses(seed):
        p = point(0.0, 0.0)
        torch.rand(1)
        return run(kind([p], seed=seed), bowl(p), 10)

    assert losses(1) == losses(1) != losses(2)


@pytest.mark.parametrize("failing_call", [1, 2, 4])
def test_a_closure_that_raises_leaves_parameters_and_state_exactly(make, failing_call):
    p = point(0.1, 1e-17, -0.0)
    optimizer, before, calls = make([p]), p.detach().clone(), []

    def closure():
        calls.append(None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return -len(calls)  # every probe looks like progress

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    assert torch.equal(p.detach().view(torch.int64), before.view(torch.int64))
    assert optimizer.evaluations == 0


@pytest.mark.parametrize("beyond", [math.nan, -math.inf])
def test_a_point_without_a_finite_loss_is_never_accepted(make, beyond):
    p = point(0.0)
    optimizer = make([p])
    for _ in range(40):
        optimizer.step(lambda: bowl(p)() if p <= 0.35 else beyond)
        assert p <= 0.35
    assert p > 0.3


def test_a_slope_without_a_bottom_ends_the_step():
    p = point(0.0)
    ConstantStepDescent([p], lr=1, max_moves=7).step(lambda: p.sum())
    assert p.item() == -7


def test_the_estimate_along_the_axes_is_the_finite_difference_gradient():
    def f(w):
        return (w.sin() * w.flip(0)).sum()

    p, delta = point(0.3, -1.2, 2.0), 1e-3
    (estimate,) = EstimatedGradientDescent([p], directions="axes", delta=delta).estimate(lambda: f(p))
    assert estimate.tolist() == [((f(p + delta * axis) - f(p)) / delta).item() for axis in torch.eye(3).double()]


def test_the_mean_of_many_random_estimates_approaches_the_gradient():
    p = point(0.3, -1.2, 2.0)
    optimizer, gradient = EstimatedGradientDescent([p], directions=4), 2 * (p.detach() - 0.7)
    estimates = torch.stack([optimizer.estimate(bowl(p))[0] for _ in range(500)])
    assert (estimates - gradient).norm(dim=1).mean() > 0.4 * gradient.norm()
    assert (estimates.mean(0) - gradient).norm() < 0.06 * gradient.norm()


def test_dropout_does_not_pass_for_a_slope():
    p = point(*[1.0] * 20)
    optimizer = EstimatedGradientDescent([p], directions="axes")
    first, second = (optimizer.estimate(lambda: torch.dropout(p, 0.5, True).sum())[0] for _ in range(2))
    assert set(first.round(decimals=4).tolist()) == {0, 2}
    assert not torch.allclose(first, second)


def test_random_search_sometimes_leaves_a_local_minimum_that_gradient_descent_stays_in():
    def wells(w):
        return (w * w - 1) ** 2 + 0.3 * w  # the deeper one is near −1

    def escapes(seed):
        p = point(1.2)
        optimizer = RandomSearch([p], lr=2.5, shortest=0.01, seed=seed)
        for _ in range(20):
            optimizer.step(lambda: wells(p.item()))
        return p.item() < 0

    p = point(1.2)
    descent = SGD([p], lr=0.05, fused=False)
    for _ in range(100):
        descent.zero_grad()
        wells(p).backward()
        descent.step()
    assert p.item() == approx(0.96, abs=0.01)
    assert 5 < sum(map(escapes, range(50))) < 45


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: RandomSearch([p], lr=-1), "learning rate"),
        (lambda p: RandomSearch([p], shortest=0), "shortest"),
        (lambda p: RandomSearch([p], seed=-1), "seed"),
        (lambda p: RandomSearch([{"params": [p], "seed": 1}]), "Only lr"),
        (lambda p: ConstantStepDescent([p], shrink=1), "shrink"),
        (lambda p: ConstantStepDescent([p], max_moves=0), "max_moves"),
        (lambda p: EstimatedGradientDescent([p], directions="axis"), "directions"),
        (lambda p: GradientRandomSearch([p], delta=0), "delta"),
        (lambda p: RandomSearch([p.detach()]).step(bowl(p)), "frozen"),
        (lambda p: RandomSearch([p]).step(lambda: None), "one number"),
        (lambda p: RandomSearch([p]).step(lambda: p), "one number"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(point(0.0, 0.0))
