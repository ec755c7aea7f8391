"""A file of shards, written one at a time and read through memory maps.

It holds MAGIC, the arrays' bytes, an index in JSON, the index's length in 8 bytes, and then checksums of 4 bytes:
the CRC-32 of all that up to the end of each piece of it, so that several threads can check it at once.
"""

import hashlib
import json
import mmap
import os
import zlib
from math import ceil, prod
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchgd.matrix.arrays import Features, Indices, Targets, Vector, as_dense, sparse_rows
from torchgd.runtime.limits import parts_at_once
from torchgd.runtime.parallel import map_on_threads
from torchgd.runtime.ranks import ALONE, Ranks
from torchgd.tables.features.encoders import build_features, width_of
from torchgd.tables.messages import to_json
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.schema import Role
from torchgd.tables.train.examples import column_sums
from torchgd.tables.train.sources import EncodedRows, TableSource

MAGIC = b"torchgd shards\n"
ALIGNMENT = 64  # a cache line. The padding is part of the fingerprint that checkpoints hold
PIECE_BYTES = 2**23  # have a checksum of their own
# Linux keeps a longer write in huge pages, and so would not use again the small ones that each deleted pile leaves.
# In a virtual machine, memory that has not been used lately takes several times as long to fill.
WRITE_BYTES = 2**16
Place = dict[str, Any]  # of an array in the file


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class ShardWriter:
    """Stores shards, all dense or all sparse, and the totals that a fit needs before it has read them.

    It does not wait for the disk: a file that a crash leaves incomplete fails its checksum, and is made again.
    """

    def __init__(self, file: IO[bytes], model: TableModel) -> None:
        self._file = file
        self._model = model
        self._checksum = 0
        self._checksums: dict[int, int] = {}  # by piece
        self._shards: list[dict[str, Any]] = []
        self._dense = False
        self._sizes = np.zeros((2, len(model.target.classes) if model.target.classes else 1), np.int64)
        self._sums = np.zeros(width_of(model.features))
        self._write(MAGIC)

    def _write(self, content: bytes | memoryview) -> None:
        while len(content):
            piece, filled = divmod(self._file.tell(), PIECE_BYTES)
            size = min(PIECE_BYTES - filled, WRITE_BYTES - filled % WRITE_BYTES)
            own = content[:size]
            content = content[size:]
            self._file.write(own)
            self._checksum = zlib.crc32(own, self._checksum)
            self._checksums[piece] = self._checksum

    def _put(self, array: NDArray[Any]) -> Place:
        self._write(bytes(-self._file.tell() % ALIGNMENT))
        place = {"start": self._file.tell(), "dtype": array.dtype.str, "shape": array.shape}
        self._write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return place

    def add(self, X: Features, y: Targets, trained: int) -> None:
        """The first `trained` rows are to train on, and the others are held out."""
        self._dense = self._dense if self._shards else not sparse.issparse(X)
        X = as_dense(X) if self._dense else sparse.csr_matrix(X)
        self._sizes += [self._model.class_sizes(part) for part in (y[:trained], y[trained:])]
        self._sums += column_sums(X)
        places = [self._put(array) for array in ([X] if self._dense else [X.data, X.indices, X.indptr])]
        self._shards.append({"X": places, "y": self._put(y), "rows": [trained, len(y)]})

    def finish(self, roles: dict[str, Role], notes: list[str], **facts: Any) -> None:
        """End the file with its index, which also gets these facts."""
        index = {
            "model": self._model.describe(),
            "roles": list(roles.items()),
            "notes": list(map(to_json, notes)),
            **facts,
        }
        index |= {"shards": self._shards, "sizes": self._sizes, "sums": self._sums}
        # Equal shards may stand for other columns or classes.
        names = json.dumps([index["model"]["target"], index["roles"], [shard["rows"] for shard in self._shards]])
        index["fingerprint"] = digest(f"{self._checksum} {names}".encode())
        text = json.dumps(index, default=lambda array: {"$array": self._put(array)}).encode()
        self._write(text + len(text).to_bytes(8, "little"))
        self._file.write(np.array(list(self._checksums.values()), "<u4").tobytes())


def is_shard_file(file: IO[bytes]) -> bool:
    """Also if a crash has cut it short, or left it blank."""
    file.seek(0)
    return MAGIC.startswith(file.read(len(MAGIC)).rstrip(b"\0"))


def _checksums_start(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    return size - 4 * ceil(size / (PIECE_BYTES + 4))


def is_intact(file: IO[bytes]) -> bool:
    """Whether the checksums at its end are those of all the rest."""
    end = _checksums_start(file)
    if end <= len(MAGIC):
        return False
    file.seek(end)
    checksums = [0, *np.frombuffer(file.read(), "<u4").tolist()]
    if len(checksums) - 1 != ceil(end / PIECE_BYTES):
        return False

    def is_right(piece: int) -> bool:
        content = _mapped_bytes(file, piece * PIECE_BYTES, min(end, (piece + 1) * PIECE_BYTES))
        return zlib.crc32(content, checksums[piece]) == checksums[piece + 1]

    # Stopping at the first wrong piece would leave threads reading a map of a file that is about to be written again.
    are_right = list(map_on_threads(is_right, range(len(checksums) - 1), parts_at_once()))
    return all(are_right)


def read_index(file: IO[bytes], end: int | None = None) -> dict[str, Any]:
    """That of an intact file. `end` is where the checksums start, if that is not where this version puts them."""
    end = file.seek((end or _checksums_start(file)) - 8)
    size = int.from_bytes(file.read(8), "little")
    file.seek(end - size)
    return json.loads(file.read(size), object_hook=lambda own: _mapped(file, own["$array"]) if "$array" in own else own)


def _mapped_bytes(file: IO[bytes], start: int, stop: int) -> memoryview:
    """With a map of their own, so that their pages stop counting as this process's when they are let go."""
    if start == stop:
        return memoryview(bytearray())
    first = start - start % mmap.ALLOCATIONGRANULARITY
    return memoryview(mmap.mmap(file.fileno(), stop - first, access=mmap.ACCESS_COPY, offset=first))[start - first :]


def _mapped(file: IO[bytes], place: Place) -> NDArray[Any]:
    dtype, shape, start = np.dtype(place["dtype"]), place["shape"], place["start"]
    return np.frombuffer(_mapped_bytes(file, start, start + dtype.itemsize * prod(shape)), dtype).reshape(shape)


class RowRange(NamedTuple):
    """Some of one shard's rows."""

    shard: int
    start: int
    stop: int


class ShardSource(TableSource):
    """A file's rows as shards, each a random sample of them in a random order.

    The features were learned once, from all the rows.

    Attributes:
        model: has the features, and is not fitted.
        fingerprint: names the shards' content, wherever they lie.
        old_features: those of the checkpoint that `Recipe.old_width` is for, if they were found.
        old_target: the centre and scale of a regression's target in that checkpoint's first fit, if rows were held out.
    """

    def __init__(self, file: IO[bytes], index: dict[str, Any], ranks: Ranks = ALONE) -> None:
        self._file = file
        self._shards = index["shards"]
        self._trained_sizes, self._held_sizes = index["sizes"]
        self._sums = index["sums"]
        self.ranks = ranks
        self.model = TableModel.build(index["model"])
        self.target = self.model.target
        self.width = width_of(self.model.features)
        self.fingerprint = index["fingerprint"]
        self.rows_read = index["rows_read"]
        self.rows = int(index["sizes"].sum())
        self.roles = {name: Role(*role) for name, role in index["roles"]}
        self.split_note = index["split_note"]
        self.old_features = build_features(index["old_features"])
        self.old_target: list[float] | None = index["old_target"]

    def split(self) -> tuple[EncodedRows, EncodedRows]:
        if (count := self._trained_sizes.sum()) < self.ranks.size:
            raise ValueError(f"{count} rows to train on are too few for {self.ranks.size} ranks")
        return self._share(self._trained_sizes, held=False), self.held_in_everything()

    def held_in_everything(self) -> EncodedRows:
        return self._share(self._held_sizes, trained=False)

    def everything(self) -> EncodedRows:
        return self._share(self._trained_sizes + self._held_sizes)

    def means(self) -> Vector:
        return self._sums / self.rows

    def _share(self, sizes: Indices, trained: bool = True, held: bool = True) -> EncodedRows:
        ranges = self.row_ranges(trained, held, self.ranks.rank, self.ranks.size)
        return EncodedRows(self.model, lambda index: self.read(ranges[index]), len(ranges), sizes, True, self.ranks)

    def row_ranges(self, trained: bool = True, held: bool = True, rank: int = 0, ranks: int = 1) -> list[RowRange]:
        """One rank's even share of the rows that are trained on first, of those that are held out, or of both.

        It is a run of whole shards, and a part of the one at each end.
        """
        bounds = [(0 if trained else shard["rows"][0], shard["rows"][1 if held else 0]) for shard in self._shards]
        total = sum(stop - start for start, stop in bounds)
        first, last = total * rank // ranks, total * (rank + 1) // ranks
        ranges = []
        for shard, (start, stop) in enumerate(bounds):
            ranges.append(RowRange(shard, start + max(first, 0), min(start + last, stop)))
            first, last = first - (stop - start), last - (stop - start)
        return [rows for rows in ranges if rows.start < rows.stop]

    def read(self, rows: RowRange) -> tuple[Features, Targets]:
        """X and y, as views of the file."""
        shard = self._shards[rows.shard]
        y, *arrays = (_mapped(self._file, place) for place in (shard["y"], *shard["X"]))
        y = y[rows.start : rows.stop]
        if len(arrays) == 1:
            return arrays[0][rows.start : rows.stop], y
        values, indices, bounds = arrays
        return sparse_rows(values, indices, bounds[rows.start : rows.stop + 1], self.width), y
