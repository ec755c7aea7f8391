"""A model's predictions for a file, as CSV. Arrow makes the text, a column at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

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
class Wanted:
    """What to write beside each prediction.

    Attributes:
        keep: columns to copy from the input.
        top: how many of the best classes to name.
    """

    keep: Sequence[str] = ()
    scores: bool = False
    probabilities: bool = False
    top: int = 0


def predictions_csv(model: TableModel, tables: Iterable[Table], wanted: Wanted) -> Iterator[memoryview]:
    """The header and a line for each row, as UTF-8. A malformed row's line is empty but for what is kept."""
    classes = model.target.classes or []
    for name in ("scores", "top"):
        if getattr(wanted, name):
            model.require_classes(option(name))
    if wanted.probabilities:
        model.require_calibration(option("probabilities"))
    made = ["prediction", *(f"top_{place}" for place in range(1, 1 + min(wanted.top, len(classes))))]
    made += [f"probability_{name}" for name in classes if wanted.probabilities]
    made += [f"score_{name}" for name in classes if wanted.scores]
    labels = _as_text(pa.array(classes, pa.large_string()))

    for number, table in enumerate(tables):
        keep = [FILE, *wanted.keep] if table.schema.format == "folder" else wanted.keep
        names = list(dict.fromkeys(map(table.find, keep)))
        X = model.matrix(table)
        kept = [_as_text(table.text(name).cast(pa.large_string()).combine_chunks()) for name in names]
        if not number:
            header = chain((f"input_{name}" if name in made else name for name in names), made)
            yield _lines([_as_text(pa.array([name], pa.large_string())) for name in header])
        malformed = np.zeros(len(table), bool)
        malformed[table.broken] = True
        for rows, scores in model.blocks(X):
            columns = list(_columns(model, scores, labels, wanted))
            if malformed[rows].any():
                columns = [pc.if_else(malformed[rows], None, column) for column in columns]
            yield _lines([column[rows] for column in kept] + columns)


def _columns(model: TableModel, scores: Vector, labels: pa.Array, wanted: Wanted) -> Iterator[pa.Array]:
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
    with np.errstate(divide="ignore"):
        places = (14 - np.floor(np.log10(np.abs(values)))).clip(0, 22).astype(int)
    factors = (np.longdouble(10) ** np.arange(23))[places]
    return np.where(places < 22, np.rint(values * factors).astype(float) / factors.astype(float), values)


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
    def text(value: str) -> pa.Scalar:
        return pa.scalar(value, pa.large_string())

    # A line with nothing on it would be skipped by whoever reads it.
    empty = pc.JoinOptions("replace", '""' if len(columns) == 1 else "")
    lines = pc.binary_join_element_wise(
        pc.binary_join_element_wise(*columns, text(","), options=empty), text(""), text("\n")
    )
    _, offsets, content = lines.buffers()
    return memoryview(content)[: np.frombuffer(offsets, np.int64)[len(lines)]]
