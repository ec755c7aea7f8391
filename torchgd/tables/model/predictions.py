"""A model's predictions for a file, as CSV. Arrow makes the text, a column at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.matrix.arrays import Floats, Vector
from torchgd.tables.messages import option
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.schema import FILE
from torchgd.tables.read.table import Table

# Text that a spreadsheet would run, unless it is a number or a lone sign.
FORMULA = r"^ *[=+\-@\t\r＝＋－＠] *[^ ]"
SIGNED_NUMBER = r"^ *[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)? *$"


@dataclass(frozen=True)
class ExtraColumns:
    """What to write beside each prediction.

    Attributes:
        keep: columns to copy from the input.
        top: how many of the best classes to name.
    """

    keep: Sequence[str] = ()
    scores: bool = False
    probabilities: bool = False
    top: int = 0


def predictions_csv(model: TableModel, tables: Iterable[Table], wanted: ExtraColumns) -> Iterator[memoryview]:
    """The header and a line for each row, as UTF-8. A malformed row's line is empty but for what is kept."""
    classes = model.target.classes or []
    if wanted.scores:
        model.require_classes(option("scores"))
    if wanted.top:
        model.require_classes(option("top"))
    if wanted.probabilities:
        model.require_calibration(option("probabilities"))
    headings = _headings(classes, wanted)
    labels = _as_text(pa.array(classes, pa.large_string()))

    for number, table in enumerate(tables):
        keep = [FILE, *wanted.keep] if table.schema.format == "folder" else wanted.keep
        names = list(dict.fromkeys(map(table.find, keep)))
        X = model.matrix(table)
        kept = [_as_text(table.text(name).cast(pa.large_string()).combine_chunks()) for name in names]
        if number == 0:
            header = [f"input_{name}" if name in headings else name for name in names] + headings
            yield _lines([_as_text(pa.array([name], pa.large_string())) for name in header])
        malformed = np.zeros(len(table), bool)
        malformed[table.broken] = True
        for rows, scores in model.blocks(X):
            columns = list(_columns(model, scores, labels, wanted))
            if malformed[rows].any():
                columns = [pc.if_else(malformed[rows], None, column) for column in columns]
            yield _lines([column[rows] for column in kept] + columns)


def _headings(classes: Sequence[str], wanted: ExtraColumns) -> list[str]:
    """Of the columns that `_columns` gives."""
    headings = ["prediction"]
    headings += [f"top_{place}" for place in range(1, 1 + min(wanted.top, len(classes)))]
    if wanted.probabilities:
        headings += [f"probability_{name}" for name in classes]
    if wanted.scores:
        headings += [f"score_{name}" for name in classes]
    return headings


def _columns(model: TableModel, scores: Vector, labels: pa.Array, wanted: ExtraColumns) -> Iterator[pa.Array]:
    if model.target.classes is None:
        yield _numbers(_rounded(scores[:, 0]))
        return
    yield labels.take(scores.argmax(1))
    if wanted.top:
        yield from map(labels.take, np.argsort(-scores, axis=1, kind="stable")[:, : wanted.top].T)
    if wanted.probabilities and model.calibration:
        yield from map(_numbers, np.exp(model.calibration.log_probabilities(scores)).T.astype(np.float32))
    if wanted.scores:
        yield from map(_numbers, scores.T.astype(np.float32))


def _rounded(values: Vector) -> Vector:
    """To 15 significant digits, so that 0.1 + 0.2 is written as 0.3."""
    most_places = 22  # 10²² is the largest power of ten that float64 holds exactly
    with np.errstate(divide="ignore"):
        places = (14 - np.floor(np.log10(np.abs(values)))).clip(0, most_places).astype(int)
    factors = (np.longdouble(10) ** np.arange(most_places + 1))[places]
    return np.where(places < most_places, np.rint(values * factors).astype(float) / factors.astype(float), values)


def _numbers(values: Floats) -> pa.Array:
    return pa.array(np.ascontiguousarray(values)).cast(pa.large_string())


def _as_text(cells: pa.Array) -> pa.Array:
    """Quoted where CSV needs it, and never a spreadsheet's formula."""
    formulas = pc.and_not(pc.match_substring_regex(cells, FORMULA), pc.match_substring_regex(cells, SIGNED_NUMBER))
    if pc.any(formulas).as_py():
        cells = pc.if_else(formulas, pc.binary_replace_slice(cells, 0, 0, "'"), cells)
    special = pc.match_substring_regex(cells, '[",\r\n]')
    if not pc.any(special).as_py():
        return cells
    escaped = pc.replace_substring(pc.replace_substring_regex(cells, "\r\n?", "\n"), '"', '""')
    return pc.if_else(special, pc.replace_substring_regex(escaped, "(?s)^(.+)$", r'"\1"'), cells)


def _lines(columns: Sequence[pa.Array]) -> memoryview:
    """The rows' cells joined by commas, as one run of bytes."""

    def text(value: str) -> pa.Scalar:
        return pa.scalar(value, pa.large_string())

    # A line with nothing on it would be skipped by whoever reads it.
    empty = pc.JoinOptions("replace", '""' if len(columns) == 1 else "")
    rows = pc.binary_join_element_wise(*columns, text(","), options=empty)
    lines = pc.binary_join_element_wise(rows, text(""), text("\n"))  # the last argument is the separator
    _, offsets, content = lines.buffers()
    return memoryview(content)[: np.frombuffer(offsets, np.int64)[len(lines)]]
