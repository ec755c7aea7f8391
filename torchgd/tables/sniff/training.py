"""The schema of a file that a model is to learn from."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgd.tables.features.target import Target
from torchgd.tables.messages import option
from torchgd.tables.read.frames import components
from torchgd.tables.read.schema import CONVENTIONS, LABEL, TEXT, Role, Schema
from torchgd.tables.read.table import Table, listed, read
from torchgd.tables.sniff import refusals
from torchgd.tables.sniff.conventions import settle_conventions
from torchgd.tables.sniff.counts import refuse_telling_counts
from torchgd.tables.sniff.roles import as_number, asked_role, find_role, number_role, text_role, whole_numbers
from torchgd.tables.sniff.samples import Sample, draw_samples
from torchgd.tables.sniff.task import Labels


class Sniffed(NamedTuple):
    """What a training file holds.

    Attributes:
        inputs: the roles of the columns beside the target. They are the schema's, but for a time that is left out.
        sizes: how many rows each class has.
    """

    schema: Schema
    target: Target
    inputs: dict[str, Role]
    sizes: NDArray[np.int64]


def sniff_training(
    tables: Iterable[Table],
    target: str | None = None,
    *,
    regression: bool | None = None,
    kinds: Mapping[str, str] | None = None,
    spelling: str = "auto",
    group: str | None = None,
    time: str | None = None,
) -> Sniffed:
    """Decide what the target and every other column hold, from all the rows.

    Args:
        tables: all the rows at once, or random samples that make them up. They are gone through several times.
        target: the column to predict. LIBSVM files and folders need none.
        regression: None decides by the target's values.
        kinds: "number", "category", "text" or "ignore", for the columns whose role the user chose.
        spelling: as for `distinct_values`.
        group, time: the column that the rows will be split by.
    """
    first = next(iter(tables))
    target = target_column(first, target)
    group, time = (name and first.find(name) for name in (group, time))
    asked = _asked_kinds(first, kinds or {})
    if asked.get(target) in ("text", "ignore"):
        raise ValueError(f"{target!r} is the target, so it cannot be given to " + option(asked[target]))
    samples = draw_samples(tables, [name for name in first.columns if asked.get(name) != "ignore" or name == time])
    first.parse_numbers(name for name, sample in samples.items() if sample.table is first and name not in asked)
    samples |= _with_rare_codes(tables, [sample for name, sample in samples.items() if name not in asked])

    labels = Labels(tables, samples[target])
    if regression is None:
        regression = asked[target] == "number" if target in asked else labels.are_measurements()
    classes = None if regression else labels.classes(spelling, are_asked_for=asked.get(target) == "category")
    roles = _input_roles(first, samples, target, asked, group, time)
    left_out = {}
    if time in roles and roles[time].kind not in CONVENTIONS:  # the splitter reads it all the same
        left_out[time] = roles[time]
        roles[time] = find_role(samples[time], is_time=True)
    roles[target] = number_role(samples[target].column) if regression else Role("category")
    roles |= _with_rare_units(tables, samples, roles, asked)
    roles = settle_conventions(tables, roles, is_training=True)
    schema = replace(first.schema, roles=roles, is_training=True)

    if classes is None:
        found = Target(target, None, roles[target].unit, roles[target].convention, roles[target].unit_rule)
    else:
        found = Target(target, classes, label_type=labels.label_type(classes))
    refusals.require_labels(read(tables, schema), found)
    asked_numbers = [name for name, kind in asked.items() if kind == "number" and name in roles and name != target]
    refusals.require_numbers(read(tables, schema), asked_numbers)
    refuse_telling_counts(first.with_schema(schema), found)
    inputs = {name: role for name, role in roles.items() if name != target} | left_out
    return Sniffed(schema, found, inputs, labels.sizes(classes) if classes else np.zeros(0, np.int64))


def target_column(table: Table, target: str | None) -> str:
    if target is None and table.schema.format not in ("libsvm", "folder"):
        columns = f". {table.source} has {listed([*table.columns])}"
        raise ValueError("name the column to predict with " + option("target") + columns)
    return table.find(target or LABEL)


def _asked_kinds(table: Table, kinds: Mapping[str, str]) -> dict[str, str]:
    """By the file's names for the columns. A column of lists stands for all those that it has become."""
    asked: dict[str, str] = {}
    for name, kind in kinds.items():
        length = table.schema.vectors.get(name)
        asked |= dict.fromkeys(components(name, length) if length else [table.find(name)], kind)
    return asked


def _with_rare_codes(tables: Iterable[Table], samples: Iterable[Sample]) -> dict[str, Sample]:
    """New samples for the whole numbers that a cell outside their sample shows to be codes, as one 01234 does."""
    doubtful = [sample for sample in samples if sample.share < 1 and _may_be_codes(sample)]
    found: dict[str, list[tuple[int, str]]] = {sample.name: [] for sample in doubtful}
    for table in tables if doubtful else ():
        for sample in doubtful:
            column = table.column(sample.name)
            rows, lengths = column.zero_padded()
            rows = rows[lengths == sample.column.usual_length]
            if len(rows):
                row = rows[table.places[rows].argmin()]
                found[sample.name].append((table.places[row], column.text[row].as_py()))
    return {sample.name: sample.with_cell(*min(found[sample.name])) for sample in doubtful if found[sample.name]}


def _may_be_codes(sample: Sample) -> bool:
    column = sample.column
    if not column.is_text or column.has_plain_decimals or column.usual_length < 2:
        return False
    role = as_number(sample)
    return role is not None and whole_numbers(column, role) is not None


def _with_rare_units(
    tables: Iterable[Table], samples: Mapping[str, Sample], roles: Mapping[str, Role], asked: Mapping[str, str]
) -> dict[str, Role]:
    """New roles for the columns of numbers that have a unit which their sample lacks, as one 2k among a million."""
    numbers = [name for name, role in roles.items() if role.kind == "number" and samples[name].share < 1]
    units: dict[str, set[str]] = {name: set() for name in numbers}
    for table in tables if numbers else ():
        doubtful = [name for name in numbers if table.column(name).may_have_units]
        table.parse_numbers(doubtful)
        for name in doubtful:
            units[name].update(table.column(name).units)
    changed = {}
    for name in numbers:
        column = samples[name].column
        role = number_role(column, units[name] - {"", *column.units})
        if role != number_role(column):
            changed[name] = role._replace(reason=roles[name].reason) if name in asked else role
    return changed


def _input_roles(
    first: Table,
    samples: Mapping[str, Sample],
    target: str,
    asked: Mapping[str, str],
    group: str | None,
    time: str | None,
) -> dict[str, Role]:
    schema = first.schema
    padding = {name for name in first.unnamed() if name in samples and samples[name].table.is_empty(name)}
    names = [name for name in first.columns if name != target and name not in padding]
    inputs = [name for name in names if name not in schema.index and name != group and asked.get(name) != "ignore"]
    roles = {}
    for name in names:
        if asked.get(name) == "ignore":
            roles[name] = Role("ignore", "as asked")
        elif name in asked:
            roles[name] = asked_role(samples[name], asked[name])
        elif name == group:  # no new row will have these values
            roles[name] = Role("ignore", "it groups the rows")
        elif schema.format == "folder":
            roles[name] = text_role(samples[name].column) if name == TEXT else Role("ignore", "not the content")
        elif name in schema.index and inputs:
            roles[name] = Role("ignore", "a data frame's index")
        else:
            roles[name] = find_role(samples[name], alone=len(inputs) <= 1, is_time=name == time)
    return roles
