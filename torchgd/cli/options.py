"""The options that commands share."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option


class ModelName(StrEnum):
    ADALINE = "adaline"
    SVM = "svm"


class TrainedName(StrEnum):
    ADALINE = "adaline"
    SVM = "svm"
    KERNEL_SVM = "kernel-svm"


class OptimizerName(StrEnum):
    SGD = "sgd"
    SGDM = "sgdm"
    ADAGRAD = "adagrad"


class DatasetName(StrEnum):
    MNIST = "mnist"
    FASHION_MNIST = "fashion-mnist"


class DeviceName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class DtypeName(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


def chosen_device(name: str) -> str:
    import torch

    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch finds no CUDA device here. Use --device cpu")
    return str(name) if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter(f"{value} is not a finite number above 0.")
    return value


def _not_negative(value: float) -> float:
    if not 0 <= value < math.inf:
        raise BadParameter(f"{value} is not a finite number of 0 or more.")
    return value


DEFAULT_BATCH_SIZE = 64
DEFAULT_WEIGHT_DECAY = 1e-4
DEFAULT_LOGDIR = Path("runs")

Models = Annotated[
    list[ModelName] | None,
    Option("--model", case_sensitive=False, show_default="both", help="The model. Repeat for several."),
]
TrainedModels = Annotated[
    list[TrainedName] | None,
    Option("--model", case_sensitive=False, show_default="adaline and svm", help="The model. Repeat for several."),
]
Hardness = Annotated[float, Option("-C", callback=_positive, help="The kernel SVM's C. It takes no optimizer or rate.")]
Optimizers = Annotated[
    list[OptimizerName] | None,
    Option("--optimizer", case_sensitive=False, show_default="all", help="The optimizer. Repeat for several."),
]
Epochs = Annotated[int, Option(min=1, help="Passes over the training set.")]
BatchSize = Annotated[int, Option(min=1, help="Rows per step: 1 is stochastic descent, all rows or more is batch.")]
Rate = Annotated[
    float | None,
    Option(callback=_positive, show_default="found by short trials", help="The first epoch's rate; it falls linearly."),
]
WeightDecay = Annotated[float, Option(callback=_not_negative, help="L2 penalty on the weights, never on the bias.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the order of the rows.")]
Device = Annotated[DeviceName, Option(case_sensitive=False, help="auto is cuda where there is one.")]
Dtype = Annotated[DtypeName, Option(case_sensitive=False, help="The precision of the data and the weights.")]
Dataset = Annotated[DatasetName, Option(case_sensitive=False, help="The data set.")]
DataDir = Annotated[
    Path | None,
    Option(show_default="$TORCHGD_DATA, then the cache", help="The folder with the four IDX files."),
]
Download = Annotated[bool, Option("--download", help="Fetch the data set if it is not on disk.")]
Logdir = Annotated[Path, Option(file_okay=False, help="Each run gets a new TensorBoard folder in here.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON instead of a table.")]
Checkpoint = Annotated[Path | None, Option(dir_okay=False, help="A file to keep the training's state in, each epoch.")]
CheckpointFolder = Annotated[
    Path | None, Option("--checkpoint", file_okay=False, help="A folder to keep each run's state in, each epoch.")
]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one yet.")]
