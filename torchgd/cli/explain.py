"""`torchgd explain`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from torchgd.cli import file_options, options
from torchgd.cli.problem_options import Example, Out, Source

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

MOST_ROWS = 500  # more would hide each other
BY_STEP = "Draw a point for each step, which shows stochastic descent's noise, or for each epoch."


@file_options.grouped(source=Source, columns=file_options.columns, reading=file_options.reading)
def command(
    source: Source,
    columns: dict[str, Any],
    reading: "Reading",
    lr: Annotated[float | None, Option(help="The rate of SGD and SGDM.", show_default="a safe one")] = None,
    momentum: Annotated[float, Option(help="SGDM's momentum.")] = 0.9,
    batch_size: Annotated[int | None, Option(min=1, help="Rows per step.", show_default="all")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Of each path.", show_default="for 1,000 points")] = None,
    by_step: Annotated[bool | None, Option("--by-step/--by-epoch", help=BY_STEP, show_default="by step")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the order of the rows.")] = 0,
    out: Out = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
) -> None:
    """Draw and explain gradient descent on both worked examples, or on one or two features of your own file."""
    if not ((lr is None or 0 < lr < math.inf) and 0 < momentum < 1):
        raise BadParameter("--lr must be a finite number above 0, and --momentum above 0 and below 1.")

    from torchgd.experiments.explain import Descent, Lesson, explain
    from torchgd.experiments.problem import worked_example
    from torchgd.pipeline.notes import Notes
    from torchgd.report.figures.folder import PictureFolder
    from torchgd.report.terminal import note, printable

    if source.file:
        problems = {"": source.read(reading, columns, MOST_ROWS)}
    else:
        problems = {str(name): worked_example(name) for name in ([source.example] if source.example else Example)}
    descent = Descent(lr, momentum, batch_size, epochs, by_step, seed)
    lessons = {part: Lesson(problem, descent) for part, problem in problems.items()}
    folder = PictureFolder(logdir, f"explain-{problems[''].name}" if source.file else "explain", out)
    with Notes().on_warnings():
        for file in explain(lessons, folder):
            print(printable(str(file)), flush=True)
    note(f"Open {file} in a browser." + f" TensorBoard's log is in {folder.run}" * bool(folder.run))
