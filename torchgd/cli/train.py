"""`torchgd train` and `torchgd compare`, which fit models to a user's file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options
from torchgd.tables.train.options import Learner, Splitting, Streaming

if TYPE_CHECKING:
    from torchgd.tables.read.schema import Reading

ModelOut = Annotated[Path | None, Option(metavar="MODEL", show_default="FILE's name", help="Where to save the model.")]
Test = Annotated[Path | None, Option(metavar="FILE", help="Score on this file, and not on held-out rows.")]


@file_options.grouped(
    learner=Learner, split=Splitting, streaming=Streaming, columns=file_options.columns, reading=file_options.reading
)
def train(
    file: file_options.File,
    learner: Learner,
    split: Splitting,
    streaming: Streaming,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.TargetColumn = None,
    out: ModelOut = None,
    test: Test = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Train a model on your own file, score it on rows that it has not seen, and save it."""
    from torchgd.report.terminal import note, show, speaks
    from torchgd.tables.notes import Notes
    from torchgd.tables.train.examples import Recipe
    from torchgd.tables.train.training import Training

    options.explain_device_choices()
    recipe = Recipe(target, reading, split, **columns)
    training = Training(file, recipe, learner, streaming, Notes(), out, default_out=True, test=test, logdir=logdir)
    record = training.run().report
    if speaks():
        show(record, training.sections(record), as_json)
        logged = f" TensorBoard's log is in {record['run_dir']}" if record["run_dir"] else ""
        note(f"\nSaved {record['out']}, trained on all {record['train_rows']:,} rows.{logged}")


@file_options.grouped(split=Splitting, columns=file_options.columns, reading=file_options.reading)
def compare(
    file: file_options.File,
    split: Splitting,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.TargetColumn = None,
    test: Test = None,
    as_json: options.Json = False,
) -> None:
    """Put naive Bayes, the linear SVM and the kernel SVM side by side on your own classes: held-out score and time."""
    from torchgd.report.terminal import show
    from torchgd.tables.notes import Notes
    from torchgd.tables.train.comparison import compare_models
    from torchgd.tables.train.examples import Recipe

    show(*compare_models(file, Recipe(target, reading, split, **columns, regression=False), test, Notes()), as_json)
