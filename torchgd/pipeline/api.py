"""`torchgd.train`: the command, from Python."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from torchgd.data.readers.frames import table_of
from torchgd.data.readers.layout import Reading
from torchgd.data.readers.table import Table
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.notes import speaking_python
from torchgd.pipeline.options import Learner, Split, Streaming, column_kinds
from torchgd.pipeline.shards.conversion import Recipe
from torchgd.pipeline.training import Training

PATHS = ("cache", "checkpoint", "out", "logdir")


def train(
    data: Any, target: str | None = None, *, test: Any = None, verbose: bool = False, **options: Any
) -> TableModel:
    """Train a model on a table, score it on rows that it has not seen, and then fit it to all the rows.

    Args:
        data, test: a file's path, a pandas, polars or Arrow table, a dict of columns, or a list of records.
        target: the column to predict.
        verbose: show progress and notes as the command does. Otherwise the notes are warnings.
        options: those of `torchgd train`, as `model="logistic"`, `l1_ratio=0.5` or `ignore=["id"]`. Nothing is written
            unless `out` or `logdir` says where.

    Returns:
        The model. Its `report` holds the scores, as `torchgd train --json` prints them.

    Example:
        >>> model = train({"size": [40, 50, 70, 90], "price": [81, 101, 141, 181]}, "price", alpha=0, holdout=0)
        >>> model.predict({"size": [100]}).round(6).tolist()
        [201.0]
    """
    options |= {name: Path(options[name]) for name in PATHS if options.get(name) is not None}

    def taken(kind: type) -> Any:
        return kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})

    with speaking_python(verbose) as notes:
        kinds = column_kinds(**{kind: options.pop(kind, None) for kind in ("number", "category", "text", "ignore")})
        if (spelling := options.pop("spelling", "auto")) not in ("auto", "merge", "exact"):
            raise ValueError(f"spelling takes auto, merge or exact, and not {spelling!r}")
        # A frame's columns may be named by numbers, where a table's names are all text.
        options |= {name: str(options[name]) for name in ("group", "time") if options.get(name) is not None}
        recipe = Recipe(None if target is None else str(target), taken(Reading), None, kinds, spelling, taken(Split))
        learner, streaming = taken(Learner), taken(Streaming)
        places = {name: options.pop(name, None) for name in ("out", "logdir")}
        if options:
            raise TypeError(f"train() got an unexpected keyword argument {next(iter(options))!r}")
        data = _file_or_table(data, recipe.reading)
        test = None if test is None else _file_or_table(test, recipe.reading)
        return Training(data, recipe, learner, streaming, notes, test=test, **places).run().model


def _file_or_table(data: Any, reading: Reading) -> Path | Table:
    return Path(data) if isinstance(data, str | os.PathLike) else table_of(data, reading)
