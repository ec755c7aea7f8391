"""Turn a file of any size into shards of features, with memory that does not grow with its rows.

The file is read once, and dealt into random piles. The first pile, a sample of the whole, shows what each column is.
One pass over the piles then learns the features, and another encodes them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from scipy import sparse

from torchgd.data.features.encoders import describe_features, term_counts, width_of
from torchgd.data.features.learning import UsedIndices, analyzers_for, learn_features
from torchgd.data.features.target import Census
from torchgd.data.readers import files
from torchgd.data.readers.layout import Reading
from torchgd.data.readers.parquet import is_parquet
from torchgd.data.readers.reading import read_parts
from torchgd.data.readers.table import Rows, Table
from torchgd.parallel import read_ahead
from torchgd.pipeline.examples import Examples, column_sums, target_column
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.options import Split
from torchgd.pipeline.shards.array_file import ArrayWriter
from torchgd.pipeline.shards.disk_shuffle import Piles, prepared
from torchgd.pipeline.splits import Splitter

PACKING = 4  # the usual factor by which a file is compressed
TEXT_BYTES = 2**21  # in a shard, whose terms take twenty times as much


@dataclass(frozen=True)
class Recipe:
    """All that shapes a file's features and shards. The fields are as for `Examples.of`."""

    target: str | None
    reading: Reading
    regression: bool | None
    kinds: Mapping[str, str]
    spelling: str
    split: Split

    def __post_init__(self) -> None:
        object.__setattr__(self, "reading", replace(self.reading, names=[self.target] if self.target else []))


class Observer(Protocol):
    """Follows a conversion.

    Attributes:
        notes: gets the file's, also if the conversion fails.
    """

    notes: list[str]

    def tick(self, status: str) -> None:
        """Called often. An exception from it ends the conversion."""


def files_of(path: Path) -> list[Path]:
    """The file itself, or those of a Parquet folder."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def convert(path: Path, recipe: Recipe, scratch: Path, writer: ArrayWriter, observer: Observer) -> dict[str, Any]:
    """Write the shards, and return the index that `Converted` reads them by."""
    census, used, seen = Census(), UsedIndices(), list[Table]()

    def counted() -> Iterator[Table]:
        for table in read_ahead(read_parts(path, recipe.reading)):
            census.add(table, target_column(table, recipe.target), count=not recipe.regression)
            if not seen:
                seen.append(table)
                classes = not (recipe.regression or (recipe.regression is None and census.has_over_two()))
            if table.matrix is not None:
                used.add(table)
                if classes:  # whose model has no use for more digits, which would be a third more to write
                    table.matrix.data = table.matrix.data.astype(np.float32)
            observer.tick(f"{census.rows:,} rows read")
            yield table

    packed = path.suffix.lower() in files.OPENERS or is_parquet(path)
    parts = sum(file.stat().st_size for file in files_of(path)) * PACKING**packed / files.PART_BYTES
    try:
        piles = Piles(counted(), parts, scratch, recipe.split.seed)
        return _from_piles(piles, census, used, recipe, writer, observer)
    finally:
        pa.default_memory_pool().release_unused()  # for the training, which has no use for Arrow
        observer.notes += seen[0].notes if seen else []


def _from_piles(
    piles: Piles, census: Census, used: UsedIndices, recipe: Recipe, writer: ArrayWriter, observer: Observer
) -> dict[str, Any]:
    choices = {"regression": recipe.regression, "kinds": recipe.kinds, "spelling": recipe.spelling}
    sample = Examples.of(next(piles.tables()), recipe.target, census=census, **choices)  # type: ignore[arg-type]
    splitter = Splitter(recipe.split, sample, census.rows)
    texts = {name: analyzers_for(sample.table, name) for name, role in sample.roles.items() if role.kind == "text"}
    pieces = ceil(sum(sample.table.columns[name].nbytes for name in texts) / TEXT_BYTES) or 1

    def count_terms(table: Table) -> None:
        for name, analyzers in texts.items():
            for analyzer in analyzers:
                term_counts(table, name, analyzer, hashed=True)

    def parts(status: str, last_use: bool = False) -> Iterator[tuple[Examples, Rows, Rows]]:
        done = 0
        splitter.restart()
        sample.table.findings.recount()
        tables = piles.tables(pieces, last_use)
        for table in prepared(tables, count_terms) if texts else read_ahead(tables):
            observer.tick(f"{status}: {done / census.rows:.0%}")
            examples, done = sample.with_part(table), done + len(table)
            yield examples, *splitter(examples)

    if sample.table.matrix is None:
        everything = recipe.split.calibration_only
        trained = ((part.table, part.rows if everything else rows) for part, rows, _ in parts("learning the features"))
        model = sample.untrained(learn_features(trained, sample.roles, recipe.spelling, hashed=True))
    else:
        model = sample.untrained([used.feature()])
    shards = _ShardWriter(model, writer)
    for shard in read_ahead(_encoded(model, parts("writing the shards", last_use=True), recipe.split.seed)):
        shards.add(*shard)
    return {
        "features": describe_features(model.features),
        "target": asdict(model.target),
        "width": model.width,
        "roles": list(sample.roles.items()),
        "rows_read": census.rows,
        "notes": sample.table.notes,
        **shards.index(),
    }


def _encoded(
    model: TableModel, parts: Iterator[tuple[Examples, Rows, Rows]], seed: int
) -> Iterator[tuple[Any, Any, int]]:
    """Each part's X and y in a random order, but with the held-out rows last; and the number of the others."""
    random = np.random.default_rng(seed)
    for examples, rows, held in parts:
        order = np.concatenate([random.permutation(rows), random.permutation(held)])
        X = model.matrix(examples.table)  # also where no row has a target, for what it finds in the cells
        if len(order):
            yield X[order], examples.y[order], len(rows)


class _ShardWriter:
    """Stores shards, all dense or all sparse, and keeps the totals that a fit needs before it has read them."""

    def __init__(self, model: TableModel, writer: ArrayWriter) -> None:
        self._writer, self._classes = writer, len(model.target.classes or ())
        self._shards: list[dict[str, Any]] = []
        self._dense = False
        self._sizes = np.zeros((2, self._classes), np.int64)
        self._sums = np.zeros(width_of(model.features))

    def add(self, X: Any, y: Any, trained: int) -> None:
        self._dense = self._dense if self._shards else not sparse.issparse(X)
        if self._dense == sparse.issparse(X):
            X = X.toarray() if self._dense else sparse.csr_matrix(X)
        if self._classes:
            self._sizes += [np.bincount(part, minlength=self._classes) for part in (y[:trained], y)]
        self._sums += column_sums(X)
        places = [self._writer.put(array) for array in ([X] if self._dense else [X.data, X.indices, X.indptr])]
        self._shards.append({"X": places, "y": self._writer.put(y), "rows": [trained, len(y)]})

    def index(self) -> dict[str, Any]:
        return {"shards": self._shards, "sizes": self._sizes, "sums": self._sums}
