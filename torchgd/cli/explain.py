"""`torchgd explain`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options
from torchgd.cli.problem_options import Example, Source

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

MOST_ROWS = 500  # more would hide each other
Out = Annotated[
    Path | None,
    Option(file_okay=False, metavar="FOLDER", show_default="the run's", help="A new or empty folder for the files."),
]


@file_options.grouped(source=Source, columns=file_options.columns, reading=file_options.reading)
def command(
    source: Source,
    columns: dict[str, Any],
    reading: "Reading",
    out: Out = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
) -> None:
    """Draw gradient descent on both worked examples, or on one or two features of your own file."""
    if out and out.exists() and any(out.iterdir()):
        raise ValueError(f"--out {out} is not empty, so it is left alone. Choose another name")

    from torch.utils.tensorboard import SummaryWriter

    from torchgd.experiments.explain import pictures
    from torchgd.experiments.problem import read_problem, worked_example
    from torchgd.report.events import new_run_folder
    from torchgd.report.figures.files import log_file, save
    from torchgd.report.terminal import note, printable

    if source.file:
        problems = {"": read_problem(source, reading, columns, MOST_ROWS)}
    else:
        problems = {str(name): worked_example(name) for name in ([source.example] if source.example else Example)}
    run = new_run_folder(logdir, f"explain-{source.file.resolve().name}" if source.file else "explain")
    with SummaryWriter(run) as writer, warnings.catch_warnings(record=True) as caught:
        for part, problem in problems.items():
            (folder := (out or run) / part).mkdir(parents=True, exist_ok=True)
            for name, picture in pictures(problem):
                save(picture, path := folder / name)
                log_file(writer, f"{part or 'explain'}/{path.stem}", path)
                print(printable(str(path)), flush=True)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        note(f"Warning: {message}", "yellow")
    note(f"TensorBoard's log is in {run}")
