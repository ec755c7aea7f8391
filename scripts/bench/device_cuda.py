"""Time the same work on the CPU and on a GPU, which `auto` chooses between: python scripts/bench/device_cuda.py"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import torch
from fit_cuda import mnist_like, waited
from fit_peers import ours
from timing import Contender, print_header, print_row, race

from torchgd import estimators

DEVICES = ("cpu", "cuda")
ESTIMATORS = [
    ("LogisticRegression", [(2_000, 100), (20_000, 100), (20_000, 784), (100_000, 784)]),
    ("LinearSVMClassifier", [(20_000, 100), (20_000, 784), (100_000, 784)]),
    ("LinearRegressor", [(20_000, 100), (100_000, 784)]),
    ("KernelSVMClassifier", [(2_000, 100), (20_000, 100), (20_000, 784)]),
]


def compare(work: str, on: Callable[[str], Contender]) -> None:
    cpu, cuda = race({device: partial(waited, on(device)) for device in DEVICES}, rounds=1).values()
    print_row(work, f"{1e3 * cpu:.0f}", f"{1e3 * cuda:.0f}", f"{cpu / cuda:.2f}")


def fits() -> None:
    for loss, batch_size in [("hinge", 1), ("hinge", 8), ("hinge", 64), ("softmax", 64), ("hinge", 1024)]:
        case = mnist_like(loss, 1 if batch_size < 64 else 10, batch_size)
        cases = {device: replace(case, X=case.X.to(device), y=case.y.to(device)) for device in DEVICES}
        work = f"`fit`, {case.epochs} × {len(case.X):,} × 784, {loss}, batch {batch_size}"
        compare(work, {device: partial(ours, own) for device, own in cases.items()}.__getitem__)


def estimator_fit(name: str, X: np.ndarray, y: np.ndarray, device: str) -> Contender:
    return lambda: partial(getattr(estimators, name)(device=device).fit, X, y)


def estimator_fits() -> None:
    generator = np.random.default_rng(0)
    for name, shapes in ESTIMATORS:
        for rows, features in shapes:
            y = generator.integers(10, size=rows)
            centres = generator.standard_normal((10, features), np.float32) * 3 / features**0.5
            X = centres[y] + generator.standard_normal((rows, features), np.float32)
            compare(f"`{name}`, {rows:,} × {features}", partial(estimator_fit, name, X, y))


def main() -> None:
    start = perf_counter()
    float((torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")).sum())
    print(f"Starting CUDA took {perf_counter() - start:.2f} s.")
    print(f"{torch.cuda.get_device_name()} beside {torch.get_num_threads()} threads\n")
    print_header("Work", "CPU (ms)", "CUDA (ms)", "Ratio")
    fits()
    with warnings.catch_warnings(action="ignore"):
        estimator_fits()


if __name__ == "__main__":
    main()
