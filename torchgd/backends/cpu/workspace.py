"""The kernels' copies of a parameter, cut into blocks and laid out as their loops want."""

from collections.abc import Iterator
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchgd.backends.cpu.records import UpdateCall
from torchgd.backends.operands import TrainedParameter

_GAP = 128  # bytes between buffers, which keeps them aligned and takes any overhang
_THREAD_GAP = 4096  # and between different threads' buffers, further than any prefetching runs ahead
# Elements. Both layouts of them stay in cache, and torch wakes no threads, which on a busy machine takes far longer.
_TRANSPOSED_TOGETHER = 32000


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def buffers(owners: int, count: int, size: int, dtype: np.dtype) -> NDArray:
    """So many zeroed buffers for each of some threads, as an array of shape (owners, count, at least size)."""
    pitch = round_up(size * dtype.itemsize, _GAP) + _GAP
    each = count * pitch + _THREAD_GAP
    # NumPy asks for huge pages, which are quicker to fill and to read at random. Unwritten ones take no memory.
    raw = np.zeros(owners * each + _GAP, np.uint8)
    aligned = -raw.ctypes.data % _GAP
    return np.ndarray((owners, count, pitch // dtype.itemsize), dtype, raw, aligned, (each, pitch, dtype.itemsize))


def _squares(matrix: Tensor) -> list[Tensor]:
    """Cut a matrix into sections to transpose, as nearly square as it allows."""
    height = min(len(matrix), isqrt(_TRANSPOSED_TOGETHER))
    return [section for band in matrix.split(height) for section in band.split(_TRANSPOSED_TOGETHER // height, 1)]


class WeightBlock(NamedTuple):
    """The weights of some outputs for some features. A bias is a weight with one feature."""

    outputs: range
    features: range


class Geometry(NamedTuple):
    """Where the elements of a parameter's blocks lie."""

    blocks: tuple[WeightBlock, ...]
    size: int  # of one block's copy
    strides: tuple[int, int]  # from one output to the next, and from one feature to the next
    dtype: np.dtype
    shards: int


class Workspace:
    """For each block: `copies` buffers for a parameter, its state and its average, and then each shard's gradient.

    Attributes:
        addresses: of the buffers, with a row for each block.
        scales: each row starts with the factor on its block's copy of the parameter. All are the same between runs.
    """

    def __init__(self, geometry: Geometry, copies: int) -> None:
        self.geometry = geometry
        self.copies = copies
        blocks = len(geometry.blocks)
        slots = copies + geometry.shards
        memory = buffers(blocks, slots, geometry.size, geometry.dtype)
        self._memory = torch.from_numpy(memory)
        self.stride = memory.shape[2]
        offsets = np.add.outer(np.arange(blocks) * memory.strides[0], np.arange(slots) * memory.strides[1])
        self.addresses = self._memory.data_ptr() + offsets
        self.scales = np.ones((blocks, _THREAD_GAP // 8))
        self._tensors: list[Tensor] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def gradient(self, block: int, shard: int) -> int:
        """The address of a shard's gradient for a block."""
        return int(self.addresses[block, self.copies + shard])

    def _sections(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each section of a copy beside the section that it stands for."""
        strides = self.geometry.strides
        for number, (outputs, features) in enumerate(self.geometry.blocks):
            for slot, tensor in enumerate(self._tensors):
                matrix = tensor.detach().view(len(tensor), -1)
                original = matrix[outputs.start : outputs.stop, features.start : features.stop]
                copy = self._memory[number, slot].as_strided(original.shape, strides)
                if strides[1] > 1 and copy.numel() > _TRANSPOSED_TOGETHER:
                    yield from zip(_squares(copy), _squares(original), strict=True)
                else:
                    yield copy.squeeze(0), original.squeeze(0)  # or torch would slowly transpose a single row

    def load(self, tensors: list[Tensor]) -> None:
        """Copy the tensors in, unless they are here already."""
        if list(map(id, tensors)) != list(map(id, self._tensors)):
            self.write_back()
            self._tensors = tensors
            self._pairs = list(self._sections())
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(copies, originals)

    def apply_scale(self) -> None:
        """Multiply the copy by the scale, which is then 1."""
        if (scale := self.scales.item(0)) != 1:
            self._memory[:, 0].mul_(scale)
            self.scales[:, 0] = 1

    def write_back(self) -> None:
        if self._tensors:
            self.apply_scale()
            copies, originals = zip(*self._pairs, strict=True)
            torch._foreach_copy_(originals, copies)
            self._tensors = []
            self._pairs = []

    def calls(self, block: int, trained: TrainedParameter) -> list[UpdateCall]:
        """The update of a block, and that of its average, which takes the parameter in place of a gradient."""
        addresses = self.addresses[block]
        size = self.geometry.size
        settings = trained.settings
        stride = settings.strides[0] if len(settings) > 1 else 0
        return [
            UpdateCall(addresses, addresses[self.copies], size, trained.t, settings, stride),
            UpdateCall(addresses[self.copies - 1 :], addresses[0], size, trained.averaged + 1, settings, 0),
        ]
