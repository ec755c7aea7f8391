"""A file of arrays that is written one array at a time and read through memory maps, with a JSON index at its end."""

import json
import mmap
import os
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

MAGIC = b"torchgd shards\n"
ALIGNMENT = 64
FLUSH_BYTES = 2**26
READ_BYTES = 2**20
Place = dict[str, Any]  # of an array in the file


class ArrayWriter:
    """Keeps a `checksum` of all that it has written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum = file, zlib.crc32(MAGIC)
        self._flusher, self._flushed = ThreadPoolExecutor(1), 0
        self._flushes: list[Future[None]] = []
        file.write(MAGIC)

    def close(self) -> None:
        self._flusher.shutdown(cancel_futures=True)

    def _write(self, content: bytes | memoryview) -> None:
        self._file.write(content)
        self.checksum = zlib.crc32(content, self.checksum)

    def put(self, array: NDArray[Any]) -> Place:
        self._write(bytes(-self._file.tell() % ALIGNMENT))
        start, content = self._file.tell(), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._write(content)
        if start - self._flushed > FLUSH_BYTES:  # so that the disk works meanwhile, and not all at the end
            self._flushed = start
            self._flushes.append(self._flusher.submit(os.fsync, self._file.fileno()))
        return {"start": start, "dtype": array.dtype.str, "shape": array.shape}

    def finish(self, index: Any) -> None:
        """End the file with an index. Its arrays are stored too, and come back as arrays."""
        text = json.dumps(index, default=lambda array: {"$array": self.put(array)}).encode()
        self._write(text + len(text).to_bytes(8, "little"))
        self._file.write(self.checksum.to_bytes(4, "little"))
        self._file.flush()
        os.fsync(self._file.fileno())
        for flush in self._flushes:
            flush.result()  # the system reports a failed write only once


def is_array_file(file: IO[bytes]) -> bool:
    """Also if it was cut short."""
    file.seek(0)
    return MAGIC.startswith(file.read(len(MAGIC)))


def is_intact(file: IO[bytes]) -> bool:
    """Whether the checksum at its end is that of all the rest."""
    end, checksum = file.seek(0, os.SEEK_END) - 4, 0
    file.seek(0)
    for start in range(0, end, READ_BYTES):
        checksum = zlib.crc32(file.read(min(READ_BYTES, end - start)), checksum)
    return file.read() == checksum.to_bytes(4, "little")


def read_index(file: IO[bytes]) -> Any:
    """That of an intact file."""
    end = file.seek(-12, os.SEEK_END)
    size = int.from_bytes(file.read(8), "little")
    file.seek(end - size)
    text = file.read(size)
    return json.loads(text, object_hook=lambda value: mapped(file, value["$array"]) if "$array" in value else value)


def mapped(file: IO[bytes], place: Place) -> NDArray[Any]:
    """An array with a map of its own, so that its pages stop counting as this process's when it is let go."""
    dtype, count, lead = np.dtype(place["dtype"]), prod(place["shape"]), place["start"] % mmap.ALLOCATIONGRANULARITY
    size, start = max(1, lead + count * dtype.itemsize), place["start"] - lead
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
    return np.frombuffer(pages, dtype, count, lead).reshape(place["shape"])
