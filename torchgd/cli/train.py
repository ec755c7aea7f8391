"""`torchgd train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options, train_options
from torchgd.pipeline.options import Learner, Split, Streaming

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

Out = Annotated[Path | None, Option(metavar="MODEL", show_default="FILE's name", help="Where to save the model.")]


@file_options.grouped(
    learner=train_options.learner,
    split=train_options.split,
    streaming=train_options.streaming,
    columns=file_options.columns,
    reading=file_options.reading,
)
def command(
    file: file_options.File,
    learner: Learner,
    split: Split,
    streaming: Streaming,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.Target = None,
    out: Out = None,
    test: file_options.Test = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Train a model on your own file, score it on rows that it has not seen, and save it."""
    from torchgd.pipeline.notes import Notes
    from torchgd.pipeline.shards.conversion import Recipe
    from torchgd.pipeline.training import Training
    from torchgd.report.terminal import note, show, speaks

    recipe = Recipe(target, reading, learner.regression, split=split, **columns)
    outcome = Training(file, recipe, learner, streaming, Notes(), out, True, test, logdir).run()
    if speaks():
        record = outcome.record
        show(record, outcome.sections, as_json)
        logged = f" TensorBoard's log is in {record['run_dir']}" if record["run_dir"] else ""
        note(f"\nSaved {record['out']}, trained on all {record['train_rows']:,} rows.{logged}")
