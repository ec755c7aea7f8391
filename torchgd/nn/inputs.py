"""Turn what users pass as X and y into tensors, or say what is wrong with it."""

import warnings
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Data: TypeAlias = Any  # what users pass as X or y: a tensor, an array, a SciPy matrix or nested lists

# torch warns at the first CSR tensor of a process, which users who pass a SciPy matrix never asked for, and at the
# first read-only array, which we never write to. A lasting filter would not outlive their own, and a passing one is
# not safe in the thread that reads ahead, so those first tensors are made here.
with warnings.catch_warnings(action="ignore"):
    torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="cpu", check_invariants=False)
    torch.from_numpy(np.frombuffer(bytes(8)))


def csr_matrix(bounds: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A CSR tensor from arrays that are known to be sound."""
    return torch.sparse_csr_tensor(bounds, columns, values, shape, check_invariants=False)


def take_rows(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    """Rows of a dense tensor, or of a CSR matrix, which torch cannot index."""
    if not tensor.is_sparse_csr:
        return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)
    bounds = tensor.crow_indices()
    starts = bounds[:-1][rows]
    lengths = bounds[1:][rows] - starts
    new_bounds = torch.cat([bounds.new_zeros(1), lengths.cumsum(0, dtype=bounds.dtype)])
    shifts = (starts - new_bounds[:-1]).repeat_interleave(lengths)
    entries = torch.arange(len(shifts), device=shifts.device) + shifts
    shape = (len(lengths), tensor.shape[1])
    return csr_matrix(new_bounds, tensor.col_indices()[entries], tensor.values()[entries], shape)


def squared_lengths(X: Tensor) -> Tensor:
    """Of the rows of a dense tensor or a CSR matrix."""
    if not X.is_sparse_csr:
        return torch.linalg.vector_norm(X, dim=1).square()
    squares = csr_matrix(X.crow_indices(), X.col_indices(), X.values().square(), X.shape)
    return squares @ squares.values().new_ones(X.shape[1])


def as_tensor(data: Data, name: str) -> Tensor:
    """A tensor that shares the data's memory where it can. Sparse data becomes CSR."""
    if isinstance(data, Tensor):
        tensor = data
    elif hasattr(data, "tocsr"):
        tensor = _from_scipy(data, name)
    else:
        array = np.asarray(data)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
        tensor = _from_numpy(array)
    if tensor.layout in (torch.strided, torch.sparse_csr):
        return tensor
    if tensor.dim() != 2 or tensor.dense_dim():
        raise ValueError(f"A sparse {name} must be a matrix that is sparse in both dimensions.")
    return tensor.to_sparse_coo().coalesce().to_sparse_csr()


def _from_numpy(array: np.ndarray) -> Tensor:
    """It is copied only for what torch lacks: wide unsigned integers, another byte order, and unusual strides."""
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    dtype = np.int64 if is_wide_unsigned else array.dtype.newbyteorder("=")
    has_unusual_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    return torch.from_numpy(array.astype(dtype, copy=has_unusual_strides))


def _from_scipy(matrix: Any, name: str) -> Tensor:
    matrix = matrix.tocsr()
    if matrix.ndim != 2:
        raise ValueError(f"A sparse {name} must be a matrix, but has shape {matrix.shape}.")
    matrix.check_format()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    bounds, columns, values = (as_tensor(array, name) for array in (matrix.indptr, matrix.indices, matrix.data))
    return csr_matrix(bounds, columns, values, matrix.shape)


def as_array(tensor: Tensor) -> Data:
    """The reverse of `as_tensor`: a NumPy array or a SciPy matrix. bfloat16, which NumPy lacks, becomes float32."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if not tensor.is_sparse_csr:
        return tensor.numpy(force=True)
    from scipy.sparse import csr_array

    arrays = tensor.values(), tensor.col_indices(), tensor.crow_indices()
    return csr_array(tuple(array.numpy() for array in arrays), tuple(tensor.shape))


def as_features(X: Data, weight: Tensor) -> Tensor:
    """X as rows for this weight matrix, in its dtype and on its device."""
    X = as_tensor(X, "X")
    if X.dim() != 2 or X.shape[1] != weight.shape[1]:
        raise ValueError(f"X must have shape (rows, {weight.shape[1]}), but has {tuple(X.shape)}.")
    if X.is_complex():
        raise TypeError(f"X must hold real numbers, not {X.dtype}.")
    return X.to(weight.device, weight.dtype)


def as_labels(y: Data, rows: int, outputs: int, weight: Tensor, signs_only: bool) -> Tensor:
    """Checked labels in one of two forms: class indices (rows,) for several outputs, or targets (rows, outputs).

    Args:
        weight: gives the device, and the targets' dtype.
        signs_only: refuse targets other than ±1.
    """
    y = as_tensor(y, "y").to_dense()
    if y.is_complex():
        raise TypeError(f"y must hold real numbers, not {y.dtype}.")
    if y.dim() == 0 or len(y) != rows:
        raise ValueError(f"X has {rows} rows, but y has shape {tuple(y.shape)}.")
    if rows == 0:
        raise ValueError("X and y have no rows.")
    width = outputs if y.is_floating_point() else 1
    if y.shape != (rows, width) and not (width == 1 and y.dim() == 1):
        raise ValueError(
            f"For {outputs} output(s), y must be integer classes of shape ({rows},) or floating targets of shape "
            f"({rows}, {outputs}), but is {y.dtype} of shape {tuple(y.shape)}."
        )
    if y.is_floating_point():
        if signs_only and not (y.abs() == 1).all():
            raise ValueError(
                f"Floating y holds targets, which must be −1 or +1 here, but it has {float(y[y.abs() != 1][0]):g}. "
                "Pass classes as integers."
            )
        return y.reshape(rows, outputs).to(weight.device, weight.dtype)

    y = y.reshape(rows).to(weight.device, torch.int64)
    lowest, highest = map(int, y.aminmax())
    if outputs > 1:
        if lowest < 0 or highest >= outputs:
            raise ValueError(
                f"Classes must be 0 to {outputs - 1} for {outputs} outputs, but y has {lowest} to {highest}."
            )
        return y
    if lowest < -1 or highest > 1 or (lowest == -1 and not y.all()):
        raise ValueError(
            f"With one output, integer y must be classes 0 and 1, or −1 and 1, but it has {lowest} to {highest}. "
            "Give the model one output for each class, or pass floating y as targets."
        )
    return _signs(y[:, None] > 0, weight.dtype)


def _signs(positive: Tensor, dtype: torch.dtype) -> Tensor:
    """+1 where true, and −1 where false."""
    return positive.to(dtype) * 2 - 1


def targets_of(labels: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """What `as_labels` returned, as (rows, outputs): +1 for a row's own class and −1 for the rest."""
    if labels.is_floating_point():
        return labels
    return _signs(labels[:, None] == torch.arange(outputs, device=labels.device), dtype)
