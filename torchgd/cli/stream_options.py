"""The options of `torchgd train` for a file that is read from disk as it trains."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from torchgd.cli import options
from torchgd.cli.learner import LEAST_SQUARES, Kind, Learner

ASKING = "--stream, which --checkpoint and torchrun imply"


@dataclass(frozen=True)
class Streaming:
    """The fields are options of `torchgd train`."""

    stream: Annotated[bool, Option("--stream", help="Train from shards on disk, for a file of any size.")] = False
    cache: Annotated[
        Path | None,
        Option(file_okay=False, metavar="FOLDER", show_default="the user's cache", help="Where to keep the shards."),
    ] = None
    epochs: Annotated[int | None, Option(min=1, show_default="by the file's size", help="Passes over the shards.")] = (
        None
    )
    checkpoint: options.Checkpoint = None
    resume: options.Resume = False

    def __post_init__(self) -> None:
        if self.resume and not self.checkpoint:
            raise BadParameter("--resume needs the --checkpoint to go on from.")
        for name in () if self.is_on else ("cache", "epochs"):
            if getattr(self, name):
                raise BadParameter(f"--{name} is for --stream.")

    @property
    def is_on(self) -> bool:
        return bool(self.stream or self.checkpoint or "TORCHELASTIC_RUN_ID" in os.environ)

    @property
    def checkpoints(self) -> list[Path | None]:
        """That of the first fit, and that of the fit to all the rows if it is a second."""
        first = self.checkpoint and self.checkpoint.expanduser()
        return [first, first and first.with_name(f"{first.name}.all")]


def require_streamable(learner: Learner) -> None:
    if learner.model not in (None, Kind.SVM, *LEAST_SQUARES):
        raise BadParameter(f"--model {learner.model} cannot go with {ASKING}. Use svm, adaline or regression.")
    if learner.cv or math.inf == learner.C:
        raise BadParameter(f"{'--cv' if learner.cv else 'A hard margin'} cannot go with {ASKING}. Give a finite --C.")
    if learner.solver not in (None, "auto", *options.OptimizerName):
        raise BadParameter(f"--solver {learner.solver} cannot go with {ASKING}. Use adagrad, sgd or sgdm.")
