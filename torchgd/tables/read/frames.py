"""Tables whose cells have types: Arrow's, pandas' and polars', and Python's records and columns."""

import datetime
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchgd.tables.read.cells import as_mask
from torchgd.tables.read.column import MIXED, SAMPLE_ROWS
from torchgd.tables.read.file_notes import FileNotes
from torchgd.tables.read.heading import column_names, index_columns
from torchgd.tables.read.schema import DEFAULTS, Reading, Schema
from torchgd.tables.read.spelling import NameIndex
from torchgd.tables.read.table import Table

if TYPE_CHECKING:
    import pandas

SOURCE = "the data"


def table_of(data: object, reading: Reading | None = None, needed: Sequence[str] = ()) -> Table:
    """A table of data in memory, with its rows counted from 0.

    Args:
        data: a record (a dict of cells), a list of records, a dict of columns, or a pandas, polars or Arrow table.
            A list of rows, an array or a list of cells has columns without names, like a file without a header.
        needed: the keys that each record of a list must have. Without any, a key that a record lacks gets a note.

    >>> len(table_of({"text": "hello"})), len(table_of([{"age": 28}, {"age": None}])), len(table_of({"age": [1, 2]}))
    (1, 2, 2)
    """
    if isinstance(data, Table):
        return data
    pandas = sys.modules.get("pandas")
    reading = reading or DEFAULTS
    if pandas and isinstance(data, pandas.Series):  # a frame's row, or its column
        is_row = data.index.inferred_type == "string"
        data = data.to_dict() if is_row else data.to_list() if data.name is None else data.to_frame()
    if isinstance(data, Mapping) and not any(map(_is_column, data.values())):
        return _from_columns([(name, [cell]) for name, cell in data.items()], reading)
    if isinstance(data, Mapping):
        if all(isinstance(cells, Mapping) for cells in data.values()):  # by row label, as a frame's to_dict() gives
            labels = dict.fromkeys(label for cells in data.values() for label in cells)
            data = {name: [cells.get(label) for label in labels] for name, cells in data.items()}
        return _from_columns(data.items(), reading)
    if pandas and isinstance(data, pandas.DataFrame):
        return _from_frame(data, reading)
    if hasattr(data, "__arrow_c_stream__"):
        return _from_arrow(pa.table(data), reading)
    if not (isinstance(data, Collection) and _is_column(data)):
        raise TypeError(f"expected a path, a record, a list of records, columns or a table, not {type(data).__name__}")
    if all(isinstance(row, Mapping) for row in data):
        return _from_records(data, reading, needed)
    rows = [row if _is_column(row) else [row] for row in data]
    if len(set(map(len, rows))) > 1:
        raise ValueError(f"the rows of {SOURCE} differ in length")
    table = _from_columns(list(enumerate(zip(*rows, strict=True), 1)), reading)
    return table.with_schema(replace(table.schema, has_header=False))


def _from_columns(columns: Collection[tuple[object, Collection[object]]], reading: Reading) -> Table:
    if len({len(cells) if _is_column(cells) and not isinstance(cells, Mapping) else None for _, cells in columns}) > 1:
        raise ValueError(f"{SOURCE} must have a single value under every name, or columns of the same length")
    cells = pa.Table.from_arrays([column_of(cells) for _, cells in columns], [str(name) for name, _ in columns])
    return _from_arrow(cells, reading)


def _from_frame(frame: "pandas.DataFrame", reading: Reading) -> Table:
    columns = []
    for name, cells in frame.items():
        # Categories of intervals, as `pandas.cut` makes, have no type in Arrow.
        has_intervals = cells.dtype == "category" and cells.cat.categories.inferred_type == "interval"
        columns.append((name, cells.cat.rename_categories(str) if has_intervals else cells))
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = _from_columns([*columns, *((name, frame.index.get_level_values(name)) for name in index)], reading)
    return table.with_schema(replace(table.schema, index=[*table.schema.index, *map(str, index)]))


def _from_records(records: Collection[Mapping[object, object]], reading: Reading, needed: Sequence[str]) -> Table:
    names = dict.fromkeys(name for record in records for name in record)
    is_uneven = any(len(record) < len(names) for record in records)
    if is_uneven and needed:
        return table_of([_needed_cells(record, needed, row) for row, record in enumerate(records)], reading)
    table = _from_columns([(name, [record.get(name) for record in records]) for name in names], reading)
    for name in names if is_uneven else ():
        lacking = np.flatnonzero([name not in record for record in records])
        table.note(lacking, f"the record has no key {name!r}, so that cell is taken as missing")
    return table


def _needed_cells(record: Mapping[object, object], needed: Sequence[str], row: int) -> dict[str, object]:
    """Found as they would be if the record came alone."""
    cells = {str(key): cell for key, cell in record.items()}
    keys = NameIndex(cells)
    found = {}
    for name in needed:
        key = keys.find(name)
        if key is None:
            raise ValueError(f"{SOURCE}, row {row}, has no column {name!r}. Give None for a value that is missing")
        found[name] = cells[key]
    return found


def _from_arrow(cells: pa.Table, reading: Reading) -> Table:
    return arrow_table(cells, arrow_schema(SOURCE, cells, reading), 0, FileNotes())


def arrow_schema(source: str, top: pa.Table, reading: Reading, categorical: Collection[str] = ()) -> Schema:
    """From the types of a table's columns, and for lists from its first rows."""
    names = column_names(top.column_names, top.num_columns)
    stored_index = (top.schema.pandas_metadata or {}).get("index_columns", ())
    index = [*index_columns(top.column_names, names), *(name for name in names if name in stored_index)]
    categorical = set(categorical)
    vectors = {}
    for name, cells in zip(names, top.columns, strict=True):
        if pa.types.is_dictionary(cells.type):
            categorical.add(name)
        elif hasattr(cells.type, "value_type") and pa.types.is_floating(cells.type.value_type):
            lengths = set(pc.list_value_length(cells).drop_null()[:SAMPLE_ROWS].to_pylist())
            if len(lengths) == 1:
                vectors[name] = lengths.pop()
    return Schema(source, "arrow", reading, index=index, categorical=categorical, vectors=vectors)


def arrow_table(cells: pa.Table, schema: Schema, first_row: int, file_notes: FileNotes) -> Table:
    """Every column keeps its type. One of equally long lists of floats, such as embeddings, becomes one for each."""
    columns: dict[str, pa.ChunkedArray] = {}
    table = Table(schema, columns, np.arange(first_row, first_row + len(cells)), file_notes=file_notes)
    for name, column in zip(column_names(cells.column_names, cells.num_columns), cells.columns, strict=True):
        if length := schema.vectors.get(name):
            fits = as_mask(pc.equal(pc.list_value_length(column), length))
            misfits = np.flatnonzero(as_mask(column.is_valid()) & ~fits)
            table.note(misfits, f"a list that does not have {length:,} numbers, and is taken as missing", name)
            entries = pc.list_flatten(column if fits.all() else column.filter(fits)).to_numpy()
            numbers = np.full((length, len(cells)), np.nan, entries.dtype)
            numbers[:, fits] = entries.reshape(-1, length).T
            columns.update(zip(components(name, length), (pa.chunked_array([own]) for own in numbers), strict=True))
            continue
        try:
            columns[name] = _plain_type(column)
        except pa.ArrowException:
            file_notes.add(schema.source, f"column {name!r} holds {column.type}, not numbers or text, and is left out")
    return table


def components(name: str, length: int) -> list[str]:
    """The names of the columns that a column of lists becomes."""
    return [f"{name}[{index}]" for index in range(length)]


def column_of(cells: Collection[object]) -> pa.ChunkedArray:
    """An Arrow column of Python's values, which may be of several types."""
    if isinstance(cells, pa.ChunkedArray):
        return cells
    if isinstance(cells, pa.Array) or str(getattr(cells, "dtype", "object")) != "object":
        with suppress(pa.ArrowException, OverflowError):
            converted = pa.array(cells, from_pandas=True)
            return converted if isinstance(converted, pa.ChunkedArray) else pa.chunked_array([converted])
    values = list(map(_python_value, cells))
    types = set(map(type, values)) - {type(None)}
    with suppress(pa.ArrowException, OverflowError):
        if len(types) < 2 or types == {int, float}:
            return pa.chunked_array([pa.array(values)])
    if any(issubclass(kind, Real) and kind is not bool for kind in types):
        return mixed_column(values, [None if cell is None else str(cell) for cell in values])
    return pa.chunked_array([[None if cell is None else str(cell) for cell in values]], pa.large_string())


def mixed_column(values: Sequence[object], shown: Sequence[str | None]) -> pa.ChunkedArray:
    numbers = [float(cell) if isinstance(cell, Real) and not isinstance(cell, bool) else None for cell in values]
    fields = [pa.array(shown, pa.large_string()), pa.array(numbers, pa.float64())]
    return pa.chunked_array([pa.StructArray.from_arrays(fields, fields=list(MIXED))])


def _plain_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers, booleans and times as they are, and all else as text. Lists and the like raise an ArrowException."""
    if isinstance(cells.type, pa.BaseExtensionType):  # such as pandas' periods
        cells = cells.cast(cells.type.storage_type)
    if pa.types.is_dictionary(cells.type):
        values = [_plain_type(pa.chunked_array([chunk.dictionary])).take(chunk.indices) for chunk in cells.chunks]
        return pa.chunked_array([chunk for part in values for chunk in part.chunks] or [pa.array([], pa.string())])
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_temporal)
    return cells if cells.type == MIXED or any(kind(cells.type) for kind in kinds) else cells.cast(pa.large_string())


def _is_column(value: object) -> bool:
    return (
        not isinstance(value, str | bytes | int | float) and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    )


def _python_value(cell: object) -> object:
    """None for NaN, and for pandas' NA and NaT. A period is its number, as Arrow stores it."""
    if type(cell).__name__ == "Period":
        return cell.ordinal  # type: ignore[attr-defined]
    if isinstance(cell, np.generic):
        cell = (cell.astype(f"{cell.dtype.kind}8[us]") if cell.dtype.kind in "mM" else cell).item()
    is_absent = type(cell).__name__ == "NAType" or (isinstance(cell, Real | datetime.date) and cell != cell)
    return None if is_absent else cell
