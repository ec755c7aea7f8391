"""Whether a file can be trained on in memory, by an estimate of what it would take."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from torchgd.data.features.encoding import encode
from torchgd.data.features.learning import learn_features
from torchgd.data.features.roles import assign_roles
from torchgd.data.readers import files
from torchgd.data.readers.parquet import is_parquet
from torchgd.data.readers.reading import LIBSVM_PARTS, read_parts
from torchgd.matrix.arrays import stored_values
from torchgd.pipeline.examples import target_column
from torchgd.pipeline.limits import memory_left
from torchgd.pipeline.shards.conversion import Recipe

RESERVE = 2**28  # bytes for the libraries that a large fit has yet to load
SMALL_FILE = 2**20  # bytes. Streaming a file as small would save nothing, unless it is compressed
MATRIX_COPIES = 3  # the whole table's features, the two sides of the split, and those of the refit
PARSED_CELL = 12  # bytes: a number, and the index of its spelling
TERMS = 100  # the most bytes of features that a byte of text gives, as runs of characters


def _text_bytes(path: Path) -> float:
    """A compressed file's are judged by how far its start expands."""
    if not (opener := files.OPENERS.get(path.suffix.lower())):
        return path.stat().st_size
    with path.open("rb") as packed, opener(packed) as text:
        return path.stat().st_size * len(text.read(files.PART_BYTES)) / max(1, packed.tell())


def exceeds_memory(path: Path, recipe: Recipe) -> bool:
    """Judged by what the file's first part takes as a table and as features."""
    left, parquet = memory_left() - RESERVE, is_parquet(path)
    with suppress(ValueError, OSError, EOFError):  # a fault in the file is for its real reading to report
        if not parquet and _text_bytes(path) < max(SMALL_FILE, left / TERMS):
            return False
        table = next(read_parts(path, recipe.reading))
        if table.is_last:
            return False
        roles = assign_roles(table, target_column(table, recipe.target), recipe.kinds, len(table))
        X = encode(learn_features([(table, np.arange(len(table)))], roles), table, float)
        held = sum(column.nbytes + PARSED_CELL * len(table) for column in table.columns.values())
        held += (MATRIX_COPIES + (table.matrix is not None)) * stored_values(X).nbytes
        if parquet:
            from pyarrow.dataset import dataset

            return held * dataset(path, format="parquet").count_rows() / len(table) > left
        part_bytes = files.PART_BYTES * (LIBSVM_PARTS if table.matrix is not None else 1)
        return (1 + held / part_bytes) * _text_bytes(path) > left
    return False
