"""`torchgd predict`."""

import csv
import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options

if TYPE_CHECKING:
    from torchgd.data.layout import Reading

BLOCK_ROWS = 2**16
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
    import numpy as np

    from torchgd.cli.trial import open_model, telling
    from torchgd.data.reading import FILE

    model = open_model(model_file)
    if scores and model.target.classes is None:
        raise ValueError("--scores is for classes, and this model predicts a number")
    with telling(model.read(file, reading), []) as table:
        names = [FILE] * (table.place_word == FILE) + [table.find(name) for name in keep or ()]
        kept = {name: table.columns[name] for name in names}
        X = model.matrix(table)
        made = {"prediction": model.spell(model.apply("predict", X), table)}
        if scores:
            values = model.scores(X).astype(np.float32)
            values[table.broken] = np.nan
            made |= {f"score_{name}": column for name, column in zip(model.target.classes or (), values.T, strict=True)}

    _write([[f"input_{name}" if name in made else name] for name in kept] + [[name] for name in made])
    for start in range(0, len(table), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        texts = [column[rows].to_pylist() for column in kept.values()]
        _write(texts + [_cells(column[rows]) for column in made.values()])


def _cells(values: Any) -> list[Any]:
    if values.dtype == object:
        return values.tolist()
    # A float32 has fewer digits than it shows once it is a Python float.
    style = ".7g" if values.itemsize == 4 else ".15g"
    return [float(format(value, style)) if value == value else None for value in values.tolist()]


def _write(columns: Sequence[Sequence[Any]]) -> None:
    """Write rows as UTF-8, whatever the locale. No text becomes a spreadsheet's formula or a terminal's command."""
    from torchgd.data.spelling import NUMBER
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
    sys.stdout.buffer.write((printable(text.getvalue()) if sys.stdout.isatty() else text.getvalue()).encode())
    sys.stdout.flush()
