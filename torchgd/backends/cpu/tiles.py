"""What the traced matrix products share. Each keeps a *tile* of sums in registers while it runs along the rows."""

from collections.abc import Iterable, Iterator, Sequence

from torchgd.runtime.jit.simd import Pointer, Value, Variable, loop, register_lanes, when

LONE_VECTORS = 4


def tiles(length: Value, most: int) -> Iterator[tuple[Value, int]]:
    """Cover a range in tiles of `most` and one smaller, with code for each size. Yields position and size."""
    for at in loop(0, length, most):
        for size in range(1, most + 1):
            with when((length - at).at_most(most) == size):
                yield at, size


def masked_strides(start: Value | int, stop: Value, step: int) -> Iterator[tuple[Value, Value | None]]:
    """Cover a range in whole steps, then in one that overhangs. Yields the position, and for that last one a mask.

    The mask is for the weights too: a rule or an overflow can leave NaN in their padding.
    """
    whole = stop - ((stop - start) & (step - 1))
    for at in loop(start, whole, step):
        yield at, None
    with when(whole < stop):
        yield whole, whole.counting(step) < stop


class Tile:
    """A sum of products for each pair of `tall` factors on the left and `wide` ones on the right."""

    def __init__(self, zero: Value, tall: int, wide: int) -> None:
        self._sums = [[Variable(zero) for _ in range(wide)] for _ in range(tall)]

    def add(self, left: Iterable[Value], right: Sequence[Value]) -> None:
        """Only `right` has to stay in registers, so a generator may load `left` as it goes."""
        for factor, sums in zip(left, self._sums, strict=True):
            for other, total in zip(right, sums, strict=True):
                total.add(factor * other)

    @property
    def sums(self) -> list[list[Value]]:
        return [[total.value for total in sums] for sums in self._sums]


def joined(vectors: Sequence[Value]) -> Value:
    """One vector from a power of two of them, end to end."""
    while len(vectors) > 1:
        vectors = [a.shuffled(b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """A vector of each one's sum, in far fewer operations than they would take one by one."""
    while vectors[0].lanes > max(4, len(vectors)):  # halving is quicker than shuffling across a wide vector
        vectors = [low + high for low, high in (vector.halves() for vector in vectors)]
    total = joined(vectors)
    while total.lanes > len(vectors):
        even, odd = (total.shuffled(total, range(first, total.lanes, 2)) for first in (0, 1))
        total = even + odd
    return total


def dot_products(
    rows: list[Pointer],
    weights: list[Pointer],
    start: Value | int,
    stop: Value,
    coming: list[Pointer],
    long: bool = True,
) -> list[Value]:
    """For each of the weights, a vector of its products with the rows, over a range of features.

    Args:
        coming: rows whose same range is prefetched meanwhile.
        long: whether the range is likely to fill several vectors.
    """
    dtype = rows[0].dtype
    # A lone sum would wait on itself at every addition, so it takes wider vectors.
    step = register_lanes(dtype) * (LONE_VECTORS if long and len(rows) == len(weights) == 1 else 1)
    tile = Tile(stop.zeros(dtype, step), len(rows), len(weights))
    for at, mask in masked_strides(start, stop, step):
        for row in coming:
            (row + at).prefetch(level=2, count=step)
        tile.add(((row + at).load(step, mask) for row in rows), [(own + at).load(step, mask) for own in weights])
    for row in coming:
        (row + (stop - 1)).prefetch(level=2)
    return [_lane_sums(sums) for sums in zip(*tile.sums, strict=True)]
