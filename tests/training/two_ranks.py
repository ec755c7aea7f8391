"""Fits on two real ranks, forked from this process. It prints what each rank found in each job, as JSON."""

import json
import os
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.optim.lr_scheduler import ExponentialLR, LinearLR

from torchgd import EarlyStopping, fit
from torchgd.data import load_mnist
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGDM, Adagrad
from torchgd.report import TensorBoard

Y = torch.arange(600) % 3
X = (
    torch.randn(600, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    + 2 * torch.eye(6, dtype=torch.float64)[Y]
)


def own(rank, border):
    """A rank's rows; without a rank, all of them."""
    return slice(None) if rank is None else slice(border, None) if rank else slice(border)


def outcome(model, history):
    weights = torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()
    return {"weights": weights, **vars(history), "seconds": None}


def adaline(rank, *data, rule=SGDM, lr=0.01, **options):
    model = Adaline(6, 3, dtype=torch.float64)
    return outcome(model, fit(model, rule(model.parameters(), lr), *data, distributed=rank is not None, **options))


def uneven_batch_descent(rank):
    rows, held = own(rank, 50), own(rank, 400)
    weights = torch.linspace(0.1, 3, 600)[rows]
    options = {"sample_weight": weights, "validation": (X[held], Y[held]), "average": 2}
    return adaline(rank, X[rows], Y[rows], epochs=5, batch_size=None, **options)


class Network(nn.Sequential):
    def loss(self, X, y):
        return nn.functional.cross_entropy(self(X), y)


def network_on_the_joined_batch(rank):
    torch.manual_seed(rank or 0)  # rank 1 must take over rank 0's weights
    model, rows = (
        Network(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double(),
        slice(rank, None, 1 + (rank is not None)),
    )
    options = {"batch_size": 100 if rank is None else 50, "shuffle": False, "distributed": rank is not None}
    return outcome(model, fit(model, SGDM(model.parameters(), 0.1), X[rows], Y[rows], 2, **options))


def uneven_chunks(rank):
    chunks = list(zip(*(part[own(rank, 1)].split(70) for part in (X, Y)), strict=True))
    return adaline(rank, *(chunks[0] if rank == 0 else [chunks]), epochs=2, batch_size=16, sync_every=5)


def one_rank_stops(rank):
    board = TensorBoard(FOLDER / f"runs of rank {rank}")
    return adaline(rank, X, Y, stop=lambda run: rank != 0 and run.history.epochs == 3, callbacks=[board])


def one_rank_has_a_hook(rank):
    model = nn.Linear(6, 3).double()
    if rank == 0:
        model.register_forward_hook(lambda *arguments: None)
    optimizer = SGDM(model.parameters(), 0.1)
    return outcome(model, fit(model, optimizer, X, Y, 2, loss=nn.functional.cross_entropy, distributed=True))


def one_rank_diverges(rank):
    return adaline(rank, X * (1 if rank == 0 else 1e4), Y)


def one_rank_has_bad_data(rank):
    return adaline(rank, X, Y + 3 * (rank == 1))


def ranks_disagree(rank):
    return adaline(rank, X, Y, epochs=2 + (rank == 1))


def optimizers_disagree(rank):
    return adaline(rank, X, Y, rule=Adagrad if rank else SGDM)


def digits(rank, by_class=False):
    data = MNIST if by_class or rank is None else load_mnist(shard=(rank, 2))
    X, y = (part[: 10_000 if by_class else None] for part in data.train)
    rows = (y < 5) == bool(rank) if by_class and rank is not None else slice(None)
    model = LinearSVM(784, 10)
    optimizer = Adagrad([{"params": [model.weight], "weight_decay": 1e-4}, {"params": [model.bias]}], 0.1)
    scheduler = LinearLR(optimizer, 1.0, 0.0, 10)
    history = fit(model, optimizer, X[rows], y[rows], scheduler=scheduler, distributed=rank is not None)
    return {"engine": history.engine, "accuracy": model.accuracy(*data.test), "rows": len(y[rows])}


def digits_by_class(rank):
    return digits(rank, by_class=True)


def with_a_checkpoint(rank, name="unbroken", fatal=None):
    def die(run):
        if rank == 1 and run.history.epochs == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    model, rows = Adaline(6, 3, dtype=torch.float64), own(rank, 200)
    optimizer = Adagrad(model.parameters(), 0.1, lr_decay=0.01)
    options = {"scheduler": ExponentialLR(optimizer, 0.999), "scheduler_interval": "step", "average": True}
    options |= {"validation": (X, Y), "stop": EarlyStopping(), "callbacks": [die], "sync_every": 4}
    options |= {"checkpoint": FOLDER / name, "resume": True, "distributed": True}
    trained = []
    options["callbacks"].append(trained.append)
    return outcome(model, fit(model, optimizer, X[rows], Y[rows], 6, 16, **options)) | {"trained": len(trained)}


def rank_1_dies(rank):
    return with_a_checkpoint(rank, "broken", fatal=4)


def resumed(rank):
    return with_a_checkpoint(rank, "broken")


def attempt(job, rank):
    try:
        return job(rank)
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def on_two_ranks(jobs, found):
    children = []
    for rank in (0, 1):
        if child := os.fork():
            children.append(child)
            continue
        try:
            meeting = (FOLDER / jobs[0].__name__).as_uri()
            distributed.init_process_group("gloo", meeting, timedelta(minutes=5), world_size=2, rank=rank)
            for job in jobs:
                (FOLDER / f"{job.__name__}.{rank}").write_text(json.dumps(attempt(job, rank)))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    for child in children:
        os.waitpid(child, 0)
    for job in jobs:
        files = (FOLDER / f"{job.__name__}.{rank}" for rank in (0, 1))
        found.setdefault(job.__name__, {})["ranks"] = [json.loads(f.read_text()) if f.exists() else None for f in files]


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    torch.set_num_threads(1)
    MNIST = load_mnist()
    compared = [uneven_batch_descent, network_on_the_joined_batch, uneven_chunks, digits, digits_by_class]
    found = {job.__name__: {"alone": job(None)} for job in compared}
    others = [one_rank_stops, one_rank_diverges, one_rank_has_bad_data, ranks_disagree, optimizers_disagree]
    others += [one_rank_has_a_hook, with_a_checkpoint, rank_1_dies]
    on_two_ranks(compared + others, found)
    on_two_ranks([resumed], found)
    print(json.dumps(found))
