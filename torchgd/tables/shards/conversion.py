"""Turn a file of any size into shards of features, with memory that does not grow with its rows.

The file is read once, and dealt into random piles. The first pile, a sample of the whole, shows what each column is.
One pass over the piles then learns the features, and another encodes them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from torchgd.matrix.arrays import Features, Targets
from torchgd.runtime.parallel import read_ahead, thread_count
from torchgd.tables.features.encoders import term_counts
from torchgd.tables.features.learning import UsedIndices, analyzers_for, learn_features
from torchgd.tables.features.target import Census
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.read.parquet import is_parquet
from torchgd.tables.read.reading import read_parts
from torchgd.tables.read.table import Table
from torchgd.tables.shards.disk_shuffle import Piles
from torchgd.tables.shards.shard_file import ShardWriter
from torchgd.tables.train.examples import Examples, Recipe, target_column
from torchgd.tables.train.splits import Splitter

PACKING = 4  # the usual factor by which a file is compressed
TEXT_BYTES = 2**21  # in a shard, whose terms take twenty times as much
MOST_PREPARED = 4  # parts at once, each of which takes memory
Tick: TypeAlias = Callable[[str], None]  # is often told the status. An exception from it ends the conversion


def files_of(path: Path) -> list[Path]:
    """The file itself, or those of a Parquet folder."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def convert(path: Path, recipe: Recipe, scratch: Path, file: IO[bytes], key: object, tick: Tick, notes: Notes) -> None:
    """Write a shard file with this key in its index. The piles go to the folder `scratch`."""
    census, used = Census(), UsedIndices()

    def counted(tables: Iterator[Table]) -> Iterator[Table]:
        for table in tables:
            census.add(table, target_column(table, recipe.target), count=not recipe.regression)
            if table.matrix is not None:
                used.add(table)
            tick(f"{census.rows:,} rows read")
            yield table

    packed = path.suffix.lower() in files.OPENERS or is_parquet(path)
    parts = sum(own.stat().st_size for own in files_of(path)) * PACKING**packed / files.PART_BYTES
    with notes.on_parts(read_ahead(read_parts(path, recipe.reading))) as tables:
        piles = Piles(counted(tables), parts, scratch, recipe.split.seed)
        sample = recipe.examples(next(piles.tables()), census)
        if sample.lacks_digits:
            convert(path, replace(recipe, float64=True), scratch, file, key, tick, notes)
            return
        passes = _Passes(piles, sample, recipe, census.rows, tick)
        if sample.table.matrix is None:
            model = passes.learn()
        else:
            model = sample.untrained([used.feature()])
            passes.survey()
        writer = ShardWriter(file, model)
        for shard in read_ahead(passes.encode(model)):
            writer.add(*shard)
        split_note = passes.splitter.describe()
        writer.finish(sample.roles, key=key, rows_read=census.rows, notes=sample.table.notes, split_note=split_note)


class _Passes:
    """The two passes over the piles. The first shows them to the splitter, and the second splits them."""

    def __init__(self, piles: Piles, sample: Examples, recipe: Recipe, rows: int, tick: Tick) -> None:
        self._piles, self._sample, self._recipe, self._rows, self._tick = piles, sample, recipe, rows, tick
        self.splitter = Splitter(recipe.split, sample, rows, recipe.calibration_only)
        texts = [name for name, role in sample.roles.items() if role.kind == "text"]
        self._terms = [(name, analyzer) for name in texts for analyzer in analyzers_for(sample.table, name)]
        self._pieces = ceil(sum(sample.table.columns[name].nbytes for name in texts) / TEXT_BYTES) or 1

    def survey(self) -> None:
        """The first pass, where there is nothing to learn."""
        if self._recipe.split.holdout:
            deque(self._surveyed("looking for copies"), maxlen=0)

    def _surveyed(self, status: str) -> Iterator[Examples]:
        for part in self._parts(status):
            self.splitter.survey(part)
            yield part

    def learn(self) -> TableModel:
        recipe = self._recipe
        known = ((part.table, part.rows) for part in self._surveyed("learning the features"))
        features = learn_features(
            known, self._sample.roles, recipe.spelling, hashed=True, folds_punctuation=recipe.folds_punctuation
        )
        return self._sample.untrained(features)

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
        self._sample.table.findings.recount()
        tables, done = self._piles.tables(self._pieces, last_use), 0
        for table in _on_threads(self._with_terms_counted, tables) if self._terms else read_ahead(tables):
            self._tick(f"{status}: {done / self._rows:.0%}")
            part, done = self._sample.with_part(table), done + len(table)
            yield part

    def _with_terms_counted(self, table: Table) -> Table:
        for name, analyzer in self._terms:
            # The table keeps them.
            term_counts(table, name, analyzer, hashed=True, folds_punctuation=self._recipe.folds_punctuation)
        return table


def _on_threads(prepare: Callable[[Table], Table], tables: Iterator[Table]) -> Iterator[Table]:
    """The same as `map`, with several being prepared while an earlier one is used."""
    threads, waiting = min(thread_count(), MOST_PREPARED), deque[Future[Table]]()
    with ThreadPoolExecutor(threads) as pool:
        for table in tables:
            waiting.append(pool.submit(prepare, table))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
