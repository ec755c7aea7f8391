"""Every way to the minimum of one problem, from one start to one finish line.

An evaluation is one pass over the rows: a loss, a gradient, a sweep of coordinate descent, or forming the matrix of
the normal equations.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from torch.optim import Optimizer

from torchgd import DivergenceError, LossSurface, Run, fit, grid_search, optim, suggest_lr
from torchgd.estimators import LinearRegressor
from torchgd.experiments.problem import START, Problem
from torchgd.history import CustomRule
from torchgd.optim.grid import GridTooLarge
from torchgd.report.figures.curves import race_bars
from torchgd.report.figures.style import literal
from torchgd.training.surface import point_of

GRADIENT, COORDINATE = "gradient descent (SGD)", "coordinate descent"
MOST_ITERATIONS = 10**7
DIRECTIONS = 4  # of a stochastic estimate
GRIDS = {"grid search": (200, 0), "grid search, zooming": (40, 4)}  # points on an axis, and zooms
GRID_PACE = 5e7  # rows scored in a second, to refuse a grid that would take too long


class Finish(NamedTuple):
    """Where a method stopped, as (b, w₁, w₂, …), and what that took."""

    point: NDArray[np.float64]
    evaluations: int
    iterations: int = 1


class OutOfTime(Exception):
    """Ends a step that alone takes longer than the limit."""


class Race:
    """The finish line is a loss within `tol` for each row of the optimum's.

    Args:
        seconds: how long an iterative method may go on.
    """

    def __init__(self, problem: Problem, tol: float, seconds: float, seed: int) -> None:
        self._problem, self._seconds, self._seed = problem, seconds, seed
        self._surface = LossSurface(problem.model(), problem.X, problem.y, "sum")
        self._optimum = self._solve("normal").point
        self._solve("newton")  # so that loading its code is not timed
        self.least = self._loss(self._optimum)
        self.goal = self.least + tol * len(problem.y)

    def _loss(self, point: Any) -> float:
        return float(self._surface(point[None]))

    def results(self) -> Iterator[dict[str, Any]]:
        """A record of each method. One that could not run has only its name, and why it is "left_out"."""
        for name, method in self._methods():
            try:
                timed = method()
                start = perf_counter()
                finish = timed()
                seconds = perf_counter() - start
            except (GridTooLarge, DivergenceError, OutOfTime) as error:
                yield {"method": name, "left_out": str(error)}
                continue
            # Where features depend on each other there are many optima, and this is the distance to the nearest.
            distance = np.linalg.norm((finish.point - self._optimum) @ self._problem.curvatures[1])
            loss = self._loss(finish.point)
            record = {"loss": loss, "distance": float(distance), "evaluations": finish.evaluations, "seconds": seconds}
            yield {"method": name, **record, "arrived": loss <= self.goal}

    def picture(self, records: list[dict[str, Any]]) -> Figure:
        settings = (
            f"{literal(self._problem.name)}: to J = {self.goal:.8g}, where the least is {self.least:.8g}, from all "
            f"weights at {START}, in at most {self._seconds:g} s each"
        )
        return race_bars([record for record in records if "left_out" not in record], settings)

    def _methods(self) -> Iterator[tuple[str, Callable[[], Callable[[], Finish]]]]:
        """Each one prepares when called, and returns the run to time."""
        yield "normal equations", lambda: partial(self._solve, "normal")
        yield "Newton's method", lambda: partial(self._solve, "newton")
        yield COORDINATE, partial(self._rehearsed, self._sweep)
        for name, (kind, lr) in self._optimizers().items():
            yield name, partial(self._prepare_descent, kind, lr)
        for name, (points, zooms) in GRIDS.items():
            yield name, partial(lambda *size: partial(self._grid, *size), points, zooms)

    def _optimizers(self) -> dict[str, tuple[Callable[..., Optimizer], float | None]]:
        """With the rates that theory gives for this curvature; None leaves the choice to `suggest_lr`."""
        values, seed = self._problem.curvatures[0], self._seed
        least, largest, total, size = values[0], values[-1], values.sum(), len(self._optimum)
        estimated = partial(optim.EstimatedGradientDescent, directions=DIRECTIONS, seed=seed)
        return {
            GRADIENT: (optim.SGD, min(2 / (largest + least), 1.9 / largest)),
            "momentum (SGDM)": (optim.SGDM, 1 / largest),
            "Adagrad": (optim.Adagrad, None),
            "constant-step descent": (optim.ConstantStepDescent, 0.1),
            # These two rates give the largest fall that can be expected of a step on the steepest slope.
            "stochastic estimate": (estimated, 1 / (largest + total / DIRECTIONS)),
            "gradient random search": (
                partial(optim.GradientRandomSearch, seed=seed),
                (size + 2) / (total + 2 * largest),
            ),
            "random search": (partial(optim.RandomSearch, seed=seed), 1.0),
        }

    def _rehearsed(self, method: Callable[[int, list[CustomRule]], Finish]) -> Callable[[], Finish]:
        """Count the iterations to the finish line first. Watching for it, and compiling, are then not timed."""
        method(1, [])

        def done(run: Run) -> bool:
            # A solver's history holds the loss after an iteration, and that of `fit` the loss before it.
            loss = self._loss(point_of(run.model)) if run.optimizer else run.history.loss[-1]
            return loss <= self.goal or run.history.seconds[-1] > self._seconds

        return partial(method, method(MOST_ITERATIONS, [CustomRule(done)]).iterations, [])

    def _solve(self, solver: str) -> Finish:
        solved = LinearRegressor(solver=solver).fit(self._problem.X, self._problem.y)
        return Finish(np.r_[solved.intercept_, solved.coef_], solved.n_iter_)

    def _sweep(self, sweeps: int, rules: list[CustomRule]) -> Finish:
        """The estimator starts from zero and eliminates its bias. Fitting the start's errors undoes both advantages."""
        design, start = self._problem.design, self._problem.start
        solver = LinearRegressor(solver="coordinate", fit_intercept=False, tol=1e-12, max_iter=sweeps, callbacks=rules)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            solver.fit(design, self._problem.y - design @ start)
        return Finish(start + solver.coef_, solver.n_iter_, solver.n_iter_)

    def _prepare_descent(self, kind: Callable[..., Optimizer], lr: float | None) -> Callable[[], Finish]:
        problem, model = self._problem, self._problem.model()
        lr = lr or suggest_lr(model, kind(model.parameters()), problem.X, problem.y, None, reduction="sum")
        if kind is optim.ConstantStepDescent:
            self._require_time_for(10 * len(problem.start))  # a round tries several moves along every axis
        return self._rehearsed(partial(self._descend, kind, float(lr)))

    def _require_time_for(self, evaluations: int) -> None:
        start = perf_counter()
        self._problem.model().loss(self._problem.X, self._problem.y)
        if (seconds := evaluations * (perf_counter() - start)) > 2 * self._seconds:
            raise OutOfTime(f"One round of the axes would take about {seconds:.2g} s. See --seconds.")

    def _descend(self, kind: Callable[..., Optimizer], lr: float, epochs: int, rules: list[CustomRule]) -> Finish:
        model = self._problem.model()
        optimizer = kind(model.parameters(), lr=lr)
        history = fit(model, optimizer, self._problem.X, self._problem.y, epochs, None, reduction="sum", stop=rules)
        return Finish(point_of(model).numpy(), getattr(optimizer, "evaluations", history.epochs), history.epochs)

    def _grid(self, points: int, zooms: int) -> Finish:
        affordable = max(1, int(self._seconds * GRID_PACE / len(self._problem.y)))
        found = grid_search(self._surface, self._problem.box, points, zooms, max_evaluations=affordable)
        return Finish(found.point.numpy(), found.evaluations)


def verdict(records: list[dict[str, Any]]) -> str:
    """Whether exact coordinate descent beat gradient descent."""
    by_name = {record["method"]: record for record in records}
    ours, theirs = by_name[COORDINATE], by_name[GRADIENT]
    if "left_out" in theirs:
        return "Exact coordinate descent beats gradient descent here, which diverged."
    if ours["arrived"] and theirs["arrived"]:
        lead = theirs["evaluations"] - ours["evaluations"]
        facts = f"{ours['evaluations']:,} against {theirs['evaluations']:,} evaluations"
    else:
        lead = theirs["loss"] - ours["loss"]
        facts = f"a loss of {ours['loss']:.10g} against {theirs['loss']:.10g} in the time allowed"
    outcome = "beats" if lead > 0 else "loses to" if lead < 0 else "ties with"
    return f"Exact coordinate descent {outcome} gradient descent here: {facts}."
