"""Rows from a memory-mapped array, of which a window at a time is in memory."""

import mmap
from collections import deque
from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.nn.inputs import Data, as_tensor
from torchgd.training.rows import TensorRows, checked_features, cut, labelled, require_finite
from torchgd.training.sources.base import Chunk, Chunks, ReadOptions, Source, checksums

BLOCK_BYTES = 1 << 20  # a disk reads this much in a row at nearly its full speed
BLOCKS = 128  # in a window
SAMPLE_SHARE = 4  # the sample takes this fraction of each block of a window


def _map_of(X: Data) -> np.memmap | None:
    """The whole map that an array is a view of."""
    while isinstance(X, np.ndarray) and not isinstance(X.base, mmap.mmap):
        X = X.base
    return X if isinstance(X, np.memmap) else None


def _row_bytes(X: NDArray[Any]) -> int:
    """What reading a row brings into memory, with any columns that the view leaves out."""
    return max(X[:1].nbytes, abs(X.strides[0]))


def is_large_map(X: Data) -> bool:
    """A smaller one takes no more memory whole than two windows would."""
    return _map_of(X) is not None and X.ndim > 0 and len(X) * _row_bytes(X) > 2 * BLOCKS * BLOCK_BYTES


class MemoryMapped(Source):
    """A window has a random block from each stretch of the file, so it is a fair sample even of a sorted one.

    Rows that the model can take as they lie are trained on in the map. Others are copied, a window at a time.
    """

    rows: TensorRows  # where X must be copied, only its shape is true

    def __init__(self, options: ReadOptions, X: NDArray[Any], y: Data, sample_weight: Data) -> None:
        self.options = options
        self._X = np.asarray(X)
        self._map = _map_of(X)
        first = checked_features(options.model, self._X[:1])
        self._in_place = X.flags.c_contiguous and X.flags.aligned and first.data_ptr() == X.ctypes.data
        features = as_tensor(self._X, "X") if self._in_place else first.expand(len(X), *first.shape[1:])
        self.rows = labelled(options.model, features, y, sample_weight)
        row_bytes = max(first.nbytes, _row_bytes(X)) + 16  # with the row's place in the order
        self._block = max(1, BLOCK_BYTES // row_bytes)  # rows
        self._window_count = ceil(len(X) / (self._block * BLOCKS))
        self._unchecked = True  # the first epoch looks for NaN
        starts = self._windows(torch.Generator().manual_seed(0))[0]
        self.sample = self._copied(self._indices(starts, max(1, self._block // SAMPLE_SHARE)))

    def _windows(self, generator: torch.Generator | None) -> list[NDArray[np.int64]]:
        """The first row of each block of each window."""
        count = self._window_count
        if generator:
            blocks = torch.rand(BLOCKS, count, generator=generator, device="cpu").argsort(dim=1, stable=True).numpy()
            blocks = (blocks + count * np.arange(BLOCKS)[:, None]).T
        else:
            blocks = np.arange(count * BLOCKS).reshape(count, BLOCKS)
        return [starts[starts < len(self._X)] for starts in blocks * self._block]

    def _indices(self, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """So many rows from each start on. Only the last block can reach past the end of the file."""
        rows = (starts[:, None] + np.arange(length)).ravel()
        past_the_end = max(0, rows[-1] + 1 - len(self._X))
        return rows[: len(rows) - past_the_end]

    def _release(self, start: int = 0, stop: int | None = None) -> None:
        """Give rows' pages back to the system's cache. A copy-on-write map would lose its edits."""
        whole: Any = self._map
        if whole.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
            return
        if stop is None:
            whole.base.madvise(mmap.MADV_DONTNEED)
            return
        offset = self._X.ctypes.data - whole.ctypes.data + whole.offset % mmap.ALLOCATIONGRANULARITY
        first_byte = offset + start * self._X.strides[0]
        last_byte = offset + stop * self._X.strides[0]
        page_start = first_byte - first_byte % mmap.PAGESIZE
        whole.base.madvise(mmap.MADV_DONTNEED, page_start, last_byte - page_start)

    def _copied(self, indices: NDArray[np.int64]) -> TensorRows:
        X = checked_features(self.options.model, self._X[indices])
        self._release()
        require_finite(X, "X", indices)
        chosen = torch.from_numpy(indices).to(X.device)
        weights = self.rows.weights
        return TensorRows(X, self.rows.y[chosen], None if weights is None else weights[chosen])

    def _fetch(self, start: int) -> None:
        """Bring a block into memory."""
        block = self._X[start : start + self._block]
        if self._unchecked:
            require_finite(self.rows.X[start : start + len(block)], "X", range(start, start + len(block)))
        else:
            block.reshape(-1)[:: mmap.PAGESIZE // block.itemsize].max()  # reads one number of each page

    def _chunks(self, generator: torch.Generator | None) -> Chunks:
        batch_size = self.options.batch_size or 1
        left = np.empty(0, np.int64)  # the rows after a window's last whole batch, which go on to the next
        held: deque[NDArray[np.int64]] = deque()
        windows = self._windows(generator)
        for starts in windows:
            if self._in_place:
                if len(held) == 2:  # the newer window may still be training
                    for start in held.popleft().tolist():
                        self._release(start, start + self._block)
                for start in starts.tolist():
                    self._fetch(start)
                held.append(starts)
            indices = np.concatenate([left, self._indices(starts, self._block)])
            count = len(indices) - (0 if starts is windows[-1] else len(indices) % batch_size)
            indices, left = indices[:count], indices[count:]
            if not count:
                continue
            order = torch.randperm(count, generator=generator, device="cpu") if generator else None
            if self._in_place:
                order = torch.from_numpy(indices if order is None else indices[order.numpy()])
            yield Chunk(self.rows if self._in_place else self._copied(indices), cut(count, batch_size, order=order))
        self._unchecked = False

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        yield from self.ahead(self._chunks(generator))
        self._release()

    def passes(self, epochs: int) -> float:
        """A chunk that lies in the map has all the file's rows, and takes steps on one window of them."""
        return 1 / self._window_count if self._in_place else 1

    def fingerprint(self) -> Mapping[str, object]:
        return checksums(self._copied(self._indices(starts, self._block)) for starts in self._windows(None))
