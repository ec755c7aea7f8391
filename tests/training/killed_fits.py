"""Kill a fit with SIGKILL again and again, resume it, and compare its end with an unbroken one's.

Each kill comes at a random call or return of a function, Python's or C's, so it depends on no clock. Every third one
is counted from the start of a save.
"""

import os
import random
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

from torchgd import fit
from torchgd.nn import Adaline
from torchgd.optim import SGDM
from torchgd.runtime import storage
from torchgd.training.sources import mapped

EPOCHS, KILLS = 60, 20


def train(X, y, **options):
    model = Adaline(6, 3, dtype=torch.float64)
    optimizer = SGDM(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS)
    history = fit(model, optimizer, X, y, EPOCHS, 16, scheduler=scheduler, **options)
    return [p.detach().numpy().tobytes() for p in model.parameters()], history.loss


def die(calls, in_save):
    """A callback that starts the count once an epoch is done."""

    def count(frame, event, argument):
        nonlocal calls, in_save
        # In a save, the count begins as its draft is opened.
        if frame.f_code.co_name == "open" and frame.f_back.f_code is storage.replace_file.__code__:
            in_save = False
        calls -= not in_save
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda run: sys.setprofile(count)


def killed(X, y, file, callback):
    if not (child := os.fork()):
        try:
            train(X, y, checkpoint=file, resume=True, callbacks=[callback])
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    folder, draw = Path(sys.argv[1]), random.Random(0)
    torch.set_num_threads(1)
    mapped.BLOCK_BYTES, mapped.BLOCKS = 1024, 4
    X, y = np.random.default_rng(0).normal(size=(300, 6)), np.arange(300) % 3
    np.save(folder / "X.npy", X)
    for name, data in {"array": X, "map": np.load(folder / "X.npy", mmap_mode="r")}.items():
        unbroken, file, kills, drafts = train(data, y), folder / name, 0, 0
        for number in range(KILLS):
            in_save = number % 3 == 0
            kills += killed(data, y, file, die(draw.randrange(60 if in_save else 15000), in_save))
            drafts += any(folder.glob(".*.part"))
        behind = len(storage.read(file, "checkpoint")["ranks"][0]["history"]["loss"])
        assert drafts and 0 < behind < EPOCHS, (drafts, behind)
        same = train(data, y, checkpoint=file, resume=True) == unbroken
        print(f"{name}: {kills} kills, {'identical' if same else 'different'}")
