"""Deal a file's rows at random into piles on disk, each small enough for memory and a fair sample of the whole."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from torchgd.runtime.parallel import PARALLEL_WORK, read_ahead, side_by_side
from torchgd.tables.read import files
from torchgd.tables.read.cells import is_text
from torchgd.tables.read.table import Table

SUFFIX = ".pile"
PILE_BYTES = 2**24
MOST_OPEN = 128  # files. More piles than that take another round of dealing
MOST_WRITES = 20_000  # of one column's cells to one pile, for each part of the file


class Piles:
    """The rows that are not malformed. Within a pile they keep the file's order, and their places in it.

    Args:
        tables: the file's parts.
        parts: a guess at how many they are. Piles that come out too large are dealt again.
    """

    def __init__(self, tables: Iterator[Table], parts: float, folder: Path, seed: int) -> None:
        self._like = next(tables)
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self._names = (folder / f"{number}{SUFFIX}" for number in itertools.count())
        first = _packed(self._like)
        batches = map(_packed, tables)
        second = list(itertools.islice(batches, 1))
        size = first.nbytes * parts if second else first.nbytes
        self._paths = self._deal(itertools.chain([first], second, batches), size)

    def _deal(self, batches: Iterator[pa.RecordBatch], size: float) -> list[Path]:
        most = max(4, min(MOST_OPEN, MOST_WRITES // (len(self._like.columns) or 1)))
        count = min(ceil(size / PILE_BYTES) or 1, most)
        paths: dict[int, Path] = {}
        writers: dict[int, pa.RecordBatchStreamWriter] = {}
        rows = np.zeros(count, np.int64)

        def write(share: tuple[int, pa.RecordBatch], _: object) -> None:
            owner, batch = share
            writers[owner].write_batch(batch)

        with ExitStack() as stack:
            for shares in stack.enter_context(closing(read_ahead(self._shares(batch, count) for batch in batches))):
                for owner, batch in shares:
                    rows[owner] += len(batch)
                    if owner not in writers:
                        paths[owner] = next(self._names)
                        writers[owner] = stack.enter_context(pa.ipc.new_stream(str(paths[owner]), batch.schema))
                side_by_side(write, shares, PARALLEL_WORK)
        piles = []
        for owner, path in paths.items():
            own = path.stat().st_size
            if own > 1.5 * PILE_BYTES and rows[owner] > 1:
                piles += self._deal(_batches(path), own)
                path.unlink()
            else:
                piles.append(path)
        return piles

    def _shares(self, batch: pa.RecordBatch, count: int) -> list[tuple[int, pa.RecordBatch]]:
        """The number of each pile that gets some of these rows, and its rows."""
        owners = self._random.integers(count, size=len(batch), dtype=np.uint8)
        batch = batch.take(np.argsort(owners, kind="stable"))
        sizes = np.bincount(owners, minlength=count)
        starts = sizes.cumsum() - sizes
        return [(owner, batch.slice(starts[owner], sizes[owner])) for owner in np.flatnonzero(sizes).tolist()]

    def tables(self, pieces: int = 1, last_use: bool = False, with_matrices: bool = True) -> Iterator[Table]:
        """Each pile, as the same random `pieces` at every call.

        Args:
            with_matrices: if not, a LIBSVM file's piles after the first have only their labels, which is far quicker.
        """
        for number, path in enumerate(self._paths):
            with pa.memory_map(str(path)) as file:
                stored = pa.ipc.open_stream(file).read_all()
            if number and not with_matrices:
                stored = stored.select(range(1 + len(self._like.columns)))
            pile = pa.concat_batches(stored.to_batches())
            del stored  # which keeps the file mapped
            if last_use:
                path.unlink()
            order = np.random.default_rng([self._seed, number]).permutation(len(pile)) if pieces > 1 else None
            count = min(pieces, len(pile))
            for piece in range(count):
                yield self._unpacked(pile if order is None else pile.take(np.sort(order[piece::count])))

    def _unpacked(self, batch: pa.RecordBatch) -> Table:
        like, matrix = self._like, None
        if like.matrix is not None and batch.num_columns > 1 + len(like.columns):
            (_, ends, indices), (*_, values) = (column.buffers() for column in batch.columns[-2:])
            ends = np.frombuffer(ends, np.int64, len(batch) + 1) // 4
            indices = np.frombuffer(indices, np.int32, ends[-1])
            values = np.frombuffer(values, like.matrix.dtype, ends[-1])
            matrix = sparse.csr_matrix((values, indices, ends), (len(batch), indices.max(initial=0) + 1))
        places, *columns = batch.columns
        named = {name: pa.chunked_array([column]) for name, column in zip(like.columns, columns, strict=False)}
        return replace(like, columns=named, places=places.to_numpy(), broken=like.broken[:0], matrix=matrix)


def _packed(table: Table) -> pa.RecordBatch:
    """A matrix's rows go as strings of bytes, which Arrow moves far more quickly than lists."""
    columns = [pa.array(table.places)]
    columns += [
        (cells.cast(pa.string()) if is_text(cells) else cells).combine_chunks() for cells in table.columns.values()
    ]
    if (matrix := table.matrix) is not None:
        for entries in (matrix.indices.astype(np.int32, copy=False), matrix.data):
            buffers = [None, pa.py_buffer(matrix.indptr * np.int64(entries.itemsize)), pa.py_buffer(entries)]
            columns.append(pa.Array.from_buffers(pa.large_binary(), len(table), buffers))
    batch = pa.record_batch(columns, names=list(map(str, range(len(columns)))))
    return batch.take(np.delete(np.arange(len(batch)), table.broken)) if len(table.broken) else batch


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    """A pile's rows, in batches of the size of a file's parts."""
    with pa.OSFile(str(path)) as file:
        gathered, start = [], 0
        for batch in pa.ipc.open_stream(file):
            gathered.append(batch)
            if file.tell() - start >= files.PART_BYTES:
                yield pa.concat_batches(gathered)
                gathered, start = [], file.tell()
        if gathered:
            yield pa.concat_batches(gathered)
