"""The kernels' copies of a parameter, in the layout that their format wants."""

from collections.abc import Iterator
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.records import Change

_GAP = 128  # bytes between buffers, which keeps them aligned and threads off each other's cache lines
# Elements. Both layouts of them stay in cache, and torch wakes no threads, which on a busy machine takes far longer.
_TRANSPOSED_TOGETHER = 32000


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def buffers(rows: int, count: int, size: int, dtype: np.dtype) -> tuple[Tensor, NDArray[np.int64]]:
    """A matrix of zeroed buffers, and their addresses."""
    pitch = round_up(size * dtype.itemsize, _GAP) + _GAP
    # NumPy asks for huge pages, which are quicker to fill and to read at random. Unwritten ones take no memory.
    raw = np.zeros(rows * count * pitch + _GAP, np.uint8)
    memory = torch.from_numpy(raw[-raw.ctypes.data % _GAP :][: len(raw) - _GAP].reshape(rows, count, pitch).view(dtype))
    return memory, memory.data_ptr() + np.arange(rows * count).reshape(rows, count) * pitch


class Shape(NamedTuple):
    """How one part's copy of a parameter lies. A bias is a weight with one feature."""

    features: int
    size: int
    strides: tuple[int, int]  # from one output to the next, and from one feature to the next


class Geometry(NamedTuple):
    """All that decides where a workspace's elements lie."""

    shape: Shape
    dtype: np.dtype
    bounds: tuple[int, ...]  # of the ranges of outputs
    copies: int
    shards: int


class Workspace:
    """For each range of outputs: copies of a parameter, its state and its average, then each shard's gradient.

    Attributes:
        factor: the parameter is its copy times this.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.factor = geometry, 1.0
        slots = geometry.copies + geometry.shards
        self._memory, self.addresses = buffers(len(geometry.bounds) - 1, slots, geometry.shape.size, geometry.dtype)
        self.stride = self._memory.stride(1)
        self._borrowed: list[Tensor] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of a copy beside the piece that it stands for."""
        features, _, strides = self.geometry.shape
        for part, (first, last) in enumerate(pairwise(self.geometry.bounds)):
            for slot, tensor in enumerate(self._borrowed):
                copy = self._memory[part, slot].as_strided((last - first, features), strides)
                pair = copy, tensor.detach()[first:last].view(copy.shape)
                if strides[1] > 1 and copy.numel() > _TRANSPOSED_TOGETHER:
                    length = ceil(_TRANSPOSED_TOGETHER / len(copy))
                    yield from zip(*(side.split(length, 1) for side in pair), strict=True)
                else:
                    yield pair[0].squeeze(0), pair[1].squeeze(0)  # or torch would slowly transpose a single row

    def borrow(self, tensors: list[Tensor]) -> None:
        """Copy the tensors in, unless they are here already."""
        if list(map(id, tensors)) != list(map(id, self._borrowed)):
            self.give_back()
            self._borrowed = tensors
            self._pairs = list(self._pieces())
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(copies, originals)

    def multiply_out(self) -> None:
        """Make the factor 1."""
        if self.factor != 1:
            self._memory[:, 0].mul_(self.factor)
            self.factor = 1.0

    def give_back(self) -> None:
        if self._borrowed:
            self.multiply_out()
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(originals, copies)
            self._borrowed, self._pairs = [], []

    def changes(self, kernel: int, size: int, slot: int, gradient_slot: int) -> list[Change]:
        """For each range of outputs, a call on the buffers from `slot` on."""
        return [Change(kernel, row[slot:].ctypes.data, row[gradient_slot], size) for row in self.addresses]
