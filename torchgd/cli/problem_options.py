"""The options that choose what `explain` and `race` work on: a worked example, or the user's file."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from torchgd.cli import file_options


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
