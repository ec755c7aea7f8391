"""The options of the commands that train on MNIST."""

import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option
from typer.models import OptionInfo

from torchgd.cli import options

if TYPE_CHECKING:
    import numpy as np

    from torchgd.data.mnist import ImageSet
    from torchgd.experiments.mnist import MnistRecipe

ModuleName = StrEnum("ModuleName", ["adaline", "svm", "logistic", "mlp"])
ModelName = StrEnum("ModelName", [*map(str, ModuleName), "kernel-svm"])  # type: ignore[misc]
LossName = StrEnum("LossName", ["hinge", "squared-hinge", "multiclass-hinge"])
DatasetName = StrEnum("DatasetName", ["mnist", "fashion-mnist"])
DtypeName = StrEnum("DtypeName", ["float32", "float64"])
OPTIMIZER_NAMES = ("sgd", "sgdm", "adagrad", "adam", "adamw", "rmsprop", "adadelta", "nadam", "radam", "adamax")

DEFAULTS: dict[str, list[object]] = {
    "model": ["adaline", "svm"],
    "loss": ["hinge"],
    "hidden": [(256,)],
    "C": [10.0],
    "optimizer": ["sgd", "sgdm", "adagrad"],
    "batch_size": [64],
    "lr": [None],
    "momentum": [0.9],
    "weight_decay": [1e-4],
    "seed": [0],
}
APPLIES_TO = {
    "--loss": "--model svm",
    "--hidden": "--model mlp",
    "--momentum": "--optimizer sgdm, adam, adamw, nadam, radam or adamax",
    "-C": "--model kernel-svm",
}


def _check_each(allowed: Callable[[float], bool], wording: str) -> Callable[[list[float] | None], list[float] | None]:
    def check(values: list[float] | None) -> list[float] | None:
        for value in values or ():
            if not allowed(value):
                raise BadParameter(f"{value} is not {wording}.")
        return values

    return check


_positive = _check_each(lambda value: 0 < value < math.inf, "a finite number above 0")
_not_negative = _check_each(lambda value: 0 <= value < math.inf, "a finite number of 0 or more")
_below_one = _check_each(lambda value: 0 <= value < 1, "at least 0 and below 1")


def _optimizer_names(values: list[str] | None) -> list[str]:
    """Our own names in lower case, and each `package.module:Class` as it is."""
    names = []
    for value in values or ():
        module, _, class_name = value.partition(":")
        if value.lower() in OPTIMIZER_NAMES:
            names.append(value.lower())
        elif module.endswith(".py"):
            raise BadParameter(f"{value!r} names a file. Name its module, without .py, as in my_rules:Lion.")
        elif all(word.isidentifier() for word in (*module.split("."), class_name)):
            names.append(value)
        else:
            raise BadParameter(f"{value!r} is none of {', '.join(OPTIMIZER_NAMES)}, and no package.module:Class.")
    return names


def _widths(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[1-9][0-9]{0,8} *(, *[1-9][0-9]{0,8} *)*", text):
        raise BadParameter(f"{text!r} is not a list of widths above 0, such as 256,128.", param_hint="'--hidden'")
    return tuple(int(width) for width in text.split(","))


def _repeated(flag: str, text: str, default: object = None, **more: Any) -> OptionInfo:
    """An option that may be given several times. Its value is None unless it is given at least once."""
    shown = default or ", ".join(map(str, DEFAULTS[flag.lstrip("-").replace("-", "_")]))
    return Option(flag, show_default=str(shown), help=f"{text} Repeatable.", case_sensitive=False, **more)


def epochs_option(default: int) -> OptionInfo:
    return _repeated("--epochs", "Passes over the training set.", default, min=1)


ModelNames = Annotated[list[ModelName] | None, _repeated("--model", "The model.")]
ModuleNames = Annotated[list[ModuleName] | None, _repeated("--model", "The model.")]
LossNames = Annotated[list[LossName] | None, _repeated("--loss", "The linear SVM's loss.")]
Hidden = Annotated[
    list[str] | None, _repeated("--hidden", "The MLP's hidden layers, as 256,128.", 256, metavar="WIDTHS")
]
Optimizers = Annotated[
    list[str] | None,
    _repeated(
        "--optimizer",
        f"{', '.join(OPTIMIZER_NAMES)}, or your own as package.module:Class.",
        metavar="NAME",
        callback=_optimizer_names,
    ),
]
Seeds = Annotated[
    list[int] | None,
    _repeated("--seed", "Decides the order of the rows, and the MLP's first weights.", min=0, max=2**32 - 1),
]
Cs = Annotated[list[float] | None, _repeated("-C", "The kernel SVM's C.", callback=_positive)]
Dtype = Annotated[DtypeName, Option(case_sensitive=False, help="The precision of the data and the weights.")]


@dataclass(frozen=True)
class GridOptions:
    """The settings to combine. The fields are options."""

    loss: LossNames = None
    optimizer: Optimizers = None
    batch_size: Annotated[
        list[int] | None,
        _repeated("--batch-size", "Rows per step: 1 is stochastic descent, all rows is batch descent.", min=1),
    ] = None
    lr: Annotated[
        list[float] | None,
        _repeated("--lr", "The first epoch's rate; it falls linearly.", "found by short trials", callback=_positive),
    ] = None
    momentum: Annotated[
        list[float] | None, _repeated("--momentum", "SGDM's momentum, and Adam's beta 1.", callback=_below_one)
    ] = None
    weight_decay: Annotated[
        list[float] | None,
        _repeated("--weight-decay", "L2 penalty on the weights, never on the bias.", callback=_not_negative),
    ] = None
    seed: Seeds = None
    hidden: Hidden = None

    def recipes(
        self, models: Sequence[str] | None, epochs: Sequence[int], C: Sequence[float] | None = None
    ) -> list["MnistRecipe"]:
        from torchgd.experiments.optimizers import check_usable
        from torchgd.experiments.sweep import grid

        settings = vars(self) | {"model": models, "epochs": epochs, "C": C}
        settings["hidden"] = [_widths(text) for text in self.hidden or ()]
        # A choice becomes a plain string, which a checkpoint or a model file can hold.
        given = {name: [getattr(one, "value", one) for one in values] for name, values in settings.items() if values}
        recipes = grid(DEFAULTS | given)
        for option, owner in APPLIES_TO.items():
            name = option.lstrip("-")
            if name in given and all(getattr(recipe, name) is None for recipe in recipes):
                raise BadParameter(f"{option} applies only to {owner}.")
        for optimizer, decay in dict.fromkeys((recipe.optimizer, recipe.weight_decay) for recipe in recipes):
            if optimizer not in OPTIMIZER_NAMES and decay is not None:
                try:
                    check_usable(optimizer, decay)
                except ValueError as error:
                    raise BadParameter(str(error), param_hint="'--optimizer'") from error
        return recipes


@dataclass(frozen=True)
class ImageSource:
    """Which images, and where to put them. The fields are options."""

    device: options.Device = options.DeviceName.AUTO
    dataset: Annotated[DatasetName, Option(case_sensitive=False, help="The data set.")] = DatasetName.mnist
    data_dir: Annotated[
        Path | None, Option(show_default="$TORCHGD_DATA, then the cache", help="The folder with the four IDX files.")
    ] = None
    download: Annotated[bool, Option("--download", help="Fetch the data set if it is not on disk.")] = False

    def start_reading(self, dtype: str = "float32") -> Callable[[], "ImageSet[np.ndarray]"]:
        """A function that gives the images. Unless they may need fetching, a thread unpacks them while torch loads."""
        from torchgd.data.mnist import read_mnist

        read = partial(read_mnist, str(self.dataset), self.data_dir, download=self.download, dtype=str(dtype))
        if self.download:
            return read
        pool = ThreadPoolExecutor(1)
        reading = pool.submit(read)
        pool.shutdown(wait=False)
        return reading.result
