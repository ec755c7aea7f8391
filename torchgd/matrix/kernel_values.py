"""Kernel values between sets of rows: a matrix product, then the kernel's formula.

The same code runs on NumPy arrays and, given a device, on torch's tensors. Rows that are mostly zeros are multiplied
by a compiled loop on the CPU instead. Arguments and results are NumPy arrays either way.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import scipy.sparse

from torchgd.formulas.kernels import Kernel
from torchgd.formulas.operations import Number
from torchgd.matrix import kernel_loops
from torchgd.matrix.arrays import Features, Floats, Indices, Vector, as_dense, moved, row_view
from torchgd.matrix.packing import PackedRows, pack_rows
from torchgd.runtime.parallel import side_by_side

BLOCK_VALUES = 1 << 19  # numbers that are worked on at a time: 2 MiB of float32, which stays in cache
BLOCK_COLUMNS = 256  # the fewest rows on the right with which a matrix product runs at full speed
DEVICE_SCALE = 8  # a device's blocks are this many times as wide
CPU_DENSITY = 0.25  # the share of non-zeros below which the sparse loop is quicker than a dense product,
DEVICE_DENSITY = 0.05  # and than a dense product on a device
FLOAT32_ROWS = 1000  # fewer take no time in float64
FLOAT32_EXPONENT = 44  # the largest γ‖x‖² whose rounding in float32 leaves a kernel value five digits


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _row_blocks(X: Features) -> list[slice]:
    return _slices(X.shape[0], max(1, BLOCK_VALUES // X.shape[1]))


def _squared_lengths(X: Features) -> Floats:
    return np.asarray(X.power(2).sum(1)).ravel() if scipy.sparse.issparse(X) else np.vecdot(X, X)


def gamma_value(gamma: float | str, X: Features, weights: Vector | None = None) -> float:
    """γ as a number. As in scikit-learn, "auto" is 1/features, and "scale" divides that by X's variance."""
    rows, features = X.shape
    if gamma == "auto":
        return 1 / features
    if gamma != "scale":
        return float(gamma)
    moments = np.empty((2, rows))  # each row's sum, and its sum of squares
    if scipy.sparse.issparse(X) and X.nnz < rows * features:
        X = X.astype(float)
        moments[:] = X @ np.ones(features), _squared_lengths(X)
    else:
        origin = as_dense(X[:1]).mean(dtype=float)  # taken off, so that the squares do not cancel
        for block in _row_blocks(X):
            centred = np.subtract(as_dense(X[block]), origin, dtype=float)
            moments[:, block] = np.einsum("ij->i", centred), _squared_lengths(centred)
    mean, mean_square = np.average(moments, 1, weights) / features
    variance = mean_square - mean**2
    return float(1 / (features * variance)) if variance > 0 else 1.0


def _sample(X: Features, rows: int) -> Features:
    return X[:: max(1, X.shape[0] // rows)]


def _sparse_origin(X: Features, movable: bool) -> tuple[Floats, float]:
    """A point among the rows that leaves most entries zero when it is subtracted, and the share that it does not.

    The point is zero unless the rows are `movable`.
    """
    rows, features = X.shape
    if scipy.sparse.issparse(X):
        is_full = np.bincount(X.indices, minlength=features) == rows
        return np.where(is_full & movable, X[:1].toarray()[0], 0), X.nnz / (rows * features)
    sample = _sample(X, 64)
    median = np.sort(sample, 0)[len(sample) // 2]  # which is the commonest value, where one fills half a column
    is_commoner_than_zero = (sample == median).sum(0) > (sample == 0).sum(0)
    origin = np.where(is_commoner_than_zero & movable, median, 0)
    return origin, float((sample != origin).mean())


def _dense_origin(X: Features, movable: bool) -> Floats:
    """About the mean of the rows, if they are `movable`, and otherwise zero."""
    sample = as_dense(_sample(X, 1024))
    mean = sample[0] + (sample - sample[0]).mean(0)  # exact for a constant column
    return mean if movable else np.zeros_like(mean)


@dataclass(frozen=True)
class Points:
    """Rows that a `KernelSpace` has prepared, and their squared lengths. Indexing takes some of the rows."""

    rows: Number  # an array, a tensor or `PackedRows`
    lengths: Number

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, taken: slice | Indices) -> "Points":
        rows = self.rows
        if isinstance(rows, PackedRows):
            return Points(rows._replace(starts=rows.starts[taken], stops=rows.stops[taken]), self.lengths[taken])
        return Points(rows[taken], self.lengths[taken])


class KernelSpace:
    """A kernel, set up for products with the rows of X.

    Distances stay the same when all rows move together. So for the RBF kernel the origin is moved among the rows
    before any cast to float32, which would otherwise lose their differences.

    Args:
        precise: compute in float64, even where float32 would keep five digits.
        device: a torch device to compute on; on "cpu", NumPy computes.

    Attributes:
        points: the rows of X, prepared.
        device: the torch device that is used, if any.
        dtype: of the kernel's values.
        diagonal: |K(x, x)| for each of those rows.
    """

    def __init__(self, kernel: Kernel, X: Features, precise: bool, device: str = "cpu") -> None:
        self.kernel = kernel
        rows, self._features = X.shape
        movable = kernel.name == "rbf"
        density = 1.0
        if 2 * rows * self._features >= BLOCK_VALUES:  # a smaller X is quick either way
            self._origin, density = _sparse_origin(X, movable)
        self._sparse = density < (CPU_DENSITY if device == "cpu" else DEVICE_DENSITY)
        self.device = None if self._sparse or device == "cpu" else device
        if not self._sparse:
            self._origin = _dense_origin(X, movable)

        precise = precise or rows <= FLOAT32_ROWS or kernel.name == "linear"
        for name in ["float64"] if precise else ["float32", "float64"]:  # the first that suffices, or else the last
            self.dtype = np.dtype(name)
            self.points = self.prepare(X)
            lengths = self._fetch(self.points.lengths).astype(float)
            with np.errstate(over="ignore", invalid="ignore"):
                self.diagonal = np.abs(kernel(lengths, lengths, lengths))
                excess = kernel.gamma * lengths.max() / FLOAT32_EXPONENT
            is_in_range = max(self.diagonal.max(), kernel.gamma) < float(np.finfo(self.dtype).max) ** 0.5
            if excess <= 1 and is_in_range:
                break
        # The RBF kernel's values are at most 1, but their error grows with the lengths that its exponent comes from.
        growth = max(1.0, excess) if kernel.name == "rbf" else 1.0
        self._value_error = np.finfo(self.dtype).eps * self.diagonal.max() * growth

    def _product(self, a: Number, b: Number) -> Number:
        """A card's TF32 products keep three digits, too few for a duality gap. Products in float64 never use it."""
        if self.device and import_module("torch").backends.cuda.matmul.fp32_precision == "tf32":
            return (a.double() @ b.double()).to(a.dtype)
        return a @ b

    def _send(self, array: Floats) -> Number:
        return import_module("torch").tensor(array, device=self.device) if self.device else array

    def _fetch(self, array: Number) -> Floats:
        return array.cpu().numpy() if self.device else array

    def _moved(self, X: Features) -> Features:
        widest = np.result_type(X.dtype, self._origin.dtype, self.dtype)
        return moved(X.astype(widest, copy=False), self._origin).astype(self.dtype, copy=False)

    @np.errstate(over="ignore", invalid="ignore")  # the callers look for infinite results
    def prepare(self, X: Features) -> Points:
        """Other rows, ready for products with `points`."""
        if not self._sparse:
            rows = np.empty(X.shape, self.dtype)
            for block in _row_blocks(X):
                rows[block] = self._moved(as_dense(row_view(X, block.start, block.stop)))
            return Points(self._send(rows), self._send(_squared_lengths(rows)))
        X = self._moved(X)
        packed = None if scipy.sparse.issparse(X) else pack_rows(X, np.int32)
        if packed is None:
            X = scipy.sparse.csr_array(X, copy=True)
            X.sum_duplicates()
            packed = PackedRows.of_csr(X.data, X.indices.astype(np.int32, copy=False), X.indptr)
        return Points(packed, _squared_lengths(X))

    def rounding_error(self, coefficients: Vector) -> float:
        """About how far the rounding of kernel values can move a sum of them with one row of these coefficients."""
        return float(self._value_error * np.linalg.norm(coefficients, axis=-1).max())

    def _values(self, left: Points, right: Points, out: Floats | None = None) -> Number:
        """K(x, x′) for x on the left and x′ on the right. On the CPU the result is in `out`, if that is given."""
        if self.device:
            return self.kernel(self._product(left.rows, right.rows.T), left.lengths[:, None], right.lengths)
        out = np.empty((len(left), len(right)), self.dtype) if out is None else out
        for rows in _slices(len(left), 4 * BLOCK_COLUMNS):
            own = left[rows]
            block = out[rows]
            if self._sparse:
                kernel_loops.sparse_products(own.rows, right.rows, self._features, block)
            else:
                np.matmul(own.rows, right.rows.T, out=block)
            kernel_loops.apply_kernel(self.kernel, block, own.lengths, right.lengths)
        return out

    def _in_blocks(
        self, task: Callable[[slice], None], rows: int, columns: int, most_values: int = BLOCK_VALUES
    ) -> None:
        """Run the task on slices of a matrix's columns: side by side on the CPU, or in turn on a device."""
        if not rows:
            return
        width = BLOCK_COLUMNS * max(1, most_values // (BLOCK_COLUMNS * rows))
        if self.device:
            width *= DEVICE_SCALE

        @np.errstate(over="ignore", invalid="ignore")
        def run(block: slice, cancelled: threading.Event) -> None:
            task(block)

        side_by_side(run, _slices(columns, width), 0 if self.device else rows * columns)

    def matrix(self, left: Points, right: Points, out: Floats | None = None) -> Floats:
        """K(x, x′), with a row for each x on the left and a column for each x′ on the right."""
        result = np.empty((len(left), len(right)), self.dtype) if out is None else out

        def fill(columns: slice) -> None:
            values = self._values(left, right[columns], result[:, columns])
            if self.device:
                result[:, columns] = self._fetch(values)

        self._in_blocks(fill, len(left), len(right))
        return result

    def gram(self, points: Points) -> Floats:
        """`matrix(points, points)`, of which only half is computed."""
        result = np.empty((len(points), len(points)), self.dtype)

        def fill(columns: slice) -> None:
            self.matrix(points[columns.start :], points[columns], result[columns.start :, columns])
            kernel_loops.transpose(result[columns.stop :, columns], result[columns, columns.stop :])

        self._in_blocks(fill, len(points), len(points), most_values=0)  # narrow blocks follow the diagonal closely
        return result

    def sums(
        self, coefficients: Vector, left: Points, right: Points, groups: Sequence[slice] = (slice(None),)
    ) -> Vector:
        """`coefficients @ matrix(left, right)`, without holding that matrix.

        Args:
            coefficients: (outputs, left).
            groups: parts of the left side, to be summed separately.

        Returns:
            (groups, outputs, right).
        """
        result = np.zeros((len(groups), len(coefficients), len(right)))
        factors = self._send(coefficients.astype(self.dtype))

        def add_up(columns: slice) -> None:
            values = self._values(left, right[columns])
            for own, group in zip(result, groups, strict=True):
                own[:, columns] = self._fetch(self._product(factors[:, group], values[group]))

        self._in_blocks(add_up, len(left), len(right))
        return result
