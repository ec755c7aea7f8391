"""The kernels' copies of a parameter, cut into blocks and laid out as their loops want."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.records import UpdateCall

_GAP = 128  # bytes between buffers, which keeps them aligned and takes any overhang
_THREAD_GAP = 4096  # and between different threads' buffers, further than any prefetching runs ahead
# Elements. Both layouts of them stay in cache, and torch wakes no threads, which on a busy machine takes far longer.
_TRANSPOSED_TOGETHER = 32000


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def buffers(owners: int, count: int, size: int, dtype: np.dtype) -> tuple[Tensor, NDArray[np.int64]]:
    """So many zeroed buffers for each of some threads, and their addresses."""
    pitch = round_up(size * dtype.itemsize, _GAP) + _GAP
    each = count * pitch + _THREAD_GAP
    # NumPy asks for huge pages, which are quicker to fill and to read at random. Unwritten ones take no memory.
    raw = np.zeros(owners * each + _GAP, np.uint8)
    aligned = raw[-raw.ctypes.data % _GAP :][: owners * each].reshape(owners, each)
    memory = torch.from_numpy(aligned[:, : count * pitch].reshape(owners, count, pitch).view(dtype))
    return memory, memory.data_ptr() + np.arange(owners)[:, None] * each + np.arange(count) * pitch


class WeightBlock(NamedTuple):
    """The weights of a range of outputs for a range of features. A bias is a weight with one feature."""

    outputs: tuple[int, int]
    features: tuple[int, int]


class Shape(NamedTuple):
    """How the copy of one block lies."""

    size: int
    strides: tuple[int, int]  # from one output to the next, and from one feature to the next


class Geometry(NamedTuple):
    """All that decides where a workspace's elements lie."""

    shape: Shape
    dtype: np.dtype
    blocks: tuple[WeightBlock, ...]
    copies: int
    shards: int


class Workspace:
    """For each block: copies of a parameter, its state and its average, and then each shard's gradient.

    Attributes:
        scale: the parameter is its copy times this (see lazy_decay).
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.scale = geometry, 1.0
        slots = geometry.copies + geometry.shards
        self._memory, self.addresses = buffers(len(geometry.blocks), slots, geometry.shape.size, geometry.dtype)
        self.stride = self._memory.stride(1)
        self._tensors: list[Tensor] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of a copy beside the piece that it stands for."""
        strides = self.geometry.shape.strides
        for number, (outputs, features) in enumerate(self.geometry.blocks):
            for slot, tensor in enumerate(self._tensors):
                original = tensor.detach().view(len(tensor), -1)[slice(*outputs), slice(*features)]
                copy = self._memory[number, slot].as_strided(original.shape, strides)
                if strides[1] > 1 and copy.numel() > _TRANSPOSED_TOGETHER:
                    length = ceil(_TRANSPOSED_TOGETHER / len(copy))
                    yield from zip(copy.split(length, 1), original.split(length, 1), strict=True)
                else:
                    yield copy.squeeze(0), original.squeeze(0)  # or torch would slowly transpose a single row

    def load(self, tensors: list[Tensor]) -> None:
        """Copy the tensors in, unless they are here already."""
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self.write_back()
            self._tensors = tensors
            self._pairs = list(self._pieces())
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(copies, originals)

    def apply_scale(self) -> None:
        """Multiply the copy by the scale, which is then 1."""
        if self.scale != 1:
            self._memory[:, 0].mul_(self.scale)
            self.scale = 1.0

    def write_back(self) -> None:
        if self._tensors:
            self.apply_scale()
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(originals, copies)
            self._tensors, self._pairs = [], []

    def calls(self, kernel: int, size: int, slot: int, gradient_slot: int) -> list[UpdateCall]:
        """For each block, a call on the buffers from `slot` on."""
        return [UpdateCall(kernel, row[slot:].ctypes.data, row[gradient_slot], size) for row in self.addresses]
