"""Whether to train from shards on disk: when asked to, or when the file would not fit in memory."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from torchgd.solvers.linear import require_streamable
from torchgd.solvers.linear_spec import LINEAR_MODELS
from torchgd.tables.features.encoding import encode
from torchgd.tables.features.learning import learn_features
from torchgd.tables.features.roles import as_number, assign_roles
from torchgd.tables.messages import OptionError
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.read.parquet import is_parquet
from torchgd.tables.read.reading import WORKBOOKS, read_parts
from torchgd.tables.read.table import Table
from torchgd.tables.train.examples import Recipe, target_column
from torchgd.tables.train.fitting import settings_of
from torchgd.tables.train.limits import memory_left
from torchgd.tables.train.options import LINEAR, Learner, Streaming

RESERVE = 2**28  # bytes for the libraries that a large fit has yet to load
SMALL_FILE = 2**20  # bytes. Streaming a file as small would save nothing, unless it is compressed
MATRIX_COPIES = 4  # the whole table's features, the two sides of the split, the refit's, and the solver's
PARSED_CELL = 12  # bytes: a number, and the index of its spelling
TERMS = 100  # the most bytes of features that a byte of text gives, as runs of characters


def can_stream(data: Path | Table) -> bool:
    return isinstance(data, Path) and (is_parquet(data) or (data.is_file() and data.suffix.lower() not in WORKBOOKS))


def must_stream(data: Path | Table, recipe: Recipe, learner: Learner, streaming: Streaming, notes: Notes) -> bool:
    """Raises at once if it must, and an option cannot go with that."""
    if streaming.is_asked_for:
        if not isinstance(data, Path):
            raise OptionError("--stream and --checkpoint need a file, and this table is in memory already.")
        _refuse_what_cannot_stream(learner, "--stream, which --checkpoint and torchrun imply")
        if not data.exists():
            raise FileNotFoundError(f"{data} does not exist")
        if not can_stream(data):
            kind = "a workbook" if data.is_file() else "a folder of texts" if data.is_dir() else "a pipe or a device"
            raise ValueError(
                f"{data} is {kind}, and only a CSV, TSV, LIBSVM or Parquet file can be streamed. Save it as one, or "
                "train without --stream, --checkpoint and torchrun"
            )
        return True
    if isinstance(data, Path) and can_stream(data) and _exceeds_memory(data, recipe):
        stream_unasked(data, learner, notes)
        return True
    if streaming.epochs or streaming.cache:
        raise OptionError(f"--{'epochs' if streaming.epochs else 'cache'} is for --stream.")
    return False


def stream_unasked(data: Path | Table, learner: Learner, notes: Notes) -> None:
    _refuse_what_cannot_stream(learner, f"streaming, and {data} is too large for the memory here")
    notes.add([f"{data} is too large for the memory here, so it is streamed from shards on disk"])


def _refuse_what_cannot_stream(learner: Learner, streaming: str) -> None:
    remedies = {
        f"--model {learner.model}": learner.model not in (None, *LINEAR) and f"Use {', '.join(LINEAR)}",
        "--cv": learner.cv and "Give a finite --C, or --alpha",
        "--C inf": math.inf == learner.C and "Give a finite --C",
        "--l1-ratio": learner.l1_ratio and "Leave it out",
    }
    try:
        if learner.model in (None, *LINEAR):
            require_streamable(LINEAR_MODELS[learner.model or "regression"].objective(2), settings_of(learner))
    except ValueError:
        remedies[f"--solver {learner.solver}"] = "Use adagrad, sgd or sgdm, or leave it out"
    for option, remedy in remedies.items():
        if remedy:
            raise OptionError(f"{option} cannot go with {streaming}. {remedy}.")


def _text_bytes(path: Path) -> float:
    """A compressed file's are judged by how far its start expands."""
    if not (opener := files.OPENERS.get(path.suffix.lower())):
        return path.stat().st_size
    with path.open("rb") as packed, opener(packed) as text:
        return path.stat().st_size * len(text.read(files.PART_BYTES)) / max(1, packed.tell())


def _exceeds_memory(path: Path, recipe: Recipe) -> bool:
    """Judged by what the file's first part takes as a table and as features."""
    left, parquet = memory_left() - RESERVE, is_parquet(path)
    with suppress(ValueError, OSError, EOFError):  # a fault in the file is for its real reading to report
        if not parquet and _text_bytes(path) < max(SMALL_FILE, left / TERMS):
            return False
        table = next(read_parts(path, recipe.reading))
        if table.is_last:
            return False
        target = target_column(table, recipe.target)
        features = learn_features(
            [(table, np.arange(len(table)))], assign_roles(table, target, recipe.kinds, len(table))
        )
        classes = recipe.regression is False or not as_number(table, target)  # whose features are float32
        X = encode(features, table, np.float32 if classes else np.float64)
        held = sum(column.nbytes + PARSED_CELL * len(table) for column in table.columns.values())
        copies = MATRIX_COPIES + (table.matrix is not None)
        held += copies * (X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes)
        if parquet:
            from pyarrow.dataset import dataset

            return held * dataset(path, format="parquet").count_rows() / len(table) > left
        return (1 + held / files.PART_BYTES) * _text_bytes(path) > left
    return False
