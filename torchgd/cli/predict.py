"""`torchgd predict`."""

import csv
import io
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading
    from torchgd.data.readers.table import Table
    from torchgd.pipeline.model import TableModel

BLOCK_CELLS = 2**18
HELD_BYTES = 2**24  # of the output in memory; the rest waits in a temporary file
FORMULA_STARTS = tuple("=+-@\t\r＝＋－＠")
Scores = Annotated[bool, Option("--scores", help="Add each class's score. The largest wins.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output. Repeatable.")]


@file_options.grouped(reading=file_options.reading)
def command(
    model_file: file_options.ModelFile,
    file: file_options.File,
    reading: "Reading",
    scores: Scores = False,
    keep: Keep = None,
) -> None:
    """Write a prediction for each row of a file, as CSV on standard output."""
    from torchgd.cli.trial import open_model, telling_parts

    model = open_model(model_file)
    if scores and model.target.classes is None:
        raise ValueError("--scores is for classes, and this model predicts a number")
    # Nothing is written before the end, so that a fault far down the file leaves no output that looks whole.
    with SpooledTemporaryFile(HELD_BYTES) as output:
        with telling_parts(model.read_parts(file, reading), []) as tables:
            for number, table in enumerate(tables):
                blocks = _blocks(model, table, scores, keep or ())
                header = next(blocks)
                output.writelines(map(_csv, blocks if number else chain([header], blocks)))
        output.seek(0)
        shutil.copyfileobj(output, sys.stdout.buffer)
    sys.stdout.flush()


def _blocks(model: "TableModel", table: "Table", scores: bool, keep: Sequence[str]) -> Iterator[list[list[Any]]]:
    """The output's columns: their names, and then their cells for some rows at a time."""
    import numpy as np

    from torchgd.data.readers.reading import FILE

    names = [FILE] * (table.place_word == FILE) + [table.find(name) for name in keep]
    kept = {name: table.columns[name] for name in names}
    X = model.matrix(table)
    predicted = model.spell(model.apply("predict", X), table)
    made = ["prediction", *(f"score_{name}" for name in (model.target.classes or () if scores else ()))]
    yield [[f"input_{name}" if name in made else name] for name in kept] + [[name] for name in made]

    step = max(1, BLOCK_CELLS // (len(kept) + len(made)))
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        columns = [predicted[rows]]
        if scores:
            values = model.scores(X[rows]).astype(np.float32)
            values[np.isin(start + np.arange(len(values)), table.broken)] = np.nan
            columns += list(values.T)
        yield [column[rows].to_pylist() for column in kept.values()] + list(map(_cells, columns))


def _cells(values: Any) -> list[Any]:
    if values.dtype == object:
        return values.tolist()
    # A float32 has fewer digits than it shows once it is a Python float.
    style = ".7g" if values.itemsize == 4 else ".15g"
    return [float(format(value, style)) if value == value else None for value in values.tolist()]


def _csv(columns: Sequence[Sequence[Any]]) -> bytes:
    """Rows as UTF-8, whatever the locale. No text becomes a spreadsheet's formula or a terminal's command."""
    from torchgd.data.readers.spelling import NUMBER
    from torchgd.report.terminal import printable

    def as_text(cell: str) -> str:
        bare = cell.strip(" ")
        formula = bare.startswith(FORMULA_STARTS) and len(bare) > 1 and not NUMBER.fullmatch(bare.replace(",", "."))
        return ("'" * formula + cell).replace("\r\n", "\n").replace("\r", "\n")  # the writer quotes only "\n"

    safe = [{cell: as_text(cell) for cell in set(column) if isinstance(cell, str)} for column in columns]
    columns = [
        list(map(cells.get, column, column)) if cells else column for cells, column in zip(safe, columns, strict=True)
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
    return (printable(text.getvalue()) if sys.stdout.isatty() else text.getvalue()).encode()
