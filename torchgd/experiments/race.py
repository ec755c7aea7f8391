"""Every way to the minimum of one problem, from one start to one finish line.

An evaluation is one pass over the rows: a loss, a gradient, a sweep of coordinate descent, or forming the matrix of
the normal equations.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.optim import Optimizer

from torchgd import DivergenceError, LossSurface, Run, fit, grid_search, optim, suggest_lr
from torchgd.estimators import LinearRegressor
from torchgd.experiments.problem import START, LeastSquaresProblem
from torchgd.history import CustomRule
from torchgd.optim.grid import GridTooLarge
from torchgd.plot.style import BLUE, VERMILION, finish, literal, new_figure
from torchgd.report.terminal import Section
from torchgd.training.surface import point_of

Record: TypeAlias = dict[str, Any]  # one method's result, as --json prints it

GRADIENT = "gradient descent (SGD)"
COORDINATE = "coordinate descent"
MOST_ITERATIONS = 10**7
DIRECTIONS = 4  # of a stochastic estimate
GRID_ROWS_PER_SECOND = 5e7  # to refuse a grid that would take too long
BARS = {  # by whether the method arrived
    True: {"color": BLUE, "label": "reached the finish line"},
    False: {"color": "white", "edgecolor": VERMILION, "hatch": "///", "label": "stopped short of it"},
}


class Outcome(NamedTuple):
    """Where a method stopped, as (b, w₁, w₂, …), and what that took."""

    point: NDArray[np.float64]
    evaluations: int
    seconds: float
    iterations: int = 1


class OutOfTime(Exception):
    """Ends a step that alone takes longer than the limit."""


class Race:
    """The finish line is a loss within `tol` for each row of the optimum's.

    Args:
        seconds: how long an iterative method may go on.
    """

    def __init__(self, problem: LeastSquaresProblem, tol: float, seconds: float, seed: int) -> None:
        self._problem = problem
        self._seconds = seconds
        self._seed = seed
        self._surface = LossSurface(problem.model(), problem.X, problem.y, "sum")
        self._optimum = self._solve("normal").point
        self._solve("newton")  # so that loading its code is not timed
        self.least = self._loss(self._optimum)
        self.goal = self.least + tol * len(problem.y)

    def _loss(self, point: NDArray[np.float64] | Tensor) -> float:
        return float(self._surface(point[None]))

    def results(self) -> Iterator[Record]:
        """A record of each method. One that could not run has only its name, and why it is "left_out"."""
        methods = {
            "normal equations": partial(self._solve, "normal"),
            "Newton's method": partial(self._solve, "newton"),
            COORDINATE: partial(self._timed_to_goal, self._sweep),
            **{name: partial(self._descent, *settings) for name, settings in self._optimizers().items()},
            "grid search": partial(self._grid, points=200, zooms=0),
            "grid search, zooming": partial(self._grid, points=40, zooms=4),
        }
        for name, method in methods.items():
            try:
                point, evaluations, seconds, _ = method()
            except (GridTooLarge, DivergenceError, OutOfTime) as error:
                yield {"method": name, "left_out": str(error)}
                continue
            # Where features depend on each other there are many optima, and this is the distance to the nearest.
            distance = float(np.linalg.norm((point - self._optimum) @ self._problem.curvatures.directions))
            record = {"loss": self._loss(point), "distance": distance, "evaluations": evaluations, "seconds": seconds}
            yield {"method": name, **record, "arrived": record["loss"] <= self.goal}

    def table(self, records: Sequence[Record]) -> Section:
        """Of the methods that ran. Those that stopped short of the finish line are marked *."""
        rows = [
            {
                "method": record["method"],
                "final loss": f"{record['loss']:.10g}" + ("" if record["arrived"] else " *"),
                "distance": f"{record['distance']:.1e}",
                "evaluations": f"{record['evaluations']:,}",
                "time": f"{1000 * record['seconds']:,.1f} ms",
            }
            for record in records
        ]
        return Section(f"{self._problem.name}: the least J = SSE/2 is {self.least:.10g}", rows, left=["method"])

    def picture(self, records: Sequence[Record]) -> Figure:
        """The evaluations and the time of the methods that ran, as bars."""
        records = sorted(records, key=lambda record: (not record["arrived"], record["evaluations"]))
        names, arrived, evaluations, seconds = (
            np.array([record[key] for record in records]) for key in ("method", "arrived", "evaluations", "seconds")
        )
        figure, (work, time) = new_figure(None, None)
        figure.set_figwidth(11)
        for panel, values, style in ((work, evaluations, "{:,.0f}"), (time, 1000 * seconds, "{:,.1f}")):
            for outcome in sorted(set(arrived), reverse=True):
                places = np.flatnonzero(arrived == outcome)
                panel.bar_label(panel.barh(places, values[places], **BARS[outcome]), fmt=style, padding=3, size=9)
            panel.set(xscale="log", xlim=(values.min() / 2, values.max() * 8), ylim=(len(names) - 0.4, -0.6))
        work.set(title="Work", xlabel="passes over the rows", yticks=range(len(names)), yticklabels=names)
        time.set(title="Time", xlabel="milliseconds", yticks=range(len(names)), yticklabels=[])
        settings = (
            f"{literal(self._problem.name)}: to J = {self.goal:.8g}, where the least is {self.least:.8g}, from all "
            f"weights at {START}, in at most {self._seconds:g} s each"
        )
        return finish(figure, settings)

    def _optimizers(self) -> dict[str, tuple[Callable[..., Optimizer], float | None]]:
        """With the rates that theory gives for this curvature; None leaves the choice to `suggest_lr`."""
        curvatures = self._problem.curvatures.values
        least, largest = curvatures[0], curvatures[-1]
        total = curvatures.sum()
        size = len(self._optimum)
        seed = self._seed
        estimated = partial(optim.EstimatedGradientDescent, directions=DIRECTIONS, seed=seed)
        return {
            GRADIENT: (optim.SGD, min(2 / (largest + least), 1.9 / largest)),
            "momentum (SGDM)": (optim.SGDM, 1 / largest),
            "Adagrad": (optim.Adagrad, None),
            "Adam": (optim.Adam, None),
            "constant-step descent": (optim.ConstantStepDescent, 0.1),
            # These two rates give the largest fall that can be expected of a step on the steepest slope.
            "stochastic estimate": (estimated, 1 / (largest + total / DIRECTIONS)),
            "gradient random search": (
                partial(optim.GradientRandomSearch, seed=seed),
                (size + 2) / (total + 2 * largest),
            ),
            "random search": (partial(optim.RandomSearch, seed=seed), 1.0),
        }

    def _timed_to_goal(self, method: Callable[[int, list[CustomRule]], Outcome]) -> Outcome:
        """Count the iterations to the finish line first. Watching for it, and compiling, are then not timed."""
        method(1, [])

        def done(run: Run) -> bool:
            # A solver's history holds the loss after an iteration, and that of `fit` the loss before it.
            loss = self._loss(point_of(run.model)) if run.optimizer else run.history.loss[-1]
            return loss <= self.goal or run.history.seconds[-1] > self._seconds

        watched = method(MOST_ITERATIONS, [CustomRule(done)])
        return method(watched.iterations, [])

    def _solve(self, solver: str) -> Outcome:
        started = perf_counter()
        solved = LinearRegressor(solver=solver).fit(self._problem.X, self._problem.y)
        return Outcome(np.r_[solved.intercept_, solved.coef_], solved.n_iter_, perf_counter() - started)

    def _sweep(self, sweeps: int, rules: list[CustomRule]) -> Outcome:
        """The estimator starts from zero and eliminates its bias. Fitting the start's errors undoes both advantages."""
        design = self._problem.design
        start = self._problem.start
        started = perf_counter()
        solver = LinearRegressor(solver="coordinate", fit_intercept=False, tol=1e-12, max_iter=sweeps, callbacks=rules)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solver.fit(design, self._problem.y - design @ start)
        return Outcome(start + solver.coef_, solver.n_iter_, perf_counter() - started, solver.n_iter_)

    def _descent(self, kind: Callable[..., Optimizer], lr: float | None) -> Outcome:
        X, y = self._problem.X, self._problem.y
        model = self._problem.model()
        lr = float(lr or suggest_lr(model, kind(model.parameters()), X, y, None, reduction="sum"))
        if kind is optim.ConstantStepDescent:  # a round tries about ten moves along every axis
            started = perf_counter()
            model.loss(X, y)
            seconds = 10 * len(self._optimum) * (perf_counter() - started)
            if seconds > 2 * self._seconds:
                raise OutOfTime(f"One round of the axes would take about {seconds:.2g} s. See --seconds.")

        def descend(epochs: int, rules: list[CustomRule]) -> Outcome:
            started = perf_counter()
            model = self._problem.model()
            optimizer = kind(model.parameters(), lr=lr)
            epochs = fit(model, optimizer, X, y, epochs, None, reduction="sum", stop=rules).epochs
            evaluations = getattr(optimizer, "evaluations", epochs)
            return Outcome(point_of(model).numpy(), evaluations, perf_counter() - started, epochs)

        return self._timed_to_goal(descend)

    def _grid(self, points: int, zooms: int) -> Outcome:
        affordable = max(1, int(self._seconds * GRID_ROWS_PER_SECOND / len(self._problem.y)))
        started = perf_counter()
        found = grid_search(self._surface, self._problem.box, points, zooms, max_evaluations=affordable)
        return Outcome(found.point.numpy(), found.evaluations, perf_counter() - started)


def verdict(records: Sequence[Record]) -> str:
    """Whether exact coordinate descent beat gradient descent."""
    by_name = {record["method"]: record for record in records}
    coordinate = by_name[COORDINATE]
    gradient = by_name[GRADIENT]
    if "left_out" in gradient:
        return "Exact coordinate descent beats gradient descent here, which diverged."
    if coordinate["arrived"] and gradient["arrived"]:
        lead = gradient["evaluations"] - coordinate["evaluations"]
        facts = f"{coordinate['evaluations']:,} against {gradient['evaluations']:,} evaluations"
    else:
        lead = gradient["loss"] - coordinate["loss"]
        facts = f"a loss of {coordinate['loss']:.10g} against {gradient['loss']:.10g} in the time allowed"
    if lead == 0:
        outcome = "ties with"
    elif lead > 0:
        outcome = "beats"
    else:
        outcome = "loses to"
    return f"Exact coordinate descent {outcome} gradient descent here: {facts}."
