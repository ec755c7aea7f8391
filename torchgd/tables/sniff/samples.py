"""A random sample of each column's filled cells, drawn from all the rows of a file of any size.

Whether a cell is drawn depends on its row's place alone, and not on the batches' sizes or order. So a file that is
streamed gives the samples that it gives in memory. A column that is small, or seldom filled, is its own sample.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.runtime.parallel import side_by_side
from torchgd.tables.read.cells import Mask, as_mask, filled_cells, is_text
from torchgd.tables.read.column import SAMPLE_ROWS, Column, Floats, Rows
from torchgd.tables.read.table import Table

COLUMN_BYTES = 2**19  # the most in a column's sample: some 30,000 numbers
STREAMED_BYTES = 2**26  # the most in all of them, where the file is not in memory anyway
CELL_BYTES = 8  # that a cell counts for beside its content, and that a typed cell's content does
TESTED_ROWS = 2**16  # are enough for a statistical test


class Sample(NamedTuple):
    """Cells of one column, in the file's order. Missing ones may be among them.

    Attributes:
        table: holds them, with their places.
        share: of the file's filled cells that were drawn.
        rows: in the file.
    """

    table: Table
    name: str
    share: float
    rows: int

    @property
    def column(self) -> Column:
        return self.table.column(self.name)

    def with_cell(self, place: int, text: str) -> "Sample":
        """With one more of the file's cells, in its place."""
        cells = self.column.cells
        places = self.table.places
        at = int(np.searchsorted(places, place))
        cells = pa.chunked_array([*cells[:at].chunks, pa.array([text], cells.type), *cells[at:].chunks])
        places = np.insert(places, at, place)
        table = Table(self.table.schema, {self.name: cells}, places, file_notes=self.table.file_notes)
        return self._replace(table=table)


def draw_samples(tables: Iterable[Table], names: Sequence[str]) -> dict[str, Sample]:
    first, *others = islice(tables, 2)
    if others:
        limit = min(COLUMN_BYTES, STREAMED_BYTES // len(names))
        reservoirs = {name: _Reservoir(first.columns[name].type, limit) for name in names}
    else:
        room = COLUMN_BYTES - 2 * CELL_BYTES * len(first)
        large = [name for name in names if first.columns[name].get_total_buffer_size() > room]
        reservoirs = {name: _Reservoir(first.columns[name].type, COLUMN_BYTES) for name in large}
    del others
    rows = sum(_add(table, reservoirs) for table in tables)

    samples = {name: Sample(first, name, 1.0, rows) for name in names}
    for name, reservoir in reservoirs.items():
        order = np.argsort(reservoir.places)
        columns = {name: pa.chunked_array([reservoir.cells.take(order)])}
        table = Table(first.schema, columns, reservoir.places[order], file_notes=first.file_notes)
        samples[name] = Sample(table, name, reservoir.share, rows)
    return samples


def _add(table: Table, reservoirs: dict[str, "_Reservoir"]) -> int:
    """Returns the number of rows that are not malformed."""
    if reservoirs:
        keys = _keys(table.places)

        def add(name: str, _: object) -> None:
            reservoirs[name].add(table.columns[name], table.places, keys)

        side_by_side(add, list(reservoirs), len(table) * len(reservoirs))
    return len(table) - len(table.broken)


def _keys(places: NDArray[np.int64]) -> Floats:
    """For each row, a number from 0 to 1 that is as good as random."""
    return scrambled(places.astype(np.uint64)) / 2.0**64


def some_rows(rows: Rows, most: int) -> Rows:
    """All of them, or so many at random."""
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)


def scrambled(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing function, after which similar numbers are unrelated."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = numbers ^ (numbers >> np.uint64(shift))
        numbers *= factor
    return numbers


class _Reservoir:
    """Keeps the filled cells whose row's key is below `share`, and halves that whenever they outgrow the limit."""

    def __init__(self, cell_type: pa.DataType, limit: int) -> None:
        self.cells = pa.array([], cell_type)
        self.places = np.empty(0, np.int64)
        self.share = 1.0
        self._limit = limit

    def add(self, cells: pa.ChunkedArray, places: NDArray[np.int64], keys: Floats) -> None:
        # Of a large batch, the rows with the lowest keys are mostly enough, and the others need not be looked at.
        enough = min(self.share, 2 * self._limit / (cells.nbytes + CELL_BYTES / 2 * len(cells)))
        self._take(cells, places, keys < enough)
        if self.share > enough:
            self._take(cells, places, (enough <= keys) & (keys < self.share))

    def _take(self, cells: pa.ChunkedArray, places: NDArray[np.int64], chosen: Mask) -> None:
        cells = cells.filter(chosen)
        filled = filled_cells(cells) if is_text(cells) else ~as_mask(cells.is_null(nan_is_null=True))
        cells = pa.chunked_array([self.cells, *cells.filter(filled).chunks])
        places = np.concatenate([self.places, places[np.flatnonzero(chosen)[filled]]])

        sizes = np.full(len(cells), 2 * CELL_BYTES)
        if is_text(cells):  # however long they are, there is room for some
            sizes = CELL_BYTES + np.minimum(pc.binary_length(cells).to_numpy(), self._limit // SAMPLE_ROWS)
        keys = _keys(places)
        while sizes @ (keys < self.share) > self._limit:
            self.share /= 2
        kept = keys < self.share
        self.cells = pa.concat_arrays([self.cells[:0], *cells.filter(kept).chunks])
        self.places = places[kept]
