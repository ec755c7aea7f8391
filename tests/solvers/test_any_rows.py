"""Every source of rows reaches the optimum that an outside solver finds, and says truly how far off it is."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import huber as huber_of
from scipy.special import logsumexp, softmax

from torchgd.formulas import losses
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix import rows as rows_module
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.runtime import parallel
from torchgd.runtime.ranks import ALONE
from torchgd.solvers.linear import solve
from torchgd.solvers.ridge import choose_ridge
from torchgd.solvers.smooth import plan
from torchgd.solvers.solution import Settings

# Each loss, with its sum and its slopes written a second time, for SciPy.
LOSSES = {
    "squared": (losses.SQUARED, lambda z, y: (np.sum((z - y) ** 2) / 2, z - y)),
    "huber": (losses.huber(0.5), lambda z, y: (huber_of(0.5, z - y).sum(), (z - y).clip(-0.5, 0.5))),
    "squared hinge": (
        losses.SQUARED_HINGE,
        lambda z, y: (np.sum((1 - y * z).clip(0) ** 2), -2 * y * (1 - y * z).clip(0)),
    ),
    "logistic": (losses.LOGISTIC, lambda z, y: (np.logaddexp(0, -y * z).sum(), -y * np.exp(-np.logaddexp(0, y * z)))),
    "softmax": (losses.SOFTMAX, lambda z, y: (logsumexp(z, 1).sum() - z[y > 0].sum(), softmax(z, 1) - (y > 0))),
}


def targets_of(y, outputs):
    return y[:, None] if y.dtype.kind == "f" else np.where(y[:, None] == np.arange(max(2, outputs))[-outputs:], 1.0, -1)


def value_at(name, X, y, strength, weights, bias):
    return LOSSES[name][1](X @ weights.T + bias, targets_of(y, len(bias)))[0] + strength / 2 * np.sum(weights**2)


def optimum(name, X, y, outputs, strength):
    """By SciPy's L-BFGS, in coordinates that make the problem easy."""
    A, Y = np.column_stack([X - X.mean(0), np.ones(len(X))]), targets_of(y, outputs)
    ridge = np.append(np.full(X.shape[1], strength), 0)
    basis = np.linalg.inv(np.linalg.qr(np.vstack([A, np.diag(ridge**0.5)]), mode="r"))

    def value_and_gradient(v):
        w = basis @ v.reshape(-1, outputs)
        value, slopes = LOSSES[name][1](A @ w, Y)
        return value + ridge @ np.sum(w**2, 1) / 2, (basis.T @ (A.T @ slopes + ridge[:, None] * w)).ravel()

    options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 3000, "maxcor": 30}
    return minimize(
        value_and_gradient, np.zeros(len(basis) * outputs), jac=True, method="L-BFGS-B", options=options
    ).fun


def in_shards(X, y, outputs, count, ranks=ALONE):
    parts = np.array_split(np.arange(len(y)), count)
    return Rows(lambda index: (X[parts[index]], y[parts[index]], None), count, X.shape[1], outputs, ranks)


def on_two_ranks(X, y, outputs, work):
    """Two threads stand for the processes, with a third of the rows and the rest."""
    barrier, sent = threading.Barrier(2, timeout=20), [None, None]

    def run(rank):
        def gather(value):
            sent[rank] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, sent))
            barrier.wait()
            return values

        own = np.split(np.arange(len(y)), [len(y) // 3])[rank]
        return work(in_shards(X[own], y[own], outputs, 1 + rank, SimpleNamespace(size=2, gather=gather)))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.fixture
def as_if_large(monkeypatch):
    """Take the ways of a large problem: sampled curvature, float32, and an end at the tolerance."""
    monkeypatch.setattr(plan, "FREE_WORK", 0)


def made_up(name, seed, decades, correlation, density, rare, ordered, rows=400, features=12):
    rng = np.random.default_rng(seed)
    outputs = 3 if name == "softmax" or (name == "squared hinge" and seed % 2) else 1
    plain = rng.normal(size=(rows, features)) * (rng.random((rows, features)) < density)
    plain[:, :2] = rng.normal(size=(rows, 2))
    scores = plain @ rng.normal(size=(features, outputs)) + rng.normal(size=(rows, outputs))
    if not LOSSES[name][0].takes_classes:
        y = scores[:, 0] + 100
    elif outputs == 1:
        y = (scores[:, 0] > np.quantile(scores, 0.97 if rare else 0.5)).astype(int)
    else:
        y = (scores - rare * np.array([4, 0, 0])).argmax(1)
        y[:3] = range(3)
    plain[:, 1] += correlation * plain[:, 0] + 50 * (seed % 3)
    order = np.argsort(y, kind="stable") if ordered else np.arange(rows)
    return (plain * 10 ** rng.uniform(-decades, decades, features))[order], y[order], outputs


@given(
    name=st.sampled_from(list(LOSSES)),
    seed=st.integers(0, 10_000),
    decades=st.sampled_from([0, 2]),
    correlation=st.sampled_from([0, 30]),
    density=st.sampled_from([1, 0.1]),
    rare=st.booleans(),
    ordered=st.booleans(),
    strength=st.sampled_from([0.01, 1.0]),
    large=st.booleans(),
)
@settings(max_examples=30)
def test_memory_shards_and_ranks_reach_the_same_optimum(name, strength, large, **traits):
    X, y, outputs = made_up(name, **traits)
    best, objective = optimum(name, X, y, outputs, strength), Objective(LOSSES[name][0], Penalty(strength))
    given_X = X if traits["density"] == 1 else scipy.sparse.csr_array(X)

    def fit(rows):
        return solve(objective, rows, Settings(tol=1e-3))

    with pytest.MonkeyPatch.context() as patch:
        if large:
            patch.setattr(plan, "FREE_WORK", 0)
        ranks = on_two_ranks(given_X, y, outputs, fit)
        solutions = [fit(MemoryRows(given_X, y, outputs)), fit(in_shards(given_X, y, outputs, 3)), *ranks]
    assert_array_equal(ranks[0].weights, ranks[1].weights)
    for solution in solutions:
        value = value_at(name, X, y, strength, *solution.found)
        assert solution.converged and -1e-6 < 1 - best / value <= 1e-3
        assert solution.history[-1] == pytest.approx(value * objective.scale, rel=1e-4)


@pytest.mark.parametrize("name", ["logistic", "squared hinge"])
@pytest.mark.usefixtures("as_if_large")
def test_one_huge_value_does_not_pass_for_convergence(name):
    """Its row gives the column all its curvature, and for ten Newton steps the objective hardly moves."""
    X, y, _ = made_up(name, 0, 0, 0, 1, False, False)
    column = np.abs((2 * y - 1) @ X).argmax()
    row = (y * np.abs(X[:, column]) * (np.sign(X[:, column]) == np.sign((2 * y - 1) @ X[:, column]))).argmax()
    best = optimum(name, np.delete(X, row, 0), np.delete(y, row), 1, 1.0)
    X[row, column] *= 1e8
    solution = solve(Objective(LOSSES[name][0], Penalty(1.0)), in_shards(X, y, 1, 2))
    assert solution.converged and value_at(name, X, y, 1.0, *solution.found) < 1.01 * best


@pytest.mark.parametrize("kind", ["heavy", "correlated", "rare"])
def test_wide_rows_with_hard_numbers_stream_to_the_optimum(kind):
    rng, rows, indicators = np.random.default_rng(0), 10_000, 5000
    columns = (indicators ** rng.random(10 * rows)).astype(int)
    S = scipy.sparse.csr_array((np.ones(10 * rows), columns, np.arange(rows + 1) * 10), (rows, indicators))
    a, b, noise = rng.normal(size=(3, rows))
    numbers, y = {
        "heavy": ([np.exp(3 * a), b], a + 0.1 * noise > 0),
        "correlated": ([100 + 20 * a, 100 + 20 * a + b], b + 0.1 * noise > 0),
        "rare": ([a, b], a + b + 0.03 * noise > 3.7),
    }[kind]
    X, y = scipy.sparse.hstack([np.transpose(numbers), S], "csr", np.float32), y.astype(int)
    X.sum_duplicates()
    objective = Objective(losses.SQUARED_HINGE, Penalty(1.0))
    proved = solve(objective, MemoryRows(X, y, 1), Settings("newton", tol=1e-4, certify=True))
    streamed = solve(objective, in_shards(X, y, 1, 2))
    assert proved.converged and streamed.converged and streamed.history[-1] <= proved.bound / 0.99


@pytest.mark.parametrize("method", ["auto", "adagrad"])
@pytest.mark.usefixtures("as_if_large")
def test_resuming_from_any_pass_ends_bit_for_bit_alike(tmp_path, method):
    X, y, outputs = made_up("squared hinge", 1, 1, 30, 1, False, False)
    objective, budget = Objective(losses.SQUARED_HINGE, Penalty(1.0)), Settings(method, tol=1e-5, passes=6)

    def fit(state, dies_at=None):
        def save(new):
            saved.append(copy.deepcopy(new))
            if len(saved) == dies_at:
                raise KeyboardInterrupt

        saved = []
        checkpoint = SimpleNamespace(state=state, start=None, save=save, path=tmp_path / "checkpoint")
        try:
            return solve(objective, in_shards(X.astype("f4"), y, outputs, 3), budget, checkpoint=checkpoint)
        except KeyboardInterrupt:
            return saved[-1]

    whole = fit(None)
    assert whole.passes == 6 and not whole.converged
    for passes in (1, 4):
        resumed = fit(fit(None, dies_at=passes))
        assert_array_equal(resumed.weights, whole.weights)
        assert (resumed.history, resumed.gap) == (whole.history, whole.gap)


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.usefixtures("as_if_large")
def test_a_torch_device_runs_the_same_passes(device, name, form):
    X, y, outputs = made_up(name, 1, 0, 0, 0.3, False, False)
    rows, objective = (
        MemoryRows(form(X), y, outputs, 1.0 + np.arange(400) % 2),
        Objective(LOSSES[name][0], Penalty(1.0)),
    )
    here, there = (solve(objective, rows, Settings(tol=1e-9, device=where)) for where in ("cpu", device))
    assert there.converged and there.history[-1] == pytest.approx(here.history[-1], rel=1e-8)


@pytest.mark.parametrize(
    ("outputs", "form"), [(1, scipy.sparse.csr_array), (3, np.asarray), (35, scipy.sparse.csr_array)]
)
def test_compiled_products_are_numpys(monkeypatch, outputs, form):
    monkeypatch.setattr(rows_module, "COMPILED_WORK", 0)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70, 9001)) * (rng.random((70, 9001)) < 0.02) * (np.arange(70) > 0)[:, None]
    weights, factors = rng.normal(size=(9001, outputs)), rng.normal(size=(70, outputs)) * (np.arange(70) % 2)[:, None]

    def products(block):
        assert type(block).__name__ == "SparseBlock"
        return [block.scores(weights, 1.0), *block.column_moments(factors)]

    found = MemoryRows(form(X), np.arange(70) % outputs, outputs).sum(products)
    for ours, expected in zip(found, [X @ weights + 1, X.T @ factors, (X**2).T @ factors], strict=True):
        assert_allclose(ours, expected, atol=1e-12)


def test_what_cannot_stream_is_refused_by_name():
    rows = in_shards(np.eye(4), np.arange(4) % 2, 1, 2)
    for objective, method, message in [
        (Objective(losses.HINGE, Penalty(1.0)), "auto", "no solver takes the hinge loss on streamed rows"),
        (Objective(losses.LOGISTIC, Penalty(1.0, 0.5)), "auto", "with an L1 penalty on streamed rows"),
        (Objective(losses.SQUARED_HINGE, Penalty(1.0)), "dual", "the solver 'dual' does not take"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve(objective, rows, Settings(method))


def test_hubers_threshold_is_the_same_streamed():
    X, y, _ = made_up("huber", 0, 0, 0, 1, False, False)
    y[::50] *= 100
    objective = Objective(losses.huber(None), Penalty(0.0))
    assert_allclose(*(solve(objective, rows).weights for rows in (MemoryRows(X, y, 1), in_shards(X, y, 1, 3))), 1e-6)


@pytest.mark.parametrize(("rows", "features"), [(37, 45), (46, 45), (150, 400)])
def test_the_chosen_ridge_is_nearly_the_ideal_one_with_few_rows(rows, features):
    scores = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(rows + 1000, features))
        y = X.sum(1) + 2 * rng.normal(size=len(X))
        train = MemoryRows(X[:rows], y[:rows], 1)
        for alpha in (choose_ridge(train), 4.0):  # the noise's variance over the weights'
            weights, bias = solve(Objective(losses.SQUARED, Penalty(alpha)), train).found
            scores.append(1 - np.mean((X[rows:] @ weights[0] + bias - y[rows:]) ** 2) / y[rows:].var())
    chosen, ideal = np.reshape(scores, (-1, 2)).T
    assert chosen.min() > 0.15 and chosen.mean() > ideal.mean() - 0.05


@pytest.mark.parametrize(("rows", "features", "copies"), [(46, 45, 46), (100, 110, 15), (150, 400, 1), (150, 400, 50)])
@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copied_rows_do_not_pass_for_targets_without_noise(rows, features, copies, jitter):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    y, again = X.sum(1) + features**0.5 * rng.normal(size=rows), np.r_[:rows, :copies]
    copied = X[again] + jitter * rng.normal(size=(len(again), features))
    chosen = [choose_ridge(MemoryRows(copied, y[again], 1)), *on_two_ranks(copied, y[again], 1, choose_ridge)]
    assert chosen == 3 * [choose_ridge(MemoryRows(X, y, 1))] and chosen[0] > 1


def test_a_price_list_that_repeats_is_fitted_exactly():
    item = np.arange(150) % 30
    assert choose_ridge(MemoryRows(np.eye(30)[item], np.random.default_rng(0).normal(size=30)[item], 1)) < 1e-8


def test_the_chosen_ridge_leaves_an_exact_fit_exact_and_is_the_same_streamed():
    X, y, _ = made_up("squared", 1, 0, 0, 1, False, False)
    assert (
        choose_ridge(MemoryRows(X, y, 1))
        == choose_ridge(in_shards(X, y, 1, 3))
        == on_two_ranks(X, y, 1, choose_ridge)[1]
    )
    assert choose_ridge(MemoryRows(np.array([[-1.0], [0], [2]]), np.array([20.0, 40, 80]), 1)) < 1e-8


@pytest.mark.parametrize("features", [4, 40])
@pytest.mark.usefixtures("as_if_large")
def test_rare_classes_do_not_stop_with_all_the_other_rows_at_their_margin(features):
    """The first step puts them there, and from there the next few steps gain next to nothing."""
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 300
    X = rng.normal(size=(3000, features)) * np.where(np.arange(features) < 4, 0.1, 1e-3)
    X[:, :4] += rng.normal(size=(300, 4))[y]
    objective = Objective(losses.SQUARED_HINGE, Penalty(1.0))
    streamed, proved = (
        solve(objective, in_shards(X, y, 300, 2)),
        solve(objective, MemoryRows(X, y, 300), Settings("newton", 1e-6)),
    )
    values = [
        MemoryRows(X, y, 300).loss(objective.loss, own.found) + np.sum(own.weights**2, 1) / 2
        for own in (streamed, proved)
    ]
    assert streamed.converged and np.all(values[0] <= 1.001 * values[1])


@pytest.mark.parametrize(("outputs", "intercept"), [(1, True), (3, True), (1, False)])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_an_svm_on_far_more_features_than_rows_takes_few_passes(form, outputs, intercept):
    """As with gene expression. Every row ends at its margin, and L-BFGS would use up its thousand passes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 8000)) + rng.normal(size=(60, 5)) @ rng.normal(size=(5, 8000)) / 2 + 1
    y = (X @ rng.normal(size=(8000, max(2, outputs)))).argsort(0).argsort(0).argmax(1)
    objective, X = Objective(losses.SQUARED_HINGE, Penalty(1.0), intercept), form(X)
    proved = solve(objective, MemoryRows(X, y, outputs), Settings("dual", tol=1e-6, certify=True))
    solutions = [solve(objective, rows) for rows in (MemoryRows(X, y, outputs), in_shards(X, y, outputs, 3))]
    for solution in solutions + on_two_ranks(X, y, outputs, lambda rows: solve(objective, rows)):
        assert solution.converged and solution.passes < 30
        assert MemoryRows(X, y, outputs).objective(objective, solution.found) <= proved.bound * 1.001


def test_a_day_of_float32_timestamps_is_not_constant_near_the_boundary():
    rng = np.random.default_rng(0)
    X = np.column_stack([1.7e9 + rng.integers(86_400, size=3000), rng.normal(size=(3000, 20))]).astype(np.float32)
    y, objective = (X[:, 0] > np.median(X[:, 0])).astype(int), Objective(losses.SQUARED_HINGE, Penalty(1.0))
    single, double = (solve(objective, MemoryRows(own, y, 1)) for own in (X, X.astype(float)))
    assert single.converged and single.history[-1] == pytest.approx(double.history[-1], rel=1e-3)


def test_shards_are_shared_between_threads_and_add_up_to_the_same_bits(monkeypatch):
    X, y, outputs = made_up("logistic", 0, 2, 0, 1, False, False)
    both_at_work = threading.Barrier(2, timeout=20)

    def task(block):
        if threads > 1:
            both_at_work.wait()
        return [block.X.sum(0)]

    sums = []
    for threads in (1, 2):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        sums.append(in_shards(X, y, outputs, 8).sum(task)[0])
    assert_array_equal(*sums)
    assert_allclose(sums[0], X.sum(0))
