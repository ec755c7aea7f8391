"""Time the worked example's 62,000 epochs beside a bare NumPy loop, and the whole `torchgd explain` command.

python scripts/bench/explain.py
"""

import os
import statistics
import tempfile
from collections.abc import Callable

import numpy as np
from command import measure
from timing import print_header, print_row, race

import torchgd
from torchgd.cli.problem import worked_example
from torchgd.cli.problem_options import Example
from torchgd.optim import SGD

EPOCHS, LR, OPTIMUM = 62_000, 0.001, (-1.22297297, 0.26351351)
EXPLAIN_SECONDS = 30
PROBLEM = worked_example(Example.ONE_FEATURE)


def through_fit() -> Callable[[], None]:
    model = PROBLEM.model()
    optimizer = SGD(model.parameters(), lr=LR)

    def work() -> None:
        torchgd.fit(model, optimizer, PROBLEM.X, PROBLEM.y, EPOCHS, None, reduction="sum")
        assert np.allclose([model.bias.item(), model.weight.item()], OPTIMUM)

    return work


def bare_loop() -> None:
    """It records no loss, as `fit` does."""
    design, y, w = PROBLEM.design, PROBLEM.y, PROBLEM.start
    for _ in range(EPOCHS):
        w -= LR * (design @ w - y).dot(design)
    assert np.allclose(w, OPTIMUM)


def main() -> None:
    seconds = race({"fit": through_fit, "numpy": lambda: bare_loop})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # so that the first run compiles, as after an installation
        first, *later = (measure("-m", "torchgd", "explain", "--logdir", folder).seconds for _ in range(4))

    print_header("Measure", "Seconds", "Target", "Ratio", "Met")
    for name, own, target in (
        (f"{EPOCHS:,} epochs through fit, against NumPy", seconds["fit"], seconds["numpy"]),
        ("torchgd explain, first run", first, EXPLAIN_SECONDS),
        ("torchgd explain, median of 3 later runs", statistics.median(later), EXPLAIN_SECONDS),
    ):
        print_row(name, f"{own:.3g}", f"{target:.3g}", f"{own / target:.2f}×", "yes" if own <= target else "no")


if __name__ == "__main__":
    main()
