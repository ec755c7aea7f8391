"""What the MNIST commands have in common: opening the data, and the recipes for training one model on it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR

import torchgd
from torchgd import optim
from torchgd.data.mnist import ImageArrays, ImageSet
from torchgd.history import Callback, History
from torchgd.nn import Adaline, LinearModel, LinearSVM, SoftmaxRegression
from torchgd.report import TensorBoard
from torchgd.report.terminal import note
from torchgd.training.ranks import ALONE, Ranks
from torchgd.training.sweeps import Prepared

if TYPE_CHECKING:
    from torchgd.estimators import KernelSVMClassifier

Record: TypeAlias = dict[str, Any]  # one run, as --json prints it

MODELS: dict[str, Callable[..., LinearModel]] = {"adaline": Adaline, "svm": LinearSVM, "logistic": SoftmaxRegression}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": optim.SGD,
    "sgdm": optim.SGDM,
    "adagrad": optim.Adagrad,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
}
TWINS: dict[str, Callable[..., Optimizer]] = {
    "sgd": torch.optim.SGD,
    "sgdm": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
WITH_MOMENTUM = ("sgdm", "adam", "adamw")  # Adam's is its β₁
ADAM_BETA_2 = 0.999  # torch's default


@dataclass(frozen=True)
class Images(ImageSet):
    """This rank's part of a data set, for any number of fits."""

    ranks: Ranks = ALONE

    @cached_property
    def prepared(self) -> Prepared:
        """The training rows, checked and packed once."""
        return Prepared(*self.train)

    def mean_over_ranks(self, value: float, rows: int) -> float:
        return fmean(*zip(*self.ranks.gather((value, rows)), strict=True))

    @cached_property
    def train_rows(self) -> int:
        return sum(self.ranks.gather(len(self.train[1])))


def open_data(read: Callable[[], ImageArrays], device: str, ranks: Ranks = ALONE, in_turns: bool = False) -> Images:
    """Put this rank's part of the data on the device, and say what was read.

    Args:
        in_turns: have the ranks read one after another, so that only one on each machine downloads.
    """
    for turn in range(ranks.size) if in_turns else [ranks.rank]:
        with ranks.together():
            if turn == ranks.rank:
                data = Images(**vars(read().as_tensors(device, (turn, ranks.size))), ranks=ranks)
    size = f"{data.train_rows:,} training and {len(data.test[1]):,} test images"
    if data.is_sample:
        note(
            f"MNIST is not on disk, so this uses the sample in the package: {size}.\n"
            "For all of MNIST, add --download, or --data-dir with the folder that holds it.",
            "yellow",
        )
    else:
        note(f"{data.name}: {size} from {data.source}")
    return data


def new_model(name: str, loss: str | None, data: ImageSet) -> LinearModel:
    X, options = data.train[0], {"loss": loss.replace("-", "_")} if loss else {}
    return MODELS[name](X.shape[1], len(data.classes), device=X.device, dtype=X.dtype, **options)


@dataclass(frozen=True)
class Recipe:
    """How to train one linear model: from zero weights, with a rate that falls linearly, and no decay on the bias.

    Attributes:
        loss: the SVM's; None for the models that have no choice.
        lr: the first epoch's; None until `with_rate` finds one.
        momentum: None for the optimizers that have none.
    """

    model: str
    loss: str | None
    optimizer: str
    epochs: int
    batch_size: int
    lr: float | None
    momentum: float | None
    weight_decay: float
    seed: int

    def with_rate(self, data: Images) -> Self:
        """This recipe, with the rate that trials on the training set suggest if it has none."""
        if self.lr is not None:
            return self
        model, optimizer = replace(self, lr=1.0).build(data)  # the trials replace the rate
        rate = torchgd.suggest_lr(model, optimizer, data.prepared, batch_size=self.batch_size)
        return replace(self, lr=min(data.ranks.gather(rate)))

    def build(self, data: ImageSet, twin: bool = False) -> tuple[LinearModel, Optimizer]:
        """A new model and its optimizer: ours, or its twin from torch.optim."""
        model = new_model(self.model, self.loss, data)
        groups = [{"params": [model.weight], "weight_decay": self.weight_decay}, {"params": [model.bias]}]
        options: dict[str, object] = {"lr": self.lr, "weight_decay": 0.0}
        if self.optimizer == "sgdm":
            options["momentum"] = self.momentum
        elif self.momentum is not None:
            options["betas"] = (self.momentum, ADAM_BETA_2)
        return model, (TWINS if twin else OPTIMIZERS)[self.optimizer](groups, **options)

    def fit(self, data: Images, *, twin: bool = False, **options: Any) -> tuple[LinearModel, History]:
        """`options` go to `torchgd.fit`."""
        model, optimizer = self.build(data, twin)
        history = torchgd.fit(
            model,
            optimizer,
            data.prepared,
            epochs=self.epochs,
            batch_size=self.batch_size,
            seed=self.seed,
            scheduler=LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=self.epochs),
            distributed=data.ranks.size > 1,
            **options,
        )
        return model, history

    def board(self, data: Images, logdir: Path, name: str) -> TensorBoard:
        own = {"loss": self.loss or "", "momentum": self.momentum or 0.0}
        return _board(data, logdir, name, image_shape=data.image_shape, hparams=own)

    def describe(self, model: LinearModel, history: History) -> Record:
        return {"engine": history.engine}


@dataclass(frozen=True)
class KernelRecipe:
    """How to train an RBF kernel SVM, which takes no optimizer, rate or epochs."""

    C: float
    seed: int
    model: str = "kernel-svm"
    optimizer: str = "dual"
    lr: None = None

    def fit(self, data: Images, callbacks: Sequence[Callback] = ()) -> tuple["KernelSVMClassifier", History]:
        from torchgd.estimators import KernelSVMClassifier

        X, y = data.train
        model = KernelSVMClassifier(self.C, random_state=self.seed, device=X.device, callbacks=callbacks).fit(X, y)
        return model, model.history_

    def board(self, data: Images, logdir: Path, name: str) -> TensorBoard:
        return _board(data, logdir, name, seed=self.seed, hparams={"loss": "hinge", "C": self.C})

    def describe(self, model: "KernelSVMClassifier", history: History) -> Record:
        return {"epochs": history.epochs, "duality_gap": model.duality_gap_, "support_vectors": len(model.support_)}


AnyRecipe: TypeAlias = Recipe | KernelRecipe
Trained: TypeAlias = "LinearModel | KernelSVMClassifier"


def _board(data: ImageSet, logdir: Path, name: str, **options: Any) -> TensorBoard:
    name = "-".join([data.name, *name.split()])
    return TensorBoard(logdir, name, test=data.test, classes=data.classes, dataset=data.name, **options)


def accuracy(model: Trained, X: torch.Tensor, y: torch.Tensor) -> float:
    return model.accuracy(X, y) if isinstance(model, LinearModel) else float(model.score(X, y.cpu()))


def run(
    recipe: AnyRecipe, data: Images, board: TensorBoard, callbacks: Sequence[Callback], **options: Any
) -> tuple["Trained | None", Record]:
    """Fit, log and score one model. If it diverges there is no model, and the record says why under "diverged"."""
    X, y = data.train
    record: Record = {"dataset": data.name, **asdict(recipe), "device": X.device.type}
    record |= {"train_rows": data.train_rows, "test_rows": len(data.test[1])}
    model: Any = None
    try:
        model, history = recipe.fit(data, callbacks=[board, *callbacks], **options)
    except torchgd.DivergenceError as error:
        record |= dict.fromkeys(["train_loss", "train_accuracy", "test_accuracy", "train_seconds"])
        advice = f"Try --lr {error.suggested_lr:g}" if error.suggested_lr else "Try a lower --lr"
        record["diverged"] = f"the loss diverged at a rate of {recipe.lr:g}. {advice}"
    else:
        # The kernel SVM's history holds its objective, C·Σ loss + ½‖w‖².
        record["train_loss"] = history.loss[-1] / (recipe.C * len(y) if isinstance(recipe, KernelRecipe) else 1)
        record["train_accuracy"] = data.mean_over_ranks(accuracy(model, X, y), len(y))
        record["test_accuracy"] = accuracy(model, *data.test)
        record |= {"train_seconds": history.seconds[-1], **recipe.describe(model, history)}
    return model, record | {"run_dir": board.folder and str(board.folder)}
