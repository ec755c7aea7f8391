"""One way in to every linear solver: choose the method that suits the objective and the rows, and run it.

| Method | Takes | Rows |
|---|---|---|
| newton, lbfgs (`smooth`) | any smooth loss, with an L2 penalty | anywhere |
| sgd, sgdm, adagrad (`descent`) | whatever another method takes, to measure it against; no L1 | anywhere |
| normal, cg, coordinate (`least_squares`) | the squared loss, with an L2 penalty | in memory |
| dual, newton (`svm`) | the hinge and the squared hinge, with an L2 penalty or a hard margin | in memory |
| dual (`dual`) | the logistic loss and softmax, with an L2 penalty, where `dual.choice` says so | in memory |
| lasso, proximal (`l1`) | any smooth loss, with an L1 or elastic-net penalty or positive weights | in memory |

A few long rows are first given fewer features (`row_space`).
The modules that need Numba or torch are imported only when they are chosen.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from torchgd.formulas.losses import HINGE, SQUARED, SQUARED_HINGE
from torchgd.formulas.objective import Objective
from torchgd.matrix.arrays import Weights
from torchgd.matrix.rows import MemoryRows, Rows
from torchgd.progress import Watcher
from torchgd.runtime.devices import LOGISTIC_SOLVER, SVM_SOLVER, choose_device
from torchgd.solvers import least_squares
from torchgd.solvers.dual.choice import stiffness, suits_dual
from torchgd.solvers.robust import ROUND_ITERATIONS, with_threshold
from torchgd.solvers.row_space import row_space_of
from torchgd.solvers.smooth.newton import is_small, solve_by_newton
from torchgd.solvers.smooth.plan import NEWTON_STEPS, pass_work, plan_for
from torchgd.solvers.smooth.solver import solve_smooth
from torchgd.solvers.solution import GRADIENT_METHODS, Checkpoint, Settings, Solution, Task
from torchgd.solvers.svm.certificate import solve_certified

SolveFunction: TypeAlias = Callable[[Task], Solution]

SVM_METHODS = ("dual", "newton")
LOADING_WORK = 1.5e10  # about the half second that compiled code takes to load
MOST_SCORES = 1 << 22  # rows times outputs. The compiled solvers keep eight numbers for each
TALL = 1 << 19  # rows. Dual ascent visits them at random, which is slow once their α and labels outgrow the cache


class PreparedFit(NamedTuple):
    """A fit that is ready to run, with the name of the method that it starts with."""

    method: str
    solver: SolveFunction
    task: Task

    def run(self, watcher: Watcher, checkpoint: Checkpoint | None = None) -> Solution:
        """A fit that resumes from the checkpoint ends exactly as it would have. Only methods that stream use it."""
        return self.solver(self.task._replace(watcher=watcher, checkpoint=checkpoint))


def _refusal(objective: Objective, method: str, where: str = "") -> ValueError:
    penalty = " with an L1 penalty" if objective.penalty.l1 else ""
    if objective.penalty.positive:
        penalty = " with positive=True"
    solver = "no solver takes" if method == "auto" else f"the solver {method!r} does not take"
    return ValueError(f"{solver} the {objective.loss.name.replace('_', ' ')} loss{penalty}{where}")


def require_streamable(objective: Objective, settings: Settings) -> None:
    """Raise unless passes over the rows are enough."""
    by_passes = settings.method in ("auto", "newton", *GRADIENT_METHODS)
    if not (by_passes and objective.loss.curvature and objective.penalty.is_smooth):
        raise _refusal(objective, settings.method, " on streamed rows")


def _repays_loading(objective: Objective, rows: MemoryRows, settings: Settings) -> bool:
    """L-BFGS takes some dozens of passes, and on wide rows about ten for each unit in the root of their stiffness."""
    if settings.expects_more_fits:
        return True
    plan = plan_for(objective, rows)
    passes = 30.0
    if plan.exact:
        passes = NEWTON_STEPS * (1 + plan.cost)
    elif len(rows.y) <= rows.features:
        passes += 10 * stiffness(objective, rows) ** 0.5
    return passes * pass_work(rows.outline, rows.outputs) > LOADING_WORK


def _takes_dual(objective: Objective, rows: MemoryRows, settings: Settings) -> bool:
    if settings.method != "auto" or settings.device != "cpu" or settings.passes or objective.loss.margin:
        return False
    return suits_dual(objective, rows) and _repays_loading(objective, rows, settings)


def takes_compiled_svm(objective: Objective, rows: MemoryRows, settings: Settings) -> bool:
    """Whether a problem in memory goes to the SVM's own solvers, rather than to the smooth one."""
    if objective.loss not in (HINGE, SQUARED_HINGE) or not objective.penalty.is_smooth:
        return False
    if settings.method != "auto":
        return settings.method in SVM_METHODS
    if not (objective.loss.curvature and objective.penalty.l2):
        return True
    many_scores = len(rows.y) * rows.outputs > MOST_SCORES
    # On tall rows the smooth solver starts from a sample's optimum, and needs few passes. A proof costs it more, and
    # on few features the compiled Newton's method is then as quick.
    is_tall = rows.outputs == 1 and len(rows.y) >= TALL
    if settings.device != "cpu" or (is_tall and (rows.features > 256 or not settings.certify)):
        return False
    return settings.certify or (not many_scores and _repays_loading(objective, rows, settings))


def _with_device(objective: Objective, rows: Rows, settings: Settings) -> Settings:
    """The settings, with the device chosen. A GPU helps the smooth solver to classify dense rows that it can keep."""
    loss, saving = objective.loss, 0.0
    smooth = loss.curvature and loss.takes_classes and objective.penalty.is_smooth and settings.method == "auto"
    if settings.device == "auto" and smooth and isinstance(rows, MemoryRows) and rows.outline.dense:
        saving = (SVM_SOLVER if loss.margin else LOGISTIC_SOLVER).saving(rows.X.size * rows.outputs)
    return replace(settings, device=choose_device(settings.device, saving))


def _choose(objective: Objective, rows: Rows, settings: Settings) -> tuple[str, SolveFunction]:
    (loss, penalty, _), method = objective, settings.method
    if not isinstance(rows, MemoryRows):
        require_streamable(objective, settings)
    if not penalty.is_smooth:
        if method not in ("auto", "coordinate") or not loss.curvature:
            raise _refusal(objective, method)
        if loss is SQUARED:
            from torchgd.solvers.l1.lasso import solve_lasso

            return "lasso", solve_lasso
        from torchgd.solvers.l1.proximal import solve_proximal

        return "proximal", solve_proximal
    if method in GRADIENT_METHODS:
        return method, _descend
    if isinstance(rows, MemoryRows):
        if loss is SQUARED and method in ("auto" if settings.device == "cpu" else "", *least_squares.METHODS):
            return least_squares.choose_solver(objective, rows, settings)
        if takes_compiled_svm(objective, rows, settings):
            from torchgd.solvers.svm import linear

            return linear.first_method(objective, rows, settings), linear.solve_svm
        if _takes_dual(objective, rows, settings):
            from torchgd.solvers.dual.solver import solve_dual

            return "dual", partial(solve_dual, otherwise=_solve_smoothly)
    if method not in ("auto", "newton") or not loss.curvature:
        raise _refusal(objective, method)
    return _choose_smooth(objective, rows, settings)


def _choose_smooth(objective: Objective, rows: Rows, settings: Settings) -> tuple[str, SolveFunction]:
    if settings.device == "cpu" and not settings.certify and is_small(objective, rows):
        return "newton", solve_by_newton
    name = "newton" if plan_for(objective, rows).exact else "lbfgs"
    return name, solve_certified if settings.certify else solve_smooth


def _solve_smoothly(task: Task) -> Solution:
    _, solver = _choose_smooth(task.objective, task.rows, task.settings)
    return solver(task)


def _descend(task: Task) -> Solution:
    """Gradient descent proves nothing of itself, so it is measured against a bound from the quickest method."""
    from torchgd.solvers.descent import descend

    settings = replace(task.settings, method="auto", tol=task.tol / 4, max_iter=1000, passes=None, device="cpu")
    return descend(task, solve(task.objective, task.rows, settings))


def settled(objective: Objective, rows: Rows, settings: Settings) -> tuple[Objective, Weights | None]:
    """The objective with any parameter that is left to the data filled in, and weights to start from if that fits."""
    if None not in objective.loss.parameters:
        return objective, None
    rough = Settings(tol=1e-3, max_iter=ROUND_ITERATIONS, seed=settings.seed, device=settings.device)
    return with_threshold(objective, rows, lambda own, start: solve(own, rows, rough, start).found)


def prepare(objective: Objective, rows: Rows, settings: Settings, start: Weights | None = None) -> PreparedFit:
    """Choose the device, the loss's parameters and the method. Some methods can use a `start` near the optimum."""
    settings = _with_device(objective, rows, settings)
    objective, near = settled(objective, rows, settings)
    task = Task(objective, rows, settings, start or near, Watcher(), None)
    # Least squares has its own way with wide rows, and a fit with a start may need only a few passes.
    is_free_choice = settings.method == "auto" and settings.device == "cpu" and not settings.passes
    if is_free_choice and objective.loss is not SQUARED and not task.start and (space := row_space_of(objective, rows)):
        method, solver = _choose(objective, space.rows, settings)
        return PreparedFit(method, partial(space.solve, solver=solver), task)
    return PreparedFit(*_choose(objective, rows, settings), task)


def solve(
    objective: Objective,
    rows: Rows,
    settings: Settings | None = None,
    start: Weights | None = None,
    checkpoint: Checkpoint | None = None,
) -> Solution:
    """Minimise the objective over the rows, unwatched.

    Example:
        >>> import numpy as np
        >>> from torchgd.formulas.losses import LOGISTIC
        >>> from torchgd.formulas.penalties import Penalty
        >>> rows = MemoryRows(np.array([[0.0], [1], [3], [4]]), np.array([0, 0, 1, 1]), outputs=1)
        >>> solution = solve(Objective(LOGISTIC, Penalty(1.0)), rows)
        >>> solution.converged, (-solution.bias / solution.weights).round(6).item()
        (True, 2.0)
    """
    return prepare(objective, rows, settings or Settings(), start).run(Watcher(), checkpoint)
