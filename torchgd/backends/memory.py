"""Questions about where a tensor's elements lie, which decide whether compiled code may touch them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

LARGEST_OFFSET = 1 << 40  # bytes; on most systems every real address is above it


def _extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))) * tensor.itemsize


def _has_own_storage(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and torch._C._has_storage(tensor)
    )


def is_freed(tensor: Tensor) -> bool:
    """Whether the storage has been resized to less than the tensor needs, as sharding libraries do between uses."""
    return (
        _has_own_storage(tensor)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + _extent(tensor)
    )


def any_emptied(tensors: Sequence[Tensor], addresses: Sequence[int]) -> bool:
    """Whether any of these plain tensors of one dtype has lost all its storage. Its address is then just its offset."""
    lowest = min(addresses)
    return (
        lowest < LARGEST_OFFSET
        and lowest <= max(map(Tensor.storage_offset, tensors)) * tensors[0].itemsize
        and any(map(is_freed, tensors))
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are just the numbers at its address."""
    return (
        _has_own_storage(tensor)
        and not (tensor.is_conj() or tensor.is_neg() or is_freed(tensor))
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def same_dense_layout(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have one shape and fill their memory in one order, without gaps or repeats."""
    first = tensors[0]
    if any(tensor.shape != first.shape for tensor in tensors):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    expected = 1
    for axis in sorted(range(first.dim()), key=first.stride):
        if first.shape[axis] > 1 and any(tensor.stride(axis) != expected for tensor in tensors):
            return False
        expected *= first.shape[axis]
    return True


def overlapping(owners: Mapping[int, Sequence[Tensor]]) -> set[int]:
    """The owners of plain tensors whose range of memory meets another tensor's."""
    spans = sorted(
        (tensor.data_ptr(), _extent(tensor), owner)
        for owner, tensors in owners.items()
        for tensor in tensors
        if tensor.numel()
    )
    found = set()
    reach = 0  # the furthest end of the tensors so far
    reached_by = 0
    for start, extent, owner in spans:
        if start < reach:
            found |= {owner, reached_by}
        if start + extent > reach:
            reach = start + extent
            reached_by = owner
    return found
