"""Which rows a thread will take next, so that it can prefetch them."""

from collections.abc import Callable

import numpy as np

from torchgd.jit.simd import Value


def upcoming(order_at: Value, visible: Value, left: Value, skip: Value) -> Callable[[Value], Value]:
    """A traced function from a distance to the row that far on.

    Args:
        visible: how many entries of the order may be read.
        left, skip: after this many rows, so many belong to other shards.
    """
    order = order_at.pointer(np.int64)
    return lambda i: order[(i < left).choose(i, i + skip).at_most(visible - 1)]
