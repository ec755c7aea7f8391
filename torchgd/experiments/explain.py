"""The descents that `torchgd explain` runs on a problem, and the pictures that it draws of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.animation import Animation
from matplotlib.figure import Figure
from torch.optim import Optimizer

from torchgd import DivergenceError, History, estimators, fit, plot
from torchgd.experiments.problem import START, Problem
from torchgd.nn import Adaline
from torchgd.optim import SGD, SGDM, Adagrad
from torchgd.pipeline.options import Kernel
from torchgd.training.surface import point_of

PATH_EPOCHS, CURVE_EPOCHS, SLICE_EPOCHS = 1000, 60, 12
ADAGRAD_LR = 0.5  # the length of its first step, whatever the curvature
SHARES = 0.01, 0.1, 0.5, 1.1  # of the rate 2/L at which descent begins to diverge
WHOLE: dict[str, Any] = {"batch_size": None, "reduction": "sum"}


def _trace(problem: Problem, model: Adaline, optimizer: Optimizer, epochs: int) -> plot.Trace:
    trace = plot.Trace()
    fit(model, optimizer, problem.X, problem.y, epochs, **WHOLE, callbacks=[trace])
    return trace


def _history(problem: Problem, lr: float) -> History:
    model = problem.model()
    try:
        return fit(model, SGD(model.parameters(), lr=lr), problem.X, problem.y, CURVE_EPOCHS, **WHOLE)
    except DivergenceError as error:
        assert error.history
        return error.history


def pictures(problem: Problem) -> Iterator[tuple[str, Figure | Animation]]:
    """Each picture with the name of its file."""
    X, y, edge = problem.X, problem.y, 2 / problem.curvatures[0][-1]
    lr = problem.lr or float(f"{edge / 10:.2g}")
    names = plot.Names([f"{name[:25]}, standardised" for name in problem.features], problem.target, problem.classes)

    traces = {}
    for kind, rate in ((SGD, lr), (SGDM, lr), (Adagrad, ADAGRAD_LR)):
        model = problem.model()
        traces[f"{kind.__name__}, lr = {rate:g}"] = _trace(problem, model, kind(model.parameters(), rate), PATH_EPOCHS)
    solved = estimators.LinearRegressor().fit(X, y)
    best = problem.model(np.r_[solved.intercept_, solved.coef_])
    yield "surface.png", plot.loss_surface(best, X, y, traces)
    yield "contours.png", plot.loss_contours(best, X, y, traces)

    # The bias stays at 1, and the first weight starts on the side that leaves it a way to go.
    held = problem.model(np.r_[1, START if point_of(best)[1] > 0.5 else -START, np.zeros(X.shape[1] - 1)])
    held.weight.register_hook(lambda gradient: gradient * gradient.new_tensor([1, 0][: X.shape[1]]))
    yield "slice.png", plot.weight_slice(held, X, y, _trace(problem, held, SGD([held.weight], lr), SLICE_EPOCHS))
    yield "activation.png", plot.activation(best, X, y, names=names)

    rates = [float(f"{share * edge:.2g}") for share in SHARES]
    yield "rates.png", plot.loss_curves({f"lr = {rate:g}": _history(problem, rate) for rate in rates})
    model = problem.model()
    yield "rate-finder.png", plot.rate_curve(model, SGD(model.parameters()), X, y, **WHOLE)

    if (np.abs(y) == 1).all():
        svm = estimators.KernelSVMClassifier(kernel="linear", random_state=0).fit(X, y)
        yield "margin.png", plot.margin(svm, X, y, names=names)
        machines = {str(kernel): _kernel_svm(kernel, X).fit(X, y) for kernel in Kernel}
        yield "kernels.png", plot.boundaries(machines, X, y, names=names)

    yield "path.gif", plot.path_animation(best, X, y, traces)
    yield "line.gif", plot.line_animation(best, X, y, next(iter(traces.values())), names=names)


def _kernel_svm(kernel: Kernel, X: Any) -> Any:
    """γ keeps the sigmoid's argument small, since it is flat elsewhere; c = 1 gives the polynomial its lower terms."""
    gamma = 1 / (np.square(X).sum(1).mean() or 1) if kernel in (Kernel.POLY, Kernel.SIGMOID) else "scale"
    coef0 = {Kernel.POLY: 1.0, Kernel.SIGMOID: -1.0}.get(kernel, 0.0)
    return estimators.KernelSVMClassifier(C=10, kernel=str(kernel), gamma=gamma, coef0=coef0, random_state=0)
