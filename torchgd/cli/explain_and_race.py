"""`torchgd explain` and `torchgd race`, which work on a worked example or on the user's file."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from torchgd.cli import file_options, options

if TYPE_CHECKING:
    from torchgd.experiments.problem import LeastSquaresProblem
    from torchgd.tables.read.schema import Reading

MOST_ROWS = 500  # in a picture; more would hide each other
MOST_SECONDS = 3600
BY_STEP = "Draw a point for each step, which shows stochastic descent's noise, or for each epoch."


def _new_or_empty(out: Path | None) -> Path | None:
    if out and out.exists() and any(out.iterdir()):
        raise ValueError(f"--out {out} is not empty, so it is left alone. Choose another name")
    return out


OutFolder = Annotated[
    Path | None,
    Option(
        file_okay=False,
        metavar="FOLDER",
        callback=_new_or_empty,
        show_default="the run's",
        help="A new or empty folder for the pictures.",
    ),
]


ExampleName = StrEnum("ExampleName", ["one-feature", "two-features"])


@dataclass(frozen=True)
class ProblemSource:
    """A user's file or a worked example. The fields are options of both commands."""

    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Your own data, in any form that train reads.", show_default=False)
    ] = None
    example: Annotated[ExampleName | None, Option(case_sensitive=False, help="A worked example, without FILE.")] = None
    target: file_options.TargetColumn = None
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

    def problems(
        self, reading: "Reading", columns: dict[str, Any], most_drawn: int | None = None
    ) -> list["LeastSquaresProblem"]:
        """The file's, or the example, or else both examples."""
        from torchgd.experiments.problem import read_problem, worked_example

        if self.file:
            return [read_problem(self.file, reading, columns, self.target, self.feature, self.positive, most_drawn)]
        return [worked_example(name) for name in ([self.example] if self.example else ExampleName)]


@file_options.grouped(source=ProblemSource, columns=file_options.columns, reading=file_options.reading)
def explain(
    source: ProblemSource,
    columns: dict[str, Any],
    reading: "Reading",
    lr: Annotated[float | None, Option(help="The rate of SGD and SGDM.", show_default="a safe one")] = None,
    momentum: Annotated[float, Option(help="SGDM's momentum.")] = 0.9,
    batch_size: Annotated[int | None, Option(min=1, help="Rows per step.", show_default="all")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Of each path.", show_default="for 1,000 points")] = None,
    by_step: Annotated[bool | None, Option("--by-step/--by-epoch", help=BY_STEP, show_default="by step")] = None,
    seed: options.Seed = 0,
    out: OutFolder = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
) -> None:
    """Draw and explain gradient descent on both worked examples, or on one or two features of your own file."""
    lr_is_valid = lr is None or 0 < lr < math.inf
    if not (lr_is_valid and 0 < momentum < 1):
        raise BadParameter("--lr must be a finite number above 0, and --momentum above 0 and below 1.")

    from torchgd.experiments.explain import Lesson, explain
    from torchgd.plot.files import PictureFolder
    from torchgd.report.terminal import note, printable
    from torchgd.tables.notes import Notes

    problems = source.problems(reading, columns, MOST_ROWS)
    lessons = {}
    for problem in problems:
        subfolder = "" if source.file else problem.name
        lessons[subfolder] = Lesson(problem, lr, momentum, batch_size, epochs, by_step, seed)
    folder = PictureFolder(logdir, f"explain-{problems[0].name}" if source.file else "explain", out)
    with Notes().on_warnings():
        for file in explain(lessons, folder):
            print(printable(str(file)), flush=True)
    log = f" TensorBoard's log is in {folder.log.folder}" if folder.log.folder else ""
    note(f"Open {file} in a browser.{log}")


@file_options.grouped(source=ProblemSource, columns=file_options.columns, reading=file_options.reading)
def race(
    source: ProblemSource,
    columns: dict[str, Any],
    reading: "Reading",
    tol: Annotated[float, Option(help="The finish line: the loss above the optimum's, for each row.")] = 1e-6,
    seconds: Annotated[float, Option(help="How long each method may go on.")] = 3.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the random methods' steps.")] = 0,
    out: OutFolder = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Race every way to the least squared error, on a worked example or on your own file, and draw the result."""
    if not (0 < tol <= 1 and 0 < seconds <= MOST_SECONDS):
        raise BadParameter(f"--tol must be above 0 and at most 1, and --seconds above 0 and at most {MOST_SECONDS}.")

    from torchgd.experiments.race import Race, verdict
    from torchgd.plot.files import PictureFolder
    from torchgd.report.terminal import note, show

    problem = source.problems(reading, columns)[0]
    race = Race(problem, tol, seconds, seed)
    records = []
    for record in race.results():
        records.append(record)
        if "left_out" in record:
            note(f"{record['method']} is left out. {record['left_out']}", "yellow")
        else:
            note(f"Ran {record['method']}")

    ran = [record for record in records if "left_out" not in record]
    result = {"problem": problem.name, "optimum": race.least, "goal": race.goal, "methods": records}
    picture = None
    try:
        folder = PictureFolder(logdir, f"race-{problem.name}", out)
        picture = str(folder.add(race.picture(ran), Path("race.png"), "race/result"))
    except OSError as error:  # the table is still worth having
        note(f"The picture cannot be saved: {error}", "yellow")
    show(result | {"verdict": verdict(records), "picture": picture}, [race.table(ran)], as_json)
    if not as_json:
        if not all(record["arrived"] for record in ran):
            print(f"\n* short of the finish line, J = {race.goal:.10g}")
        print(f"\n{verdict(records)}")
    if picture:
        note(f"\nThe picture is {picture}")
