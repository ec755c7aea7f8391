"""Everything else that has a peer: the other ways to the minimum, the gradient check, and model files."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from time import perf_counter
from typing import Any

import joblib
import numpy as np
import scipy.optimize
import torch
from made_up import MadeUp
from sklearn.linear_model import RidgeClassifier
from timing import OURS, Result, Row, plain_results, race

import torchgd
from torchgd import optim
from torchgd.estimators import AdalineClassifier
from torchgd.nn import Adaline, LinearSVM

# The worked example with one feature.
X, Y, START = np.array([[1.0], [2], [6], [8], [10]]), np.array([-1.0, -1, 1, 1, 1]), -0.9
DESIGN = np.c_[np.ones(len(X)), X]
MOST_EVALUATIONS = 20_000


def of_calls(works: dict[str, Callable[[], object]]) -> dict[str, Result]:
    return plain_results(race({name: partial(partial, work) for name, work in works.items()}, budget=1))


def many_epochs(epochs: int, lr: float = 0.001) -> dict[str, Result]:
    def ours() -> None:
        model = Adaline(1, dtype=torch.float64)
        for p in model.parameters():
            torch.nn.init.constant_(p, START)
        torchgd.fit(model, optim.SGD(model.parameters(), lr), X, Y, epochs, None, reduction="sum")

    def loop() -> None:
        w = np.full(2, START)
        for _ in range(epochs):
            w -= lr * (DESIGN @ w - Y).dot(DESIGN)

    return of_calls({OURS: ours, "a NumPy loop": loop})


def grid(points: int) -> dict[str, Result]:
    box = [(-10.0, 10.0), (-1.0, 1.0)]

    def ours() -> object:
        return torchgd.grid_search(torchgd.LossSurface(Adaline(1), X, Y, reduction="sum"), box, points)

    def broadcast() -> object:
        b, w = (np.linspace(*ends, points) for ends in box)
        return np.square(b[:, None, None] + (w[:, None] * X[:, 0] - Y)).sum(2).argmin()

    return of_calls({OURS: ours, "NumPy broadcasting": broadcast})


class FinishedError(Exception):
    """Ends a search from inside its loss."""


def without_gradients(make: Callable[..., Any], data: MadeUp) -> dict[str, Result]:
    """All call the same torch function, and stop at its first value within 1% of the optimum. Timed once."""
    features, y = (torch.from_numpy(array).double() for array in data.load()[:2])
    goal = 1.01 * (features @ torch.linalg.lstsq(features, y).solution - y).square().mean()

    def ours(loss: Callable[[torch.Tensor], torch.Tensor]) -> None:
        w = torch.zeros(data.features, dtype=torch.float64, requires_grad=True)
        optimizer = make([w])
        for _ in range(MOST_EVALUATIONS):
            optimizer.step(lambda: loss(w))

    def peer(method: str, loss: Callable[[torch.Tensor], torch.Tensor]) -> None:
        scipy.optimize.minimize(lambda w: loss(torch.from_numpy(w)).item(), np.zeros(data.features), method=method)

    def timed(search: Callable[..., None]) -> Result:
        values: list[torch.Tensor] = []

        def loss(w: torch.Tensor) -> torch.Tensor:
            values.append((features @ w - y).square().mean())
            if values[-1] <= goal or len(values) == MOST_EVALUATIONS:
                raise FinishedError
            return values[-1]

        start = perf_counter()
        with suppress(FinishedError):
            search(loss)
        return Result(perf_counter() - start if values[-1] <= goal else inf, f"{len(values):,} evaluations")

    searches = {OURS: ours} | {f"SciPy, {method}": partial(peer, method) for method in ("Powell", "Nelder-Mead")}
    return {name: [timed(search) for _ in range(2)][-1] for name, search in searches.items()}


def gradient_check(data: MadeUp) -> dict[str, Result]:
    features, y = map(torch.from_numpy, data.load()[:2])
    model = LinearSVM(data.features, data.classes, "random", dtype=torch.float64)
    checked = partial(torch.autograd.gradcheck, lambda *_: model.loss(features, y), tuple(model.parameters()))
    return of_calls({OURS: partial(torchgd.gradcheck, model, features, y), "torch.autograd.gradcheck": checked})


def model_file(data: MadeUp) -> dict[str, Result]:
    ours, peer = (kind(1.0).fit(*data.load()[:2]) for kind in (AdalineClassifier, RidgeClassifier))
    with tempfile.TemporaryDirectory() as folder:

        def round_trip(save: Callable[[Any, str], object], load: Callable[[str], object], model: Any) -> None:
            save(model, path := f"{folder}/{type(model).__name__}")
            load(path)

        return of_calls(
            {
                OURS: partial(round_trip, torchgd.save, torchgd.load, ours),
                "joblib": partial(round_trip, joblib.dump, joblib.load, peer),
            }
        )


def rows() -> Iterator[Row]:
    yield Row("fit", "62,000 epochs of squared, SGD, batch of all: 5 × 1", partial(many_epochs, 62_000))
    for points in (200, 2000):
        yield Row("function", f"grid_search over {points:,}² points: 5 × 1", partial(grid, points))
    data = MadeUp(500, 12, 0, "float64")
    for make in (
        partial(optim.ConstantStepDescent),
        partial(optim.RandomSearch),
        partial(optim.EstimatedGradientDescent, lr=0.1),
        partial(optim.GradientRandomSearch, lr=0.3),
    ):
        work = f"{make.func.__name__}, least squares to within 1%: {data}"
        yield Row("optimizer", work, partial(without_gradients, make, data))
    data = MadeUp(100, 150, 6, "float64")
    yield Row("function", f"gradcheck: {data}", partial(gradient_check, data))
    data = MadeUp(2_000, 50_000, 20, "float64", 0.001, "CSR")
    yield Row("function", f"save and load, a model of: {data}", partial(model_file, data))
