"""The schema of a file that a model is to predict or to be scored on. The model says what each column holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchgd.tables.features.encoders import Feature, Indexed, Number, columns_of
from torchgd.tables.features.target import Target
from torchgd.tables.read.frames import components
from torchgd.tables.read.table import Batches, Table, read
from torchgd.tables.sniff import refusals
from torchgd.tables.sniff.conventions import settle_conventions


def read_later(
    tables: Iterable[Table], features: Sequence[Feature], target: Target, width: int | None, is_labelled: bool
) -> Iterator[Table]:
    """Check that the file suits the model, and give its batches with their schema.

    Args:
        width: as a `TableModel` has it.
        is_labelled: the target is to be read too.
    """
    inputs = columns_of(features)
    first = next(iter(tables))
    if isinstance(features[0], Indexed) != (first.schema.format == "libsvm"):
        trained = "a LIBSVM file" if isinstance(features[0], Indexed) else "a table"
        raise ValueError(f"the model was trained on {trained}, and {first.source} is not one")
    if names := _names_by_position(first, inputs, target.column, width):
        tables = _renamed(tables, names)
        first = next(iter(tables))
    _check_lengths(first, inputs)

    roles = {first.find(feature.column): feature.role for feature in features if not isinstance(feature, Indexed)}
    if is_labelled:
        roles[first.find(target.column)] = target.role
    schema = replace(first.schema, roles=settle_conventions(tables, roles, is_training=False), is_training=False)

    numbers = [first.find(feature.column) for feature in features if isinstance(feature, Number)]
    refusals.require_numbers(read(tables, schema), numbers)
    if isinstance(features[0], Indexed):
        refusals.require_same_base(tables, features[0])
    if is_labelled:
        refusals.require_labels(read(tables, schema), target)
    return read(tables, schema)


def _names_by_position(table: Table, inputs: list[str], target: str, width: int | None) -> list[str] | None:
    """The model's names for the file's columns, where those cannot be found by their own."""
    if len(inputs) == len(table.columns) == 1 and not table.schema.has_header:
        return inputs
    if width is None or table.matrix is not None:
        return None
    names = [str(place) for place in range(1, width + 1)]
    if table.schema.has_header and table.columns.keys() <= set(names):  # a record or a frame with the model's own names
        return None
    if len(table.columns) == width - 1:
        return [name for name in names if name != target]
    if len(table.columns) < width or not all(map(table.is_empty, list(table.columns)[width:])):
        raise ValueError(
            f"{table.source} has {len(table.columns)} columns. The training file had {width} and no header, so this "
            "one needs the same columns in the same order, with or without the target"
        )
    return names


def _renamed(tables: Iterable[Table], names: list[str]) -> Batches[Table]:
    def rename(table: Table) -> Table:
        return replace(table, columns=dict(zip(names, table.columns.values(), strict=False)))

    return Batches(lambda: map(rename, tables))


def _check_lengths(table: Table, inputs: list[str]) -> None:
    """Of longer lists than the training file had, the model would take the first numbers."""
    for name, length in table.schema.vectors.items():
        names = components(name, length)
        if names[0] in inputs and names[-1] not in inputs:
            raise ValueError(f"{table.source}: the lists in {name!r} have {length:,} numbers, more than in training")
