"""What the MNIST commands have in common: opening the data, and the recipe for training one model on it."""

import itertools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR

import torchgd
from torchgd.cli.options import chosen_device
from torchgd.data import ImageSet, load_mnist
from torchgd.history import History
from torchgd.nn import Adaline, LinearModel, LinearSVM
from torchgd.optim import SGD, SGDM, Adagrad
from torchgd.report import ProgressBar, TensorBoard
from torchgd.report.terminal import note
from torchgd.training.ranks import ALONE, Ranks

MODELS: dict[str, type[Adaline | LinearSVM]] = {"adaline": Adaline, "svm": LinearSVM}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"sgd": SGD, "sgdm": SGDM, "adagrad": Adagrad}
TWINS: dict[str, Callable[..., Optimizer]] = {
    "sgd": torch.optim.SGD,
    "sgdm": lambda groups, lr: torch.optim.SGD(groups, lr=lr, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
}


def open_data(
    dataset: str,
    data_dir: Path | None,
    download: bool,
    device: str,
    dtype: str = "float32",
    ranks: Ranks = ALONE,
) -> ImageSet:
    """Load this rank's part of the data onto the device, and say what was loaded."""
    options: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": chosen_device(device)}
    # Ranks that may download take turns, so that one on each machine does.
    for turn in range(ranks.size) if download else [ranks.rank]:
        with ranks.together():
            if turn == ranks.rank:
                data = load_mnist(str(dataset), data_dir, download=download, shard=(turn, ranks.size), **options)
    size = f"{sum(ranks.gather(len(data.train[1]))):,} training and {len(data.test[1]):,} test images"
    if data.is_sample:
        note(
            f"MNIST is not on disk, so this uses the sample in the package: {size}.\n"
            "For all of MNIST, add --download, or --data-dir with the folder that holds it.",
            "yellow",
        )
    else:
        note(f"{data.name}: {size} from {data.source}")
    return data


def new_model(name: str, data: ImageSet) -> LinearModel:
    X, _ = data.train
    return MODELS[name](X.shape[1], len(data.classes), device=X.device, dtype=X.dtype)


def pairings(models: Sequence[str] | None, optimizers: Sequence[str] | None) -> list[tuple[str, str]]:
    """Each model with each optimizer, once; none chosen means all."""
    pairs = itertools.product(map(str, models or MODELS), map(str, optimizers or OPTIMIZERS))
    return list(dict.fromkeys(pairs))


def say_how_to_view(logdir: Path) -> None:
    command = f"tensorboard --logdir {shlex.quote(str(logdir))} --host localhost"
    make = "  (or: make tensorboard)" if logdir == Path("runs") else ""
    note(f"\nTo see the curves and pictures, run: {command}{make}\nThen open http://localhost:6006")


def _board(data: ImageSet, logdir: Path, label: str, seed: int, **options: Any) -> TensorBoard:
    name = "-".join([data.name, *label.split()])
    return TensorBoard(logdir, name, classes=data.classes, dataset=data.name, seed=seed, **options)


def run_kernel_svm(data: ImageSet, C: float, seed: int, logdir: Path) -> dict[str, Any]:
    """Fit an RBF kernel SVM with progress bars and TensorBoard. Returns the record that --json prints."""
    from torchgd.estimators import KernelSVMClassifier

    (X, y), board = data.train, _board(data, logdir, "kernel-svm", seed, test=data.test)
    model = KernelSVMClassifier(C, random_state=seed, device=X.device, verbose=True, callbacks=[board]).fit(X, y)
    return {
        "dataset": data.name,
        "model": "kernel-svm",
        "optimizer": "dual",
        **{"epochs": model.n_iter_, "lr": None, "C": C, "seed": seed, "device": X.device.type},
        **{"train_rows": len(y), "test_rows": len(data.test[1])},
        "train_loss": model.history_.loss[-1] / (C * len(y)),
        "train_accuracy": model.score(X, y.cpu()),
        "test_accuracy": model.score(data.test[0], data.test[1].cpu()),
        "train_seconds": model.history_.seconds[-1],
        "duality_gap": model.duality_gap_,
        "support_vectors": len(model.support_),
        "run_dir": str(board.folder),
    }


@dataclass(frozen=True)
class Recipe:
    """How to train one model: from zero weights, with a rate that falls linearly, and no decay on the bias."""

    model: str
    optimizer: str
    epochs: int
    batch_size: int
    lr: float | None
    weight_decay: float
    seed: int

    def with_rate(self, data: ImageSet, ranks: Ranks = ALONE) -> Self:
        """This recipe, with the rate that trials on the training set suggest if it has none."""
        if self.lr is not None:
            return self
        model, optimizer = replace(self, lr=1.0).build(data)  # the trials replace the rate
        rate = torchgd.suggest_lr(model, optimizer, *data.train, batch_size=self.batch_size)
        return replace(self, lr=min(ranks.gather(rate)))

    def build(self, data: ImageSet, twin: bool = False) -> tuple[LinearModel, Optimizer]:
        """A new model and its optimizer: ours, or its twin from torch.optim."""
        model = new_model(self.model, data)
        groups = [{"params": [model.weight], "weight_decay": self.weight_decay}, {"params": [model.bias]}]
        return model, (TWINS if twin else OPTIMIZERS)[self.optimizer](groups, lr=self.lr)

    def fit(self, data: ImageSet, *, twin: bool = False, **options: Any) -> tuple[LinearModel, History]:
        model, optimizer = self.build(data, twin)
        history = torchgd.fit(
            model,
            optimizer,
            *data.train,
            epochs=self.epochs,
            batch_size=self.batch_size,
            seed=self.seed,
            scheduler=LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=self.epochs),
            **options,
        )
        return model, history

    def run(
        self, data: ImageSet, logdir: Path, label: str, ranks: Ranks = ALONE, **options: Any
    ) -> tuple[LinearModel, dict[str, Any]]:
        """Fit with a progress bar and TensorBoard. Returns the model and the record that --json prints."""
        board = _board(data, logdir, label, self.seed, test=data.test, image_shape=data.image_shape)
        model, history = self.fit(data, callbacks=[board, ProgressBar(label)], distributed=ranks.size > 1, **options)
        rows, accuracies = zip(*ranks.gather((len(data.train[1]), model.accuracy(*data.train))), strict=True)
        return model, {
            "dataset": data.name,
            **asdict(self),
            "engine": history.engine,
            "device": model.weight.device.type,
            "train_rows": sum(rows),
            "test_rows": len(data.test[1]),
            "train_loss": history.loss[-1],
            "train_accuracy": fmean(accuracies, rows),
            "test_accuracy": model.accuracy(*data.test),
            "train_seconds": history.seconds[-1],
            "run_dir": None if ranks.rank else str(board.folder),
        }
