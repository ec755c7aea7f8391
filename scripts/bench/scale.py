"""`fit` on a memory map and on two ranks, each beside `fit` itself without them."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from made_up import MadeUp
from timing import OURS, Result, Row, race
from torch import distributed

import torchgd
from torchgd.nn import LinearSVM
from torchgd.optim import Adagrad

ROUNDS = 200  # of one step each, to learn what an exchange costs


class Fits:
    """Contenders that train a linear SVM on some data, and the accuracy that each last reached."""

    def __init__(self, data: MadeUp) -> None:
        self.X, self.y, *self._test = data.load()
        self._outputs = data.classes if data.classes > 2 else 1
        self._models: dict[str, LinearSVM] = {}

    def contender(self, name: str, X: Any, y: Any, epochs: int, **options: Any) -> Callable[[], object]:
        model = self._models[name] = LinearSVM(X.shape[1], self._outputs)
        optimizer = Adagrad(model.parameters(), lr=0.1)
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


def _rank(data: MadeUp, epochs: int, meeting: str, rank: int) -> dict[str, Result]:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", meeting, world_size=2, rank=rank)
    fits = Fits(data)
    X, y = fits.X[rank::2].copy(), fits.y[rank::2].copy()

    def shared(name: str, rows: int | None, epochs: int, **options: Any) -> Callable[[], object]:
        distributed.barrier()
        return fits.contender(name, X[:rows], y[:rows], epochs, distributed=True, **options)

    one = "torchgd, one rank"
    alone = partial(fits.contender, one, fits.X, fits.y, epochs) if rank == 0 else lambda: int
    seconds = race({OURS: partial(shared, OURS, None, epochs), one: alone}, 3)
    costs = race({str(n): partial(shared, "", 64 * ROUNDS, 1, sync_every=n) for n in (1, ROUNDS)}, 1)
    distributed.destroy_process_group()
    if rank:
        return {}
    results, exchange = fits.results(seconds), (costs["1"] - costs[str(ROUNDS)]) / (ROUNDS - 1)
    return results | {OURS: results[OURS]._replace(note=f"{results[OURS].note}; {1000 * exchange:.2f} ms an exchange")}


def two_ranks(data: MadeUp, epochs: int) -> dict[str, Result]:
    with TemporaryDirectory() as folder, get_context("spawn").Pool(2) as pool:
        return pool.map(partial(_rank, data, epochs, Path(folder, "meeting").as_uri()), range(2), 1)[0]


def rows() -> Iterator[Row]:
    for data in (MadeUp(160_000, 800, 10), MadeUp(160_000, 800, 10, density=0.2), MadeUp(3_000_000, 30, 2)):
        yield Row("fit", f"5 epochs from a memory map: {data}", partial(mapped, data, 5))
    for data, epochs in ((MadeUp(200_000, 500, 20), 15), (MadeUp(1_000_000, 200_000, 2, "float32", 0.0002, "CSR"), 5)):
        yield Row("fit", f"{epochs} epochs on two ranks of one thread: {data}", partial(two_ranks, data, epochs))
