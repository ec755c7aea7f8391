"""`torchgd.train`: the command, from Python."""

import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import speaking_python
from torchgd.tables.read.frames import table_of
from torchgd.tables.read.schema import Reading
from torchgd.tables.read.table import Table
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import Learner, Splitting, Streaming, columns, reading
from torchgd.tables.train.training import Training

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
    options |= {name: value.item() for name, value in options.items() if isinstance(value, np.generic)}
    options |= {name: Path(options[name]) for name in PATHS if options.get(name) is not None}
    # A frame's columns may be named by numbers, where a table's names are all text.
    options |= {name: str(options[name]) for name in ("group", "time") if options.get(name) is not None}

    def taken(group: Callable[..., Any]) -> Any:
        return group(**{name: options.pop(name) for name in signature(group).parameters if name in options})

    with speaking_python(verbose) as notes:
        recipe = Recipe(None if target is None else str(target), taken(reading), taken(Splitting), **taken(columns))
        learner, streaming = taken(Learner), taken(Streaming)
        out, logdir = options.pop("out", None), options.pop("logdir", None)
        if options:
            raise TypeError(f"train() got an unexpected keyword argument {next(iter(options))!r}")
        data = _file_or_table(data, recipe.reading)
        test = None if test is None else _file_or_table(test, recipe.reading)
        return Training(data, recipe, learner, streaming, notes, out, test=test, logdir=logdir).run()


def _file_or_table(data: Any, reading: Reading) -> Path | Table:
    return Path(data) if isinstance(data, str | os.PathLike) else table_of(data, reading)
