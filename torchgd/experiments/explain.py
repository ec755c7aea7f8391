"""The descents that `torchgd explain` runs on a problem, the pictures that it draws of them, and what each shows."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from html import escape
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.animation import Animation
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch.optim import Optimizer

from torchgd import DivergenceError, History, estimators, fit, plot
from torchgd.experiments.problem import START, LeastSquaresProblem
from torchgd.nn import Adaline
from torchgd.optim import SGD, SGDM, Adagrad, Adam
from torchgd.plot.files import PictureFolder, data_url
from torchgd.plot.style import batches
from torchgd.training.surface import point_of

PATH_POINTS = 1000  # on a path, by default
MOST_POINTS = 100_000
CURVE_EPOCHS = 60
SLICE_EPOCHS = 12
ADAGRAD_LR = 0.5  # the length of its first step, whatever the curvature
ADAM_LR = 0.1  # likewise; lower, since its later steps do not shrink as Adagrad's do
RATE_SHARES = 0.01, 0.1, 0.5, 1.1  # of the rate 2/L at which descent begins to diverge
SVM_C = 10
KERNELS = ("linear", "rbf", "poly", "sigmoid")
PAGE_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Gradient descent in pictures</title>
<style>
body { font: 18px/1.5 sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em } img { max-width: 100% }
</style>
<h1>Gradient descent in pictures</h1>"""


def _rounded(rate: float) -> float:
    """To two digits, as the pictures state it."""
    return float(f"{rate:.2g}")


class Illustration(NamedTuple):
    file: str
    drawing: Figure | Animation
    title: str
    text: str


class Lesson:
    """One problem's descents and pictures. A setting that is None is chosen to suit the problem.

    Args:
        by_step: draw a point for each step, and not for each epoch. By default, whenever an epoch has several steps.
    """

    def __init__(
        self,
        problem: LeastSquaresProblem,
        lr: float | None = None,
        momentum: float = 0.9,
        batch_size: int | None = None,
        epochs: int | None = None,
        by_step: bool | None = None,
        seed: int = 0,
    ) -> None:
        self._problem = problem
        self._data = (problem.X, problem.y)
        self._given_lr = lr
        self._momentum = momentum
        self._seed = seed
        self._classifies = bool((np.abs(problem.y) == 1).all())
        self.title = problem.name if problem.features else f"The worked example with {problem.name.replace('-', ' ')}"
        rows = len(problem.y)
        self._batch_size = min(batch_size or rows, rows)
        self._stochastic = self._batch_size < rows
        self._by_step = self._stochastic if by_step is None else by_step
        points_in_epoch = ceil(rows / self._batch_size) if self._by_step else 1
        self._epochs = epochs or ceil(PATH_POINTS / points_in_epoch)
        if self._epochs * points_in_epoch > MOST_POINTS:
            raise ValueError(f"a path can have at most {MOST_POINTS:,} points, so lower --epochs")

        # A batch's curvature is at most that of all the rows, and at most the sum of its rows' squared lengths.
        lengths = np.sort(np.square(problem.design).sum(1))[::-1]
        self._highest_stable_lr = 2 / min(problem.curvatures.values[-1], lengths[: self._batch_size].sum())
        self._batch_lr = lr or problem.lr or _rounded(0.2 / problem.curvatures.values[-1])
        self._lr = self._batch_lr
        self._sgdm_lr = self._batch_lr
        if self._stochastic and not lr:
            # The noise shows at a high rate. Momentum multiplies a rate's effect by 1/(1 − momentum).
            self._lr = _rounded(self._highest_stable_lr / 2)
            self._sgdm_lr = _rounded(self._highest_stable_lr / 2 * (1 - momentum))
        solved = estimators.LinearRegressor().fit(*self._data)
        self._best = problem.model(np.r_[solved.intercept_, solved.coef_])
        features = [f"{name[:25]}, standardised" for name in problem.features]
        self._names = plot.Names(features, problem.target, problem.classes)

    def introduction(self) -> str:
        rows, width = self._problem.X.shape
        unnamed = "x" if width == 1 else "x₁ and x₂"
        features = " and ".join(self._problem.features) or unnamed
        return (
            f"The model gives each of {rows:,} rows a score z = w·x + b from {features}, and tries to make it match "
            f"{self._problem.target}. Its loss is half the sum of the squared errors, J = ½ Σ (z − y)². Gradient "
            f"descent starts with every weight at {START}, and each step moves the weights against the slope of J, "
            f"by the slope times the learning rate lr. Here there {'is' if self._batch_size == 1 else 'are'} "
            f"{batches(self._batch_size, rows)}. An epoch is one pass over the rows."
        )

    def _fit(self, model: Adaline, optimizer: Optimizer, epochs: int, size: int, *traces: plot.Trace) -> History:
        """A descent that diverges is worth drawing too."""
        try:
            return fit(model, optimizer, *self._data, epochs, size, reduction="sum", seed=self._seed, callbacks=traces)
        except DivergenceError as error:
            assert error.history
            return error.history

    def _paths(self) -> dict[str, plot.Trace]:
        optimizers: dict[str, Callable[..., Optimizer]] = {
            "SGD": partial(SGD, lr=self._lr),
            "SGDM": partial(SGDM, lr=self._sgdm_lr, momentum=self._momentum),
            "Adagrad": partial(Adagrad, lr=ADAGRAD_LR),
            "Adam": partial(Adam, lr=ADAM_LR),
        }
        traces = {name: plot.Trace(steps=self._by_step) for name in optimizers}
        for name, kind in optimizers.items():
            model = self._problem.model()
            self._fit(model, kind(model.parameters()), self._epochs, self._batch_size, traces[name])
        return traces

    def pictures(self) -> Iterator[Illustration]:
        traces = self._paths()
        yield from self._landscapes(traces)
        yield from self._lines(traces["SGD"])
        yield from self._rates()
        if self._classifies:
            yield from self._margins()

    def _landscapes(self, traces: Mapping[str, plot.Trace]) -> Iterator[Illustration]:
        scene = (self._best, *self._data, traces)
        text = (
            "Each point of the floor is one choice of weights, and the height above it is the loss. The star is the "
            "minimum. The logarithmic scale, below, shows the bottom of the valley, which looks flat on the linear one."
        )
        if self._best.in_features > 1:
            text += " The bias is held at its best value, so the paths are seen in projection."
        yield Illustration("surface.png", plot.loss_surface(*scene), "The loss is a landscape", text)

        text = (
            "SGD steps straight downhill, and slows down as the ground flattens. SGDM adds a share of its last step, "
            "the momentum, so it can overshoot, but it gathers speed along a flat valley. Adagrad divides each "
            "weight's step by the size of that weight's past slopes. Adam does both: it has momentum, and divides by "
            "the size of the recent slopes."
        )
        if self._stochastic:
            text += (
                " Each step sees only some rows, whose slope is not quite that of all the rows. So the paths zigzag, "
                "and keep moving around the minimum. A lower rate or a larger batch makes that noise smaller."
            )
        if diverged := [name for name, trace in traces.items() if trace.diverged]:
            text += f" At this rate {' and '.join(diverged)} diverged, and only the first steps are drawn."
        yield Illustration("contours.png", plot.loss_contours(*scene), "The same landscape from above", text)
        yield Illustration(
            "path.gif",
            plot.path_animation(*scene),
            "The descent in motion",
            "The first frames are one step or epoch apart. Later ones skip ever more, since a descent slows down.",
        )
        # The bias stays at 1, and the first weight starts on the side that leaves it a way to go.
        width = self._best.in_features
        first_weight = START if point_of(self._best)[1] > 0.5 else -START
        model = self._problem.model(np.r_[1, first_weight, np.zeros(width - 1)])
        only_the_first = model.weight.new_tensor([1, 0][:width])
        model.weight.register_hook(lambda gradient: gradient * only_the_first)
        trace = plot.Trace()
        self._fit(model, SGD([model.weight], self._batch_lr), SLICE_EPOCHS, len(self._problem.y), trace)
        yield Illustration(
            "slice.png",
            plot.weight_slice(model, *self._data, trace),
            "One weight",
            "With the other weights held still, the loss is a parabola and its derivative is a straight line. The step "
            "is the derivative times −lr, so it is zero at the minimum. Here every step uses all the rows.",
        )

    def _lines(self, trace: plot.Trace) -> Iterator[Illustration]:
        shape = "line" if self._best.in_features == 1 else "plane"
        classes = " A row is put in class +1 where z ≥ 0." if self._classifies else ""
        yield Illustration(
            "activation.png",
            plot.activation(self._best, *self._data, names=self._names),
            f"The {shape} at the minimum",
            f"Each point of the landscape is a {shape} through the data, and this is the best one. The green bars are "
            f"the errors, and the loss is half the sum of their squares.{classes}",
        )
        yield Illustration(
            "line.gif",
            plot.line_animation(self._best, *self._data, trace, names=self._names),
            f"The {shape} in motion",
            "This is the path of SGD again, seen among the rows" + (", from above." if shape == "plane" else "."),
        )

    def _rates(self) -> Iterator[Illustration]:
        rates = {_rounded(share * self._highest_stable_lr) for share in RATE_SHARES}
        if self._given_lr:
            rates.add(self._given_lr)
        histories = {}
        for lr in sorted(rates):
            model = self._problem.model()
            histories[f"lr = {lr:g}"] = self._fit(model, SGD(model.parameters(), lr), CURVE_EPOCHS, self._batch_size)
        limit = "No step overshoots by more than it gains" if self._stochastic else "SGD converges only"
        yield Illustration(
            "rates.png",
            plot.loss_curves(histories),
            "The learning rate",
            f"A low rate is slow, and a high one overshoots. {limit} while lr is below 2/L = "
            f"{self._highest_stable_lr:.3g}, where L is the greatest curvature of the loss that a step can meet.",
        )
        model = self._problem.model()
        options: dict[str, Any] = {"reduction": "sum", "seed": self._seed, "epochs": CURVE_EPOCHS}
        yield Illustration(
            "rate-finder.png",
            plot.rate_curve(model, SGD(model.parameters()), *self._data, self._batch_size, **options),
            "Finding a rate",
            f"The curve for {CURVE_EPOCHS} epochs shows where the last picture's curves end, for many more rates. "
            "torchgd.suggest_lr chooses a rate from trials of its own length, the other curve. The more steps a "
            "descent takes, the lower the rate that is still enough.",
        )

    def _margins(self) -> Iterator[Illustration]:
        machines = {kernel: _kernel_svm(kernel, self._problem.X).fit(*self._data) for kernel in KERNELS}
        yield Illustration(
            "margin.png",
            plot.margin(machines["linear"], *self._data, names=self._names),
            "The margin",
            "A support vector machine looks for the widest empty band between the classes. Only the ringed rows, on or "
            "inside that margin, decide where it lies. C is the price of a row inside the margin.",
        )
        yield Illustration(
            "kernels.png",
            plot.boundaries(machines, *self._data, names=self._names),
            "Kernels",
            "A kernel replaces the dot product of two rows by another measure of their likeness, which lets the "
            "boundary bend. All four have the same C, and the first is the last picture's.",
        )


def _kernel_svm(kernel: str, X: NDArray[np.float64]) -> estimators.KernelSVMClassifier:
    """γ keeps the sigmoid's argument small, since it is flat elsewhere; c = 1 gives the polynomial its lower terms."""
    gamma = 1 / (np.square(X).sum(1).mean() or 1) if kernel in ("poly", "sigmoid") else "scale"
    coef0 = {"poly": 1.0, "sigmoid": -1.0}.get(kernel, 0.0)
    return estimators.KernelSVMClassifier(C=SVM_C, kernel=kernel, gamma=gamma, coef0=coef0, random_state=0)


def explain(lessons: Mapping[str, Lesson], folder: PictureFolder) -> Iterator[Path]:
    """Write each lesson's pictures into the subfolder of its name, and last the page. Yields each file."""
    page = [PAGE_HEAD]
    for part, lesson in lessons.items():
        page += [f"<h2>{escape(lesson.title)}</h2>", f"<p>{escape(lesson.introduction())}</p>"]
        for name, drawing, title, text in lesson.pictures():
            file = folder.add(drawing, Path(part, name), tag=f"{part or 'explain'}/{Path(name).stem}")
            yield file
            page += [f"<h3>{escape(title)}</h3>", f"<p>{escape(text)}</p>"]
            page.append(f'<img src="{data_url(file)}" alt="{escape(title)}">')  # inside, so the page can travel alone
    index = folder.path / "index.html"
    index.write_text("\n".join([*page, "</html>\n"]), encoding="utf-8", errors="backslashreplace")
    yield index
