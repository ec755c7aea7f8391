"""The options that commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class OptimizerName(StrEnum):
    SGD = "sgd"
    SGDM = "sgdm"
    ADAGRAD = "adagrad"


class DeviceName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def chosen_device(name: str) -> str:
    import torch

    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch finds no CUDA device here. Use --device cpu")
    return str(name) if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


DEFAULT_LOGDIR = Path("runs")

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the order of the rows.")]
Device = Annotated[DeviceName, Option(case_sensitive=False, help="auto is cuda where there is one.")]
Logdir = Annotated[Path, Option(file_okay=False, help="Each run gets a new TensorBoard folder in here.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON instead of a table.")]
Checkpoint = Annotated[Path | None, Option(dir_okay=False, help="A file to keep the training's state in, each epoch.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one yet.")]
