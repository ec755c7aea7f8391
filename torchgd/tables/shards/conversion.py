"""Turn a file of any size into shards of features, with memory that does not grow with its rows.

The file is read once, and dealt into random piles. They are sniffed as a table in memory is. One pass over them then
learns the features, and another encodes them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa

from torchgd.matrix.arrays import Features, Targets
from torchgd.runtime.limits import parts_at_once, return_freed_memory
from torchgd.runtime.parallel import map_on_threads, read_ahead
from torchgd.tables.features.encoders import Feature, describe_features, term_counts, width_of
from torchgd.tables.features.learning import analyzers_for, learn_features
from torchgd.tables.features.moments import Moments
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.read.column import Rows
from torchgd.tables.read.parquet import is_parquet
from torchgd.tables.read.reading import open_file
from torchgd.tables.read.table import Batches, Table
from torchgd.tables.shards.disk_shuffle import Piles
from torchgd.tables.shards.old_features import cached_features, old_splits
from torchgd.tables.shards.shard_file import ShardWriter
from torchgd.tables.sniff.training import target_column
from torchgd.tables.train.examples import Examples, Recipe
from torchgd.tables.train.splits import Splitter

COMPRESSION_RATIO = 4  # as is usual
TEXT_BYTES = 2**21  # in a shard, whose terms take twenty times as much
Tick: TypeAlias = Callable[[str], None]  # is often told the status. An exception from it ends the conversion


def files_of(path: Path) -> list[Path]:
    """The file itself, or those of a Parquet folder."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def release_memory() -> None:
    """Between two stages. The next has other threads and other sizes, and would not use what the last has freed."""
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def convert(
    path: Path, recipe: Recipe, cache: Path, scratch: Path, file: IO[bytes], key: object, tick: Tick, notes: Notes
) -> None:
    """Write a shard file with this key in its index, which is to replace `cache`. The piles go into `scratch`."""
    rows_read = 0

    def counted(tables: Iterable[Table]) -> Iterator[Table]:
        nonlocal rows_read
        for table in tables:
            rows_read += len(table)
            tick(f"{rows_read:,} rows read")
            yield table

    def sniffed_piles() -> Iterator[Table]:
        for table in read_ahead(piles.tables(with_matrices=False)):
            tick("finding what the columns hold")
            yield table

    size = sum(own.stat().st_size for own in files_of(path))
    if path.suffix.lower() in files.OPENERS or is_parquet(path):
        size *= COMPRESSION_RATIO
    opened = open_file(path, recipe.reading)
    with notes.on(next(iter(opened))) as first:
        target_column(first, recipe.target)  # a wrong name must not cost a reading of the file
        piles = Piles(counted(read_ahead(opened)), size / files.PART_BYTES, scratch, recipe.split.seed)
        release_memory()
        sample = recipe.examples(Batches(sniffed_piles))
        if sample.lacks_digits:
            convert(path, replace(recipe, float64=True), cache, scratch, file, key, tick, notes)
            return
        passes = _Passes(piles, sample, recipe, rows_read, tick)
        model = passes.learn()
        old_features = passes.old_features(cache, model.features)
        old_target = passes.old_target()
        writer = ShardWriter(file, model)
        for shard in read_ahead(passes.encode(model)):
            writer.add(*shard)
        writer.finish(
            sample.roles,
            sample.table.notes,
            key=key,
            rows_read=rows_read,
            split_note=passes.splitter.describe(),
            old_features=describe_features(old_features),
            old_target=old_target,
        )


class _Passes:
    """The two passes over the piles. The first shows them to the splitter, and the second splits them."""

    def __init__(self, piles: Piles, sample: Examples, recipe: Recipe, rows: int, tick: Tick) -> None:
        self._piles = piles
        self._sample = sample
        self._recipe = recipe
        self._rows = rows
        self._tick = tick
        self.splitter = Splitter(recipe.split, sample, rows, recipe.calibration_only)
        texts = [name for name, role in sample.roles.items() if role.kind == "text"]
        self._terms = [(name, analyzer) for name in texts for analyzer in analyzers_for(sample.roles[name])]
        self._pieces = ceil(sum(sample.table.columns[name].nbytes for name in texts) / TEXT_BYTES) or 1

    def _surveyed(self, status: str) -> Iterator[Examples]:
        for part in self._parts(status):
            self.splitter.survey(part)
            yield part

    def learn(self) -> TableModel:
        known = ((part.table, part.rows) for part in self._surveyed("learning the features"))
        return self._sample.untrained(self._learned(known))

    def _learned(self, known: Iterable[tuple[Table, Rows]]) -> list[Feature]:
        recipe = self._recipe
        return learn_features(
            known, self._sample.roles, recipe.spelling, hashed=True, folds_punctuation=recipe.folds_punctuation
        )

    def old_features(self, cache: Path, features: list[Feature]) -> list[Feature]:
        """Those of an earlier version's checkpoint, if there is one: the first guess that has its width."""
        recipe = self._recipe

        def guesses() -> Iterator[list[Feature]]:
            yield cached_features(cache)
            if recipe.split.holdout and not recipe.calibration_only and self._sample.table.matrix is None:
                for split in old_splits(recipe.split, self._sample):
                    parts = split(self._parts("finding the checkpoint's features"))
                    yield self._learned((part.table, rows) for part, rows in parts)
            yield features

        if not recipe.old_width:
            return []
        return next((guess for guess in guesses() if width_of(guess) == recipe.old_width), [])

    def old_target(self) -> tuple[float, float] | None:
        """The mean and deviation of the numbers that such a checkpoint's first fit had, unless it had them all."""
        recipe = self._recipe
        if self._sample.target.classes or not (recipe.old_width and recipe.split.holdout):
            return None
        likeliest = old_splits(recipe.split, self._sample)[0]
        parts = likeliest(self._parts("finding the checkpoint's rows"))
        return sum((Moments.of(part.y[rows]) for part, rows in parts), Moments()).centre_and_scale()

    def encode(self, model: TableModel) -> Iterator[tuple[Features, Targets, int]]:
        """Each part's X and y in a random order, but with the held-out rows last; and the number of the others."""
        random = np.random.default_rng(self._recipe.split.seed)
        for part in self._parts("writing the shards", last_use=True):
            trained, held = self.splitter(part)
            order = np.concatenate([random.permutation(trained), random.permutation(held)])
            X = model.matrix(part.table)  # also where no row has a target, for what it finds in the cells
            if len(order):
                yield X[order], part.y[order], len(trained)

    def _parts(self, status: str, last_use: bool = False) -> Iterator[Examples]:
        release_memory()
        done = 0
        tables = read_ahead(self._piles.tables(self._pieces, last_use))
        for table in map_on_threads(self._parsed, tables, parts_at_once()):
            self._tick(f"{status}: {done / self._rows:.0%}")
            done += len(table)
            yield self._sample.with_part(table)

    def _parsed(self, table: Table) -> Table:
        """Do the work that needs no other part, of which the table keeps the results."""
        table = table.with_schema(self._sample.table.schema)
        roles = self._sample.roles
        table.parse_numbers(name for name, role in roles.items() if role.kind == "number")
        for name, role in roles.items():
            if role.kind == "category":
                table.levels(name)
        for name, analyzer in self._terms:
            term_counts(table, name, analyzer, hashed=True, folds_punctuation=self._recipe.folds_punctuation)
        self.splitter.prepare(table)
        return table
