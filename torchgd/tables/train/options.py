"""The settings of a training, checked. Each field is an option of `torchgd train` and a keyword of `torchgd.train`.

This imports no numerical library, so that --help stays quick.
"""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from typer import Option

from torchgd.runtime.ranks import under_torchrun
from torchgd.tables.messages import OptionError, joined, option

if TYPE_CHECKING:
    from torchgd.tables.read.schema import Reading


class Kind(StrEnum):
    SVM = "svm"
    LOGISTIC = "logistic"
    ADALINE = "adaline"
    KERNEL_SVM = "kernel-svm"
    REGRESSION = "regression"
    NAIVE_BAYES = "naive-bayes"


Kernel = Literal["rbf", "poly", "linear", "sigmoid"]
RegressionLoss = Literal["squared", "huber"]
Spelling = Literal["auto", "merge", "exact"]
WITH_C = (Kind.SVM, Kind.LOGISTIC, Kind.KERNEL_SVM)
LINEAR = (Kind.SVM, Kind.LOGISTIC, Kind.ADALINE, Kind.REGRESSION)
TAKEN_BY = {
    "C": WITH_C,
    "cv": (*WITH_C, Kind.REGRESSION),
    "alpha": (Kind.ADALINE, Kind.REGRESSION),
    "l1_ratio": (Kind.SVM, Kind.LOGISTIC, Kind.REGRESSION),
    "loss": (Kind.REGRESSION,),
    "kernel": (Kind.KERNEL_SVM,),
    "gamma": (Kind.KERNEL_SVM,),
    "solver": LINEAR,
    "balanced": (*WITH_C, Kind.ADALINE, Kind.NAIVE_BAYES),
}


@dataclass(frozen=True)
class Learner:
    """A kind of model and its settings. What is None takes its default, or is chosen from the rows."""

    model: Annotated[
        Kind | None,
        Option(case_sensitive=False, show_default="regression for a number, svm for classes", help="The model."),
    ] = None
    C: Annotated[
        float | None, Option("--C", "-C", show_default="1", help="The loss's weight in an SVM or logistic regression.")
    ] = None
    alpha: Annotated[
        float | None, Option(show_default="chosen from the rows", help="The penalty of a regression or of ADALINE.")
    ] = None
    cv: Annotated[bool, Option("--cv", help="Choose C or alpha by cross-validation on the training rows.")] = False
    l1_ratio: Annotated[
        float | None, Option(show_default="0", help="The penalty's share of L1, which sets weights to zero.")
    ] = None
    loss: Annotated[
        RegressionLoss | None,
        Option(case_sensitive=False, show_default="squared", help="A regression's loss. huber resists outliers."),
    ] = None
    kernel: Annotated[Kernel | None, Option(case_sensitive=False, show_default="rbf", help="The SVM's kernel.")] = None
    gamma: Annotated[float | None, Option(show_default="by the features' variance", help="The kernel's scale.")] = None
    solver: Annotated[str | None, Option(show_default="auto", help="A linear model's, as sgd, sgdm, adagrad.")] = None
    balanced: Annotated[bool, Option("--balanced", help="Weigh every class alike, however rare.")] = False
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(case_sensitive=False, help="Where to fit.")] = "cpu"

    def __post_init__(self) -> None:
        for name, choices in {"model": Kind, "loss": get_args(RegressionLoss), "kernel": get_args(Kernel)}.items():
            if getattr(self, name) not in (None, *choices):
                raise OptionError(option(name) + f" takes {', '.join(choices)}, and not {getattr(self, name)!r}.")
        if self.cv not in (False, True):
            raise OptionError(option("cv") + f" takes True or False, and not {self.cv!r}.")
        for name in ("C", "alpha"):
            if self.cv and getattr(self, name) is not None:
                raise OptionError(option("cv", True) + f" chooses {name}, so give one or the other.")
        if self.C is not None and not self.C > 0:
            raise OptionError(option("C") + " must be above 0.")
        for name in ("alpha", "gamma"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise OptionError(option(name) + " must be a finite number of 0 or more.")
        if not 0 <= (self.l1_ratio or 0) <= 1:
            raise OptionError(option("l1_ratio") + " must be from 0 to 1.")
        for name, kinds in TAKEN_BY.items() if self.model else ():
            if name in self.given() and self.model not in kinds:
                models = joined(" or ", (option("model", kind) for kind in kinds))
                raise OptionError(option(name) + " is for " + models + f", and this model is {self.model}.")

    @property
    def regression(self) -> bool | None:
        """Whether the options ask for a regression. None leaves that to the target's values."""
        return self.model == Kind.REGRESSION if self.model else (self.loss is not None or None)

    @property
    def needs_calibration(self) -> bool:
        """Logistic regression's own probabilities are right, unless its classes were reweighted or C suits accuracy."""
        return not self.regression and (self.model != Kind.LOGISTIC or self.balanced or self.cv)

    @property
    def needs_cross_validation(self) -> bool:
        """An L1 regression has no other way to choose its alpha."""
        return self.cv or bool(self.model == Kind.REGRESSION and self.l1_ratio and self.alpha is None)

    def for_target(self, regression: bool) -> Self:
        return replace(self, model=self.model or (Kind.REGRESSION if regression else Kind.SVM))

    def given(self) -> dict[str, str | float | bool]:
        """The settings that are not left to their defaults. The device says nothing about the model."""
        names = ("model", *TAKEN_BY)
        return {name: value for name in names if (value := getattr(self, name)) != getattr(Learner, name)}


@dataclass(frozen=True)
class Splitting:
    """Which rows to hold out."""

    holdout: Annotated[float, Option(help="The share of the rows to hold out for the score.")] = 0.2
    seed: Annotated[int, Option(help="Decides which rows are held out, and the solver's order.")] = 0
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Keep rows with the same value, such as a customer, on one side.")
    ] = None
    time: Annotated[str | None, Option(metavar="COLUMN", help="Hold out the latest rows by this column.")] = None

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise OptionError(option("holdout", self.holdout) + " is not a share from 0 to below 1.")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**32):
            raise OptionError(option("seed") + f" takes a whole number from 0 to {2**32 - 1}, and not {self.seed!r}.")
        if self.group and self.time:
            raise OptionError(
                option("group")
                + " and "
                + option("time")
                + " are two ways to split the rows, so give one or the other."
            )


@dataclass(frozen=True)
class Streaming:
    """Whether and how to train from shards on disk."""

    stream: Annotated[bool, Option("--stream", help="Train from shards on disk, even if the file fits in memory.")] = (
        False
    )
    cache: Annotated[
        Path | None,
        Option(file_okay=False, metavar="FOLDER", show_default="the user's cache", help="Where to keep the shards."),
    ] = None
    epochs: Annotated[
        int | None, Option(show_default="until it converges", help="A fixed budget of passes over the shards.")
    ] = None
    checkpoint: Annotated[
        Path | None, Option(dir_okay=False, help="A file to keep the training's state in, each epoch.")
    ] = None
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one yet.")] = False

    def __post_init__(self) -> None:
        if self.resume and not self.checkpoint:
            raise OptionError(option("resume", True) + " needs the " + option("checkpoint") + " to go on from.")
        if self.epochs is not None and self.epochs < 1:
            raise OptionError(option("epochs") + " must be 1 or more.")

    @property
    def is_asked_for(self) -> bool:
        return bool(self.stream or self.checkpoint or under_torchrun())

    @property
    def checkpoints(self) -> tuple[Path | None, Path | None]:
        """That of the first fit, and that of the fit to all the rows if it is a second."""
        first = self.checkpoint and self.checkpoint.expanduser()
        return first, first and first.with_name(f"{first.name}.all")


def reading(
    encoding: Annotated[str, Option(help="Of a text file without a byte-order mark, as windows-1252.")] = "utf-8",
    separator: Annotated[str | None, Option(help="Between fields: a character, or tab.")] = None,
    decimal: Annotated[Literal["point", "comma"] | None, Option(case_sensitive=False, help="The decimal mark.")] = None,
    dates: Annotated[
        Literal["dmy", "mdy", "ymd"] | None, Option(case_sensitive=False, help="The order in dates like 01/02/03.")
    ] = None,
    header: Annotated[bool | None, Option(help="Whether a row names the columns.", show_default=False)] = None,
    quotes: Annotated[bool | None, Option(help="Whether quotation marks enclose fields.", show_default=False)] = None,
    sheet: Annotated[str | None, Option(help="A workbook's sheet.", show_default="the first with the columns")] = None,
    keep_totals: Annotated[bool, Option("--keep-totals", help="Take rows that look like totals for data.")] = False,
) -> "Reading":
    from torchgd.tables.read.schema import Reading

    return Reading(encoding, separator, decimal, header, quotes, sheet, dates=dates, keep_totals=keep_totals)


def columns(
    number: Annotated[list[str] | None, Option(metavar="COLUMN", help="Take it for numbers. Repeatable.")] = None,
    category: Annotated[list[str] | None, Option(metavar="COLUMN", help="Take it for categories. Repeatable.")] = None,
    text: Annotated[list[str] | None, Option(metavar="COLUMN", help="Take it for free text. Repeatable.")] = None,
    ignore: Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave it out. Repeatable.")] = None,
    spelling: Annotated[
        Spelling,
        Option(case_sensitive=False, help='Whether "Spam", "spam" and "spam." are one label; exact also keeps "NA".'),
    ] = "auto",
) -> dict[str, Any]:
    """The `kinds` and `spelling` that `Examples.of` takes. From Python, one name may stand for a list of one."""
    if spelling not in get_args(Spelling):
        raise OptionError(option("spelling") + f" takes auto, merge or exact, and not {spelling!r}")
    kinds: dict[str, str] = {}
    for kind, names in {"number": number, "category": category, "text": text, "ignore": ignore}.items():
        for name in map(str, () if names is None else [names] if isinstance(names, str | int) else names):
            if kinds.setdefault(name, kind) != kind:
                raise OptionError(f"{name!r} is given to both " + option(kinds[name]) + " and " + option(kind) + ".")
    return {"kinds": kinds, "spelling": spelling}
