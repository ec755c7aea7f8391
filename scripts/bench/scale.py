"""`fit` on a memory map and on two ranks, each beside `fit` itself without them."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from made_up import MadeUp
from timing import OURS, Result, Row, race

import torchgd
from torchgd.nn import LinearSVM
from torchgd.optim import Adagrad

RATE, ONE = 0.1, "torchgd, one rank"
SHARED = [(MadeUp(400_000, 500, 20), 10), (MadeUp(1_000_000, 200_000, 2, "float32", 0.0002, "CSR"), 8)]
ROUNDS = 200  # of one step each, to learn what an exchange costs


class Fits:
    """Contenders that train a linear SVM on some data, and the accuracy that each last reached."""

    def __init__(self, data: MadeUp) -> None:
        self.X, self.y, *self._test = data.load()
        self._outputs = data.classes if data.classes > 2 else 1
        self._models: dict[str, LinearSVM] = {}

    def contender(
        self, name: str, X: Any, y: Any, epochs: int, lr: float = RATE, **options: Any
    ) -> Callable[[], object]:
        model = self._models[name] = LinearSVM(X.shape[1], self._outputs)
        optimizer = Adagrad(model.parameters(), lr=lr)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs)
        return partial(torchgd.fit, model, optimizer, X, y, epochs, scheduler=scheduler, **options)

    def results(self, seconds: dict[str, float]) -> dict[str, Result]:
        return {name: Result(time, f"{self._models[name].accuracy(*self._test):.2%}") for name, time in seconds.items()}


def mapped(data: MadeUp, epochs: int) -> dict[str, Result]:
    """The file is in the system's cache, so this times torchgd and not a disk."""
    fits = Fits(data)
    with TemporaryDirectory() as folder:
        np.save(file := Path(folder, "X.npy"), fits.X)
        arrays = {OURS: np.load(file, mmap_mode="r"), "torchgd, in memory": fits.X}
        return fits.results(
            race({name: partial(fits.contender, name, X, fits.y, epochs) for name, X in arrays.items()}, 3)
        )


def _on_a_rank(data: MadeUp, epochs: int) -> None:
    """Rank 0 prints the results. Rank 1 sleeps while rank 0 trains alone."""
    fits = Fits(data)
    with torchgd.launched() as ranks:
        X, y = fits.X[ranks.rank :: 2].copy(), fits.y[ranks.rank :: 2].copy()

        def shared(name: str, rows: int, epochs: int, **options: Any) -> Callable[[], object]:
            part = X[:rows], y[:rows]
            ranks.gather(None)
            # Averaging halves each rank's progress, and Adagrad's halved sums give back a factor of √2.
            return fits.contender(name, *part, epochs, lr=RATE * 2**0.5, distributed=True, **options)

        alone = partial(fits.contender, ONE, fits.X, fits.y, epochs) if ranks.rank == 0 else lambda: int
        seconds = race({OURS: partial(shared, OURS, len(y), epochs), ONE: alone}, 3)
        costs = race({str(n): partial(shared, "", 64 * ROUNDS, 1, sync_every=n) for n in (1, ROUNDS)}, 1)
    if ranks.rank == 0:
        results, exchange = fits.results(seconds), (costs["1"] - costs[str(ROUNDS)]) / (ROUNDS - 1)
        note = f"{results[OURS].note}; {1000 * exchange:.2f} ms an exchange"
        print(json.dumps(results | {OURS: results[OURS]._replace(note=note)}))


def two_ranks(case: int) -> dict[str, Result]:
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, *launch.split(), __file__, str(case)], env=environment)
    return {name: Result(*fields) for name, fields in json.loads(output).items()}


def rows() -> Iterator[Row]:
    for data in (MadeUp(160_000, 800, 10), MadeUp(160_000, 800, 10, density=0.2), MadeUp(3_000_000, 30, 2)):
        yield Row("fit", f"5 epochs from a memory map: {data}", partial(mapped, data, 5))
    for case, (data, epochs) in enumerate(SHARED):
        yield Row("fit", f"{epochs} epochs on two ranks of one thread: {data}", partial(two_ranks, case))


if __name__ == "__main__":
    _on_a_rank(*SHARED[int(sys.argv[1])])
