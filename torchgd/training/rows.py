"""Checked training data, and batches of it."""

import cmath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchgd.backends.memory import is_plain
from torchgd.backends.operands import Batches, Memo
from torchgd.nn import MLP, LinearModel
from torchgd.nn.base import ScoringModel
from torchgd.nn.inputs import Data, as_features, as_tensor, csr_matrix, take_rows


def all_finite(tensor: Tensor) -> bool:
    """A sum is finite only if every term is, and takes one pass and no memory; overflow alone needs a second look."""
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def require_finite(tensor: Tensor, name: str, numbers: Sequence[int] | NDArray[np.int64] | None = None) -> None:
    """`numbers` are those by which the user knows the rows, if they are not counted from 0."""
    values = tensor.values() if tensor.is_sparse_csr else tensor
    if values.is_floating_point() and not all_finite(values):
        row = (~values.isfinite()).nonzero()[0, 0]
        if tensor.is_sparse_csr:
            row = torch.searchsorted(tensor.crow_indices().long(), row, right=True) - 1
        number = int(row) if numbers is None else numbers[int(row)]
        raise ValueError(f"{name} holds NaN or infinity, or a number too large for {values.dtype}, in row {number}.")


def _require_sound_indices(X: Tensor) -> None:
    """torch builds a CSR tensor without looking at its indices, and the compiled loops trust them."""
    bounds = X.crow_indices()
    columns = X.col_indices()
    shaped = X.dim() == 2 and len(bounds) == len(X) + 1 and X.values().shape == columns.shape
    if not (shaped and bounds[0] == 0 and bounds[-1] == len(columns) and (bounds.diff() >= 0).all()):
        raise ValueError("X is not a well-formed CSR matrix: its row offsets do not match its entries.")
    if len(columns) and not all(0 <= end < X.shape[1] for end in columns.aminmax()):
        raise ValueError(f"X is not a well-formed CSR matrix: it has column indices outside 0 to {X.shape[1] - 1}.")


def _like(data: Data, name: str, parameter: Tensor) -> Tensor:
    """On the parameter's device and, unless they are whole numbers such as tokens, in its dtype."""
    tensor = as_tensor(data, name)
    both_floating = tensor.is_floating_point() and parameter.is_floating_point()
    return tensor.to(parameter.device, parameter.dtype if both_floating else tensor.dtype)


def cut(rows: int, batch_size: int, epochs: int = 1, order: Tensor | None = None) -> Batches:
    """The steps of some epochs over this many rows. `order` holds each epoch's in turn."""
    starts = np.arange(0, rows, batch_size)
    sizes = np.minimum(batch_size, rows - starts)
    if epochs > 1:
        stride = 0 if order is None else rows  # without an order, every epoch takes the same rows
        starts = (np.arange(epochs)[:, None] * stride + starts).ravel()
        sizes = np.tile(sizes, epochs)
    return Batches(order, starts, sizes)


@dataclass(frozen=True)
class TensorRows:
    """X and y on the model's device, with each row's factor in the loss if they differ.

    Attributes:
        memo: shared by all the fits on the same `Prepared` rows.
    """

    X: Tensor
    y: Tensor
    weights: Tensor | None = None
    memo: Memo | None = None

    def __len__(self) -> int:
        return self.y.shape[0]

    @property
    def entries(self) -> int:
        """The numbers that X stores."""
        return (self.X.values() if self.X.is_sparse_csr else self.X).numel()

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        return self.X, self.y

    @property
    def tensors(self) -> list[Tensor]:
        return [self.X, self.y] if self.weights is None else [self.X, self.y, self.weights]

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> Self:
        """The reverse of `tensors`."""
        X, y, *weights = tensors
        return cls(X, y, weights[0] if weights else None)

    def sample(self, most: int) -> "TensorRows":
        """At most this many rows, the same ones each time."""
        if len(self) <= most:
            return self
        chosen = np.sort(np.random.default_rng(0).choice(len(self), most, replace=False))
        return self[torch.from_numpy(chosen).to(self.X.device)]

    def __getitem__(self, rows: Tensor | slice) -> "TensorRows":
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        weights = None if self.weights is None else take_rows(self.weights, rows)
        return TensorRows(take_rows(self.X, rows), take_rows(self.y, rows), weights)

    def batches(self, steps: Batches) -> Iterator["TensorRows"]:
        """Each step's rows. No batch waits for the device."""
        order = steps.order
        runs = map(slice, steps.starts.tolist(), (steps.starts + steps.sizes).tolist())
        if not self.X.is_sparse_csr:
            yield from (self[run if order is None else order[run]] for run in runs)
            return
        # The host must know how many entries a sparse batch has, so it reorders once and learns them all.
        rows = self if order is None else self[order]
        bounds = rows.X.crow_indices()
        columns = rows.X.col_indices()
        values = rows.X.values()
        offsets = bounds.cpu().numpy()
        for run in runs:
            first, last = int(offsets[run.start]), int(offsets[run.stop])
            shape = (run.stop - run.start, self.X.shape[1])
            X = csr_matrix(bounds[run.start : run.stop + 1] - first, columns[first:last], values[first:last], shape)
            yield TensorRows(X, rows.y[run], None if rows.weights is None else rows.weights[run])


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors[0].is_sparse_csr:
        return torch.cat(list(tensors))
    lengths = torch.cat([tensor.crow_indices().diff() for tensor in tensors])
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    columns = torch.cat([tensor.col_indices() for tensor in tensors]).long()
    values = torch.cat([tensor.values() for tensor in tensors])
    return csr_matrix(bounds, columns, values, (len(lengths), tensors[0].shape[1]))


def joined(pieces: Sequence[TensorRows]) -> TensorRows:
    if len(pieces) == 1:
        return pieces[0]
    return TensorRows.of(map(_stacked, zip(*(piece.tensors for piece in pieces), strict=True)))


def _converted(X: Tensor, weight: Tensor) -> Tensor:
    """Where X must be copied on the CPU, do it once and into NumPy's memory, whose huge pages fill far quicker."""
    ready = X.dtype == weight.dtype and (X.is_sparse_csr or X.is_contiguous())
    if ready or not (is_plain(X) and X.is_cpu and weight.is_cpu) or X.is_complex() or not X.numel():
        return X
    memory = torch.from_numpy(np.empty(X.numel() * weight.element_size(), np.uint8))
    return memory.view(weight.dtype).view(X.shape).copy_(X.detach())


def _first_weight(model: nn.Module) -> Tensor | None:
    """The weight that multiplies the rows as they are given, if the model is known to have one."""
    if isinstance(model, nn.Linear):
        return model.weight if type(model).forward is nn.Linear.forward and not model._forward_pre_hooks else None
    for base in (LinearModel, MLP):
        if isinstance(model, base) and (type(model).forward, type(model).features) == (base.forward, base.features):
            return model.first_weight
    return None


def checked_features(model: nn.Module, X: Data) -> Tensor:
    """X in the form that the model takes. Its values are not looked at."""
    X = as_tensor(X, "X")
    weight = _first_weight(model)
    if weight is None or (isinstance(model, nn.Linear) and X.dim() != 2):
        X = _like(X, "X", next(model.parameters()))
    elif isinstance(model, MLP) and X.dim() > 2:
        X = model.features(_converted(X, weight)).reshape(X.shape)
    else:
        X = as_features(_converted(X, weight), weight)
    if X.is_sparse_csr:
        _require_sound_indices(X)
    return X.detach() if X.is_sparse_csr else X.detach().resolve_neg().contiguous()


def labelled(model: nn.Module, X: Tensor, y: Data, sample_weight: Data) -> TensorRows:
    """The rows of X, with the user's y and weights checked against them."""
    parameter = next(model.parameters())
    y = _like(y, "y", parameter).to_dense().detach()
    if X.dim() == 0 or y.dim() == 0 or len(X) != len(y):
        raise ValueError(
            f"X and y must have the same number of rows, but have shapes {tuple(X.shape)} and {tuple(y.shape)}."
        )
    if len(X) == 0:
        raise ValueError("X and y have no rows.")
    require_finite(y, "y")
    if isinstance(model, ScoringModel) and type(model).loss is ScoringModel.loss:
        model.labels(y, len(X))  # which checks them
    if sample_weight is None:
        return TensorRows(X, y)

    weights = as_tensor(sample_weight, "sample_weight").detach().to(parameter.device, parameter.dtype)
    if weights.shape != (len(X),):
        raise ValueError(f"sample_weight must have shape ({len(X)},), but has {tuple(weights.shape)}.")
    require_finite(weights, "sample_weight")
    if weights.min() < 0:
        raise ValueError("sample_weight must not be negative, and not all zero.")
    return TensorRows(X, y, weights)


def checked_rows(model: nn.Module, X: Data, y: Data, sample_weight: Data = None) -> TensorRows:
    """The user's data, ready for the model, or an error that says what is wrong with it."""
    rows = labelled(model, checked_features(model, X), y, sample_weight)
    require_finite(rows.X, "X")
    return rows


class Prepared:
    """Rows for several fits, which check, convert and pack them only once. Pass it to `fit` in place of X and y.

    X must not change while this is in use.
    """

    def __init__(self, X: Data, y: Data) -> None:
        self.X = X
        self.y = y
        self._memo = Memo()

    def rows(self, model: nn.Module, sample_weight: Data) -> TensorRows:
        parameter = next(model.parameters())
        weight = _first_weight(model)
        key = parameter.dtype, parameter.device, None if weight is None else weight.shape[1]
        X, memo = self._memo.get(key, lambda: (checked_rows(model, self.X, self.y).X, Memo()))
        return replace(labelled(model, X, self.y, sample_weight), memo=memo)
