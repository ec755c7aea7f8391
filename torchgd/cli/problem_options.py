"""The options that choose what `explain` and `race` work on: a worked example, or the user's file."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from torchgd.cli import file_options

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading
    from torchgd.experiments.problem import Problem


def _new_or_empty(out: Path | None) -> Path | None:
    if out and out.exists() and any(out.iterdir()):
        raise ValueError(f"--out {out} is not empty, so it is left alone. Choose another name")
    return out


Out = Annotated[
    Path | None,
    Option(
        file_okay=False,
        metavar="FOLDER",
        callback=_new_or_empty,
        show_default="the run's",
        help="A new or empty folder for the pictures.",
    ),
]


class Example(StrEnum):
    ONE_FEATURE = "one-feature"
    TWO_FEATURES = "two-features"


@dataclass(frozen=True)
class Source:
    """The fields are options of both commands."""

    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Your own data, in any form that train reads.", show_default=False)
    ] = None
    example: Annotated[Example | None, Option(case_sensitive=False, help="A worked example, without FILE.")] = None
    target: file_options.Target = None
    feature: Annotated[
        list[str] | None, Option(metavar="COLUMN", show_default="all", help="Use only this column. Repeatable.")
    ] = None
    positive: Annotated[
        str | None, Option(metavar="CLASS", show_default="the last", help="The class to tell from the rest.")
    ] = None

    def __post_init__(self) -> None:
        if self.file and self.example:
            raise BadParameter("give a FILE or an --example, not both.")
        if not self.file and (self.target or self.feature or self.positive):
            raise BadParameter("--target, --feature and --positive describe a FILE, and none is given.")

    def read(self, reading: "Reading", columns: dict[str, Any], most_drawn: int | None = None) -> "Problem":
        from torchgd.experiments.problem import read_problem

        assert self.file
        return read_problem(self.file, reading, columns, self.target, self.feature, self.positive, most_drawn)
