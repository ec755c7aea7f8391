"""Whether to train from shards on disk: when asked to, or when the file would not fit in memory."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from torchgd.runtime.limits import memory_left
from torchgd.solvers.linear import require_streamable
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.tables.features.encoding import encode
from torchgd.tables.features.learning import learn_features
from torchgd.tables.messages import OptionError, option
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.read.parquet import count_rows, is_parquet
from torchgd.tables.read.reading import WORKBOOKS, open_file
from torchgd.tables.read.table import Table
from torchgd.tables.sniff.conventions import settle_conventions
from torchgd.tables.sniff.roles import as_number, asked_role, find_role
from torchgd.tables.sniff.samples import draw_samples
from torchgd.tables.sniff.training import target_column
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.fitting import settings_of
from torchgd.tables.train.options import LINEAR, Learner, Streaming

RESERVE = 2**28  # bytes for the libraries that a large fit has yet to load
MATRIX_COPIES = 4  # the whole table's features, the two sides of the split, the refit's, and the solver's
PARSED_CELL = 12  # bytes: a number, and the index of its spelling
TERMS = 100  # the most bytes of features that a byte of text gives, as runs of characters


def can_stream(data: Path | Table) -> bool:
    return isinstance(data, Path) and (is_parquet(data) or (data.is_file() and data.suffix.lower() not in WORKBOOKS))


def must_stream(data: Path | Table, recipe: Recipe, learner: Learner, streaming: Streaming, notes: Notes) -> bool:
    """Raises at once if it must, and an option cannot go with that."""
    stream, checkpoint = option("stream", True), option("checkpoint")
    if streaming.is_asked_for:
        if not isinstance(data, Path):
            raise OptionError(stream + " and " + checkpoint + " need a file, and this table is in memory already.")
        _refuse_what_cannot_stream(learner, stream + ", which " + checkpoint + " and torchrun imply")
        if not data.exists():
            raise FileNotFoundError(f"{data} does not exist")
        if not can_stream(data):
            kind = "a workbook" if data.is_file() else "a folder of texts" if data.is_dir() else "a pipe or a device"
            raise ValueError(
                f"{data} is {kind}, and only a CSV, TSV, LIBSVM or Parquet file can be streamed. Save it as one, or "
                "train without " + stream + ", " + checkpoint + " and torchrun"
            )
        return True
    if isinstance(data, Path) and can_stream(data) and _exceeds_memory(data, recipe):
        stream_unasked(data, learner, notes)
        return True
    if streaming.epochs or streaming.cache:
        raise OptionError(option("epochs" if streaming.epochs else "cache") + " is for " + stream + ".")
    return False


def stream_unasked(data: Path | Table, learner: Learner, notes: Notes) -> None:
    _refuse_what_cannot_stream(learner, f"streaming, and {data} is too large for the memory here")
    notes.add([f"{data} is too large for the memory here, so it is streamed from shards on disk"])


def _refuse_what_cannot_stream(learner: Learner, streaming: str) -> None:
    def refuse(choice: str, remedy: str) -> NoReturn:
        raise OptionError(choice + " cannot go with " + streaming + ". " + remedy + ".")

    if learner.model not in (None, *LINEAR):
        refuse(option("model", learner.model), f"Use {', '.join(LINEAR)}")
    if learner.cv:
        refuse(option("cv", True), "Give a finite " + option("C") + ", or " + option("alpha"))
    if math.inf == learner.C:
        refuse(option("C", math.inf), "Give a finite " + option("C"))
    if learner.l1_ratio:
        refuse(option("l1_ratio"), "Leave it out")
    try:
        require_streamable(LINEAR_MODELS[learner.model or "regression"].objective(2), settings_of(learner))
    except ValueError:
        refuse(option("solver", learner.solver), "Use adagrad, sgd or sgdm, or leave it out")


def _text_bytes(path: Path) -> float:
    """A compressed file's are judged by how far its start expands."""
    if not (opener := files.OPENERS.get(path.suffix.lower())):
        return path.stat().st_size
    with path.open("rb") as packed, opener(packed) as text:
        return path.stat().st_size * len(text.read(files.PART_BYTES)) / max(1, packed.tell())


def _exceeds_memory(path: Path, recipe: Recipe) -> bool:
    """Judged by what the file's first part takes as a table and as features."""
    left, parquet = memory_left() - RESERVE, is_parquet(path)
    with suppress(ValueError, OSError, *files.DAMAGE):  # a fault in the file is for its real reading to report
        if not parquet and _text_bytes(path) < left / TERMS:
            return False
        table, *others = islice(open_file(path, recipe.reading), 2)
        if not others:
            return False
        size = _bytes_in_training(table, recipe)
        if parquet:
            return size * count_rows(path) / len(table) > left
        return (1 + size / files.PART_BYTES) * _text_bytes(path) > left
    return False


def _bytes_in_training(table: Table, recipe: Recipe) -> int:
    """The first rows of a sorted file may have one class, so they are not sniffed as a whole file would be."""
    target = target_column(table, recipe.target)
    samples = draw_samples([table], list(table.columns))
    asked = {table.find(name): kind for name, kind in recipe.kinds.items() if name not in table.schema.vectors}
    table.parse_numbers(table.columns)
    roles = {
        name: asked_role(sample, asked[name]) if name in asked else find_role(sample, alone=len(samples) <= 2)
        for name, sample in samples.items()
        if name != target
    }
    roles = settle_conventions([table], roles, is_training=True)
    table = table.with_schema(replace(table.schema, roles=roles))
    has_classes = recipe.regression is False or not as_number(samples[target])
    X = encode(
        learn_features([(table, np.arange(len(table)))], roles), table, np.float32 if has_classes else np.float64
    )
    matrix_bytes = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
    copies = MATRIX_COPIES if table.matrix is None else MATRIX_COPIES + 1
    return copies * matrix_bytes + sum(cells.nbytes + PARSED_CELL * len(table) for cells in table.columns.values())
