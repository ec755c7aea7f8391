"""`fit` beside the quickest other ways to take the same steps."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from fit_peers import DECAY, Case, jax_scan, ours, torch_loop
from made_up import MadeUp
from public_data import load
from sklearn.linear_model import SGDClassifier
from timing import OURS, Contender, Result, Row, plain_results, race
from torch.nn.functional import cross_entropy

from torchgd import fit, optim, suggest_lr
from torchgd.nn import LinearSVM

TORCH_STEPS = 10_000  # past this many, the torch loop takes many seconds and is several times slower than JAX

# Data, loss, rule, batch size and epochs. The squared loss has no zero slopes to skip, so it is the harder case.
CASES: list[tuple[str | MadeUp, str, str, int | None, int]] = [
    ("MNIST", "hinge", "Adagrad", 1, 2),
    *[("MNIST", "hinge", "Adagrad", batch_size, 10) for batch_size in (16, 64, 256, None)],
    *[("MNIST", "softmax", "Adam", batch_size, 10) for batch_size in (1, 16, 64)],
    *[("Banking77 embeddings", "softmax", "Adam", batch_size, 10) for batch_size in (1, 16, 64)],
    (MadeUp(10_000, 512, 1_000), "softmax", "Adam", 64, 5),
    (MadeUp(40_000, 45, 4), "softmax", "Adam", 128, 5),
    (MadeUp(50_000, 20, 2), "squared", "SGD", 1, 10),
    (MadeUp(50_000, 300, 2), "squared", "SGD", 64, 10),
    (MadeUp(4_000, 4_000, 100), "squared", "SGD", 64, 5),
    (MadeUp(4_000, 4_000, 100), "squared", "SGD", None, 5),
    (MadeUp(120, 7, 3), "hinge", "SGDM", 8, 10),
    (MadeUp(200_000, 7, 3), "squared", "SGDM", 24, 5),
    (MadeUp(200_000, 7, 2), "hinge", "SGD", None, 10),
    (MadeUp(30_000, 130, 26), "hinge", "SGDM", 1, 2),
    (MadeUp(30_000, 130, 26), "squared", "Adagrad", 100, 5),
    (MadeUp(20_000, 57, 300), "hinge", "Adagrad", 32, 3),
    (MadeUp(15_000, 1_100, 5), "squared", "SGDM", 500, 5),
    (MadeUp(1_000, 17_000, 2), "hinge", "Adagrad", 10, 5),
    (MadeUp(20_000, 600, 7, density=0.03), "squared", "Adagrad", 50, 5),
    (MadeUp(20_000, 600, 7, density=0.4), "hinge", "SGDM", 50, 5),
    (MadeUp(20_000, 450, 13, "float64"), "squared", "SGDM", 48, 5),
    (MadeUp(30_000, 450, 13, "uint8"), "hinge", "Adagrad", 48, 5),
    (MadeUp(30_000, 450, 13, layout="F"), "squared", "SGD", 48, 5),
    (MadeUp(30_000, 450, 2, layout="F"), "hinge", "Adagrad", None, 10),
    (MadeUp(900, 31, 3), "softmax", "RMSprop", 32, 20),
    (MadeUp(40_000, 350, 17), "softmax", "RMSprop", 96, 3),
    (MadeUp(40_000, 350, 17), "hinge", "Adadelta", 40, 3),
    (MadeUp(40_000, 350, 17), "squared", "Adamax", 200, 3),
]


def case_of(data: str | MadeUp, loss: str, rule: str, batch_size: int | None, epochs: int) -> Case:
    X, y = map(torch.from_numpy, load(data)[:2])
    classes = int(y.max()) + 1
    case = Case(X, y, classes if classes > 2 else 1, loss, rule, 0.0, batch_size or len(X), epochs)
    model = case.model()
    case.lr = suggest_lr(model, getattr(optim, rule)(case.groups(model)), X, y, case.batch_size) / 4
    return case


def reached(case: Case, name: str) -> str:
    return f"objective {case.objective(name):.4g}"


def same_steps(*settings: Any, clip_norm: float | None = None) -> dict[str, Result]:
    case = case_of(*settings)
    case.clip_norm = clip_norm
    contenders: dict[str, Contender] = {OURS: partial(ours, case)}
    for name, transposed in (("JAX", False), ("JAX, transposed", True)):
        contenders[name] = jax_scan(case, transposed, name)
    if case.epochs * len(case.X) / case.batch_size <= TORCH_STEPS:
        contenders["torch"] = partial(torch_loop, case)
    seconds = race(contenders, settle=0.02, budget=0.6, ready=["torch"])
    return {name: Result(time, reached(case, name)) for name, time in seconds.items()}


def same_steps_row(data: str | MadeUp, loss: str, rule: str, batch_size: int | None, epochs: int) -> Row:
    slow = data == "MNIST" and batch_size == 1 and epochs >= 10  # the peer takes several seconds for each run
    work = f"{epochs} epochs of {loss}, {rule}, batch {batch_size or 'of all'}: {data}"
    return Row("fit", work, partial(same_steps, data, loss, rule, batch_size, epochs), slow=slow)


def sparse_steps(data: str | MadeUp, epochs: int = 5, lr: float = 0.1) -> dict[str, Result]:
    """The same rule and loss, one row at a step, in orders of their own.

    On sparse rows SGDClassifier moves its intercept at a hundredth of the rate, so our bias gets that rate too.
    """
    X, labels, _, _ = load(data)
    peer = SGDClassifier(alpha=DECAY, learning_rate="constant", eta0=lr, max_iter=epochs, tol=None, random_state=0)
    peer.set_params(n_jobs=torch.get_num_threads()).fit(X, labels)
    y = torch.from_numpy(peer.classes_.searchsorted(labels))
    model = LinearSVM(X.shape[1], len(peer.coef_), dtype=torch.from_numpy(X.data).dtype)

    def ours() -> Callable[[], object]:
        for p in model.parameters():
            torch.nn.init.zeros_(p)
        weight, bias = Case.groups(model)
        return partial(fit, model, optim.SGD([weight, bias | {"lr": lr / 100}], lr), X, y, epochs, 1)

    seconds = race({OURS: ours, "SGDClassifier": lambda: partial(peer.fit, X, labels)}, settle=0.05, budget=0.6)
    scores = model.accuracy(X, y), peer.score(X, labels)
    return {name: Result(seconds[name], f"{score:.2%}") for name, score in zip(seconds, scores, strict=True)}


def any_module(data: MadeUp, hidden: int | None, batch_size: int = 32) -> dict[str, Result]:
    """torch's own layers and loss: one `Linear`, or two with so many units between them."""
    X, y = map(torch.from_numpy, load(data)[:2])
    start: torch.nn.Module = torch.nn.Linear(hidden or data.features, data.classes)
    if hidden:
        start = torch.nn.Sequential(torch.nn.Linear(data.features, hidden), torch.nn.ReLU(), start)

    def ours() -> Callable[[], object]:
        model = deepcopy(start)
        return partial(fit, model, optim.SGDM(model.parameters(), 0.01), X, y, 2, batch_size, loss=cross_entropy)

    def loop(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for _ in range(2):
            for rows in torch.randperm(len(X)).split(batch_size):
                optimizer.zero_grad()
                cross_entropy(model(X.index_select(0, rows)), y.index_select(0, rows)).backward()
                optimizer.step()

    def peer() -> Callable[[], object]:
        model = deepcopy(start)
        return partial(loop, model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True))

    return plain_results(race({OURS: ours, "torch": peer}, 3))


def rows() -> Iterator[Row]:
    for settings in CASES:
        yield same_steps_row(*settings)
    for data in (MadeUp(900, 31, 3), MadeUp(40_000, 350, 17)):
        clipped = partial(same_steps, data, "softmax", "Adam", 32, 5, clip_norm=1.0)
        yield Row("fit", f"5 epochs of softmax, Adam, batch 32, clip_norm=1: {data}", clipped)
    for data in (
        MadeUp(100_000, 3_000, 2, "float64", 0.005, "CSR"),
        MadeUp(20_000, 80_000, 12, "float32", 0.001, "CSR"),
    ):
        yield Row("fit", f"5 epochs of hinge, SGD, batch 1: {data}", partial(sparse_steps, data))
    data = MadeUp(8_000, 130, 26)
    yield Row("fit", f"2 epochs of a two-layer network, SGDM, batch 32: {data}", partial(any_module, data, 90))
    yield Row(
        "fit", f"2 epochs of nn.Linear with cross_entropy, SGDM, batch 32: {data}", partial(any_module, data, None)
    )
