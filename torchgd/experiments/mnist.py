"""What the MNIST commands have in common: opening the data, and training one model on it by a recipe."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR

import torchgd
from torchgd.data.mnist import ImageSet
from torchgd.experiments.optimizers import TWINS, momentum_setting, optimizer_class
from torchgd.history import History
from torchgd.nn import MLP, Adaline, LinearModel, LinearSVM, SoftmaxRegression
from torchgd.report import ProgressBar, TensorBoard
from torchgd.report.progress import Bars
from torchgd.report.terminal import note
from torchgd.runtime.ranks import ALONE, Ranks
from torchgd.training.sweeps import Prepared

if TYPE_CHECKING:
    from torchgd.estimators import KernelSVMClassifier

Record: TypeAlias = dict[str, Any]  # one run, as --json prints it
Module: TypeAlias = LinearModel | MLP
Trained: TypeAlias = "Module | KernelSVMClassifier"

LINEAR_MODULES: dict[str, Callable[..., LinearModel]] = {
    "adaline": Adaline,
    "svm": LinearSVM,
    "logistic": SoftmaxRegression,
}
MODELS = (*LINEAR_MODULES, "mlp")  # those that an optimizer trains


@dataclass(frozen=True)
class Images(ImageSet[torch.Tensor]):
    """This rank's part of a data set, for any number of fits."""

    ranks: Ranks = ALONE

    @cached_property
    def prepared(self) -> Prepared:
        """The training rows, checked and packed once."""
        return Prepared(*self.train)

    def mean_over_ranks(self, value: float, rows: int) -> float:
        values, weights = zip(*self.ranks.gather((value, rows)), strict=True)
        return fmean(values, weights)

    @cached_property
    def train_rows(self) -> int:
        return sum(self.ranks.gather(len(self.train[1])))


def open_data(
    read: Callable[[], ImageSet[np.ndarray]], device: str, ranks: Ranks = ALONE, in_turns: bool = False
) -> Images:
    """Put this rank's part of the data on the device, and say what was read.

    Args:
        in_turns: have the ranks read one after another, so that only one on each machine downloads.
    """
    turns = range(ranks.size) if in_turns else [ranks.rank]
    for turn in turns:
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


@dataclass(frozen=True)
class MnistRecipe:
    """How to train one model. A setting that does not apply to it is None.

    A linear model starts from zero weights, and the MLP from random ones that the seed decides. The rate falls
    linearly, and no bias decays. The kernel SVM is RBF, and takes only C and the seed.

    Attributes:
        optimizer: a name, or `package.module:Class`.
        lr: the first epoch's; None also until `suggested_lr` has found one.
        momentum: SGDM's, or the β₁ of Adam and its relatives.
        hidden: the widths of the MLP's hidden layers.
    """

    model: str
    loss: str | None = None
    optimizer: str = "dual"
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    seed: int = 0
    C: float | None = None
    hidden: tuple[int, ...] | None = None

    @property
    def has_optimizer(self) -> bool:
        """All but the kernel SVM do."""
        return self.model in MODELS

    def new_model(self, data: Images) -> Module:
        X = data.train[0]
        pixels = X.shape[1]
        classes = len(data.classes)
        if self.hidden:
            return _seeded_mlp(pixels, self.hidden, classes, self.seed).to(X.device, X.dtype)
        options = {"loss": self.loss.replace("-", "_")} if self.loss else {}
        return LINEAR_MODULES[self.model](pixels, classes, device=X.device, dtype=X.dtype, **options)

    def new_optimizer(self, model: Module, twin: bool = False) -> Optimizer:
        """The one that the recipe names, or its twin from torch.optim."""
        weights, biases = weights_and_biases(model)
        groups = [{"params": weights, "weight_decay": self.weight_decay}, {"params": biases, "weight_decay": 0.0}]
        kind = TWINS[self.optimizer] if twin else optimizer_class(self.optimizer)
        return kind(groups, lr=self.lr, **momentum_setting(self.optimizer, self.momentum))

    def suggested_lr(self, data: Images) -> float:
        """The rate that trials on the training set suggest for a fit of this length."""
        assert self.epochs and self.batch_size
        model = self.new_model(data)
        optimizer = replace(self, lr=1.0).new_optimizer(model)  # the trials replace the rate
        steps = self.epochs * ceil(len(data.train[1]) / self.batch_size)
        rate = torchgd.suggest_lr(model, optimizer, data.prepared, batch_size=self.batch_size, steps=steps)
        return min(data.ranks.gather(rate))

    def fit(self, data: Images, *, twin: bool = False, **options: Any) -> tuple[Trained, History]:
        """`options` go to `torchgd.fit`, or to the kernel SVM's constructor."""
        if self.C:
            from torchgd.estimators import KernelSVMClassifier

            machine = KernelSVMClassifier(self.C, random_state=self.seed, device=data.train[0].device, **options)
            return machine.fit(*data.train), machine.history_
        assert self.epochs
        model = self.new_model(data)
        optimizer = self.new_optimizer(model, twin)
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


def weights_and_biases(model: Module) -> tuple[list[torch.nn.Parameter], list[torch.nn.Parameter]]:
    """Of each layer, from the first on."""
    parameters = list(model.parameters())
    return parameters[0::2], parameters[1::2]


def _seeded_mlp(pixels: int, hidden: tuple[int, ...], classes: int, seed: int) -> MLP:
    """With `torch.nn.Linear`'s distribution, from a generator of its own: runs side by side share the global one."""
    model = MLP(pixels, hidden, classes)
    generator = torch.Generator().manual_seed(seed)
    for weight, bias in zip(*weights_and_biases(model), strict=True):
        bound = weight.shape[1] ** -0.5
        torch.nn.init.uniform_(weight, -bound, bound, generator)
        torch.nn.init.uniform_(bias, -bound, bound, generator)
    return model


def setting_text(value: object) -> str:
    """A setting as its option is written."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


class Result(NamedTuple):
    """One run. If it diverged there is no model, and the record says why under "diverged"."""

    name: str
    recipe: MnistRecipe
    model: "Trained | None"
    record: Record


def accuracy(model: Trained, X: torch.Tensor, y: torch.Tensor) -> float:
    return model.accuracy(X, y) if isinstance(model, Module) else float(model.score(X, y.cpu()))


def run(
    recipe: MnistRecipe, label: str, data: Images, logdir: Path, bars: Bars | None = None, **options: Any
) -> Result:
    """Fit and score one model, with a progress bar and a TensorBoard run. `options` go to `MnistRecipe.fit`."""
    X, y = data.train
    hparams = {
        "loss": recipe.loss or "",
        "hidden": setting_text(recipe.hidden or ()),
        "momentum": recipe.momentum or 0.0,
    }
    board = TensorBoard(
        logdir,
        "-".join([data.name, *label.split()]),
        test=data.test,
        image_shape=data.image_shape if recipe.has_optimizer else None,
        classes=data.classes,
        dataset=data.name,
        seed=recipe.seed,
        hparams=hparams if recipe.has_optimizer else {"loss": "hinge", "C": recipe.C},
    )
    record: Record = {"dataset": data.name, **asdict(recipe), "device": X.device.type}
    record |= {"train_rows": data.train_rows, "test_rows": len(data.test[1])}
    model: Trained | None = None
    try:
        model, history = recipe.fit(data, callbacks=[board, ProgressBar(label, bars)], **options)
    except torchgd.DivergenceError as error:
        record |= dict.fromkeys(["train_loss", "train_accuracy", "test_accuracy", "train_seconds"])
        advice = f"Try --lr {error.suggested_lr:g}" if error.suggested_lr else "Try a lower --lr"
        record["diverged"] = f"the loss diverged at a rate of {recipe.lr:g}. {advice}"
    else:
        record["train_loss"] = history.loss[-1]
        record["train_accuracy"] = data.mean_over_ranks(accuracy(model, X, y), len(y))
        record["test_accuracy"] = accuracy(model, *data.test)
        record["train_seconds"] = history.seconds[-1]
        if isinstance(model, Module):
            record["engine"] = history.engine
        else:
            record["train_loss"] /= model.C * len(y)  # the history holds the objective, C·Σ loss + ½‖w‖²
            record.update(epochs=history.epochs, duality_gap=model.duality_gap_, support_vectors=len(model.support_))
    record["run_dir"] = str(board.folder) if board.folder else None
    return Result(" ".join(label.split()), recipe, model, record)
