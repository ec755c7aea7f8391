"""The settings of a training, checked. This imports only the standard library, so that --help stays quick."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Self

DEFAULT_HOLDOUT = 0.2


class OptionError(ValueError):
    """An option has a bad value, or does not go with another."""


class Kind(StrEnum):
    SVM = "svm"
    LOGISTIC = "logistic"
    ADALINE = "adaline"
    KERNEL_SVM = "kernel-svm"
    REGRESSION = "regression"
    NAIVE_BAYES = "naive-bayes"


class Kernel(StrEnum):
    RBF = "rbf"
    POLY = "poly"
    LINEAR = "linear"
    SIGMOID = "sigmoid"


class RegressionLoss(StrEnum):
    SQUARED = "squared"
    HUBER = "huber"


WITH_C = (Kind.SVM, Kind.LOGISTIC, Kind.KERNEL_SVM)
WITH_ALPHA = (Kind.ADALINE, Kind.REGRESSION)
LINEAR = (Kind.SVM, Kind.LOGISTIC, *WITH_ALPHA)
TAKEN_BY = {
    "C": WITH_C,
    "cv": (*WITH_C, Kind.REGRESSION),
    "alpha": WITH_ALPHA,
    "l1_ratio": (Kind.SVM, Kind.LOGISTIC, Kind.REGRESSION),
    "loss": (Kind.REGRESSION,),
    "kernel": (Kind.KERNEL_SVM,),
    "gamma": (Kind.KERNEL_SVM,),
    "solver": LINEAR,
    "balanced": (*WITH_C, Kind.ADALINE, Kind.NAIVE_BAYES),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Learner:
    """A kind of model and its settings. What is None takes its default, or is chosen from the rows."""

    model: Kind | None = None
    C: float | None = None
    cv: bool = False
    alpha: float | None = None
    l1_ratio: float | None = None
    loss: RegressionLoss | None = None
    kernel: Kernel | None = None
    gamma: float | None = None
    solver: str | None = None
    balanced: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name, choices in {"model": Kind, "loss": RegressionLoss, "kernel": Kernel}.items():
            if getattr(self, name) not in (None, *choices):
                raise OptionError(f"--{name} takes {', '.join(choices)}, and not {getattr(self, name)!r}.")
        for name in ("C", "alpha"):
            if self.cv and getattr(self, name) is not None:
                raise OptionError(f"--cv chooses {name}, so give one or the other.")
        if self.C is not None and not self.C > 0:
            raise OptionError("--C must be above 0.")
        for name in ("alpha", "gamma"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise OptionError(f"--{name} must be a finite number of 0 or more.")
        if not 0 <= (self.l1_ratio or 0) <= 1:
            raise OptionError("--l1-ratio must be from 0 to 1.")
        for name, kinds in TAKEN_BY.items() if self.model else ():
            if getattr(self, name) is not getattr(Learner, name) and self.model not in kinds:
                raise OptionError(f"{flag(name)} is for --model {' or '.join(kinds)}, and this model is {self.model}.")

    @property
    def regression(self) -> bool | None:
        """Whether the options ask for a regression. None leaves that to the target's values."""
        return self.model == Kind.REGRESSION if self.model else (self.loss is not None or None)

    @property
    def needs_calibration(self) -> bool:
        """Logistic regression's own probabilities are right, unless its classes were reweighted or C suits accuracy."""
        return not self.regression and (self.model != Kind.LOGISTIC or self.balanced or self.cv)

    def for_target(self, regression: bool) -> Self:
        return replace(self, model=self.model or (Kind.REGRESSION if regression else Kind.SVM))

    def given(self) -> dict[str, str | float | bool]:
        """The settings that are not left to their defaults. The device says nothing about the model."""
        names = ("model", *TAKEN_BY)
        return {name: value for name in names if (value := getattr(self, name)) is not getattr(Learner, name)}


@dataclass(frozen=True)
class Split:
    """Which rows to hold out.

    Attributes:
        holdout: their share.
        group: a column whose equal values stay on one side.
        time: a column whose latest rows are held out.
        calibration_only: another file gives the score, so these rows serve only to calibrate probabilities.
    """

    holdout: float = DEFAULT_HOLDOUT
    seed: int = 0
    group: str | None = None
    time: str | None = None
    calibration_only: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise OptionError(f"--holdout {self.holdout} is not a share from 0 to below 1.")
        if self.group and self.time:
            raise OptionError("--group and --time are two ways to split the rows, so give one or the other.")


@dataclass(frozen=True)
class Streaming:
    """Whether and how to train from shards on disk."""

    stream: bool = False
    cache: Path | None = None
    epochs: int | None = None
    checkpoint: Path | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        if self.resume and not self.checkpoint:
            raise OptionError("--resume needs the --checkpoint to go on from.")
        if self.epochs is not None and self.epochs < 1:
            raise OptionError("--epochs must be 1 or more.")

    @property
    def is_asked_for(self) -> bool:
        return bool(self.stream or self.checkpoint or under_torchrun())

    @property
    def checkpoints(self) -> tuple[Path | None, Path | None]:
        """That of the first fit, and that of the fit to all the rows if it is a second."""
        first = self.checkpoint and self.checkpoint.expanduser()
        return first, first and first.with_name(f"{first.name}.all")


def column_kinds(**columns: Sequence[str] | None) -> dict[str, str]:
    """From the columns of each kind, such as `ignore`, to the kind of each column."""
    kinds: dict[str, str] = {}
    for kind, names in columns.items():
        for name in map(str, () if names is None else [names] if isinstance(names, str | int) else names):
            if kinds.setdefault(name, kind) != kind:
                raise OptionError(f"{name!r} is given to both --{kinds[name]} and --{kind}.")
    return kinds


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
