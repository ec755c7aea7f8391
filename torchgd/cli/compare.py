"""`torchgd compare`."""

from typing import TYPE_CHECKING, Any

from torchgd.cli import file_options, options, train_options
from torchgd.pipeline.options import Split

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading


@file_options.grouped(split=train_options.split, columns=file_options.columns, reading=file_options.reading)
def command(
    file: file_options.File,
    split: Split,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.Target = None,
    test: file_options.Test = None,
    as_json: options.Json = False,
) -> None:
    """Put naive Bayes, the linear SVM and the kernel SVM side by side on your own classes: held-out score and time."""
    from torchgd.pipeline.comparison import compare
    from torchgd.pipeline.notes import Notes
    from torchgd.pipeline.shards.conversion import Recipe
    from torchgd.report.terminal import show

    show(*compare(file, Recipe(target, reading, False, split=split, **columns), test, Notes()), as_json)
