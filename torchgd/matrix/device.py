"""A block of rows on a torch device. Importing this loads torch."""

import warnings

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchgd.matrix.arrays import Features, Floats, Targets, Vector
from torchgd.matrix.block import Block
from torchgd.runtime.parallel import kept


class DeviceBlock(Block):
    """The rows are copied to the device once. Only weights and sums travel after that."""

    def __init__(
        self, X: Features, y: Targets, weights: Vector | None, outputs: int, dtype: np.dtype, device: str
    ) -> None:
        # A product in TF32 has three digits, which would leave the solver short of its tolerance.
        if torch.device(device).type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            dtype = np.dtype(float)
        super().__init__(X, y, weights, outputs, dtype)
        self._device = device

    def send(self, array: Floats) -> Tensor:
        return self._copy(array, self.dtype)

    def _copy(self, array: Floats, dtype: np.dtype) -> Tensor:
        return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(self._device)

    def fetch(self, array: Tensor) -> Floats:
        return array.cpu().numpy()

    def _matrix(self, X: Features) -> Tensor:
        if not scipy.sparse.issparse(X):
            return self.send(X)
        parts = self._copy(X.indptr, X.indices.dtype), self._copy(X.indices, X.indices.dtype), self.send(X.data)
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse matrices a beta
            return torch.sparse_csr_tensor(*parts, X.shape, device=self._device)

    @kept
    def _X(self) -> Tensor:
        return self._matrix(self.X)

    @kept
    def _transposed(self) -> Tensor:
        return self._matrix(self.X.T.tocsr()) if scipy.sparse.issparse(self.X) else self._X.T

    @kept
    def _labels(self) -> Tensor:
        return self._copy(self.y, np.dtype(np.int64))

    def _make_targets(self) -> Tensor:
        if self.y.dtype.kind == "f" or self.outputs == 1:
            return self.send(super()._make_targets())
        signs = torch.full((len(self), self.outputs), -1.0, dtype=self._X.dtype, device=self._device)
        return signs.scatter_(1, self._labels[:, None], 1.0)

    def scores(self, weights: Floats, bias: Floats) -> Tensor:
        return self._X @ self.send(weights) + self.send(bias)

    def column_sums(self, factors: Tensor, squared: bool = False) -> Floats:
        X = self._transposed
        return self.fetch((X * X if squared else X) @ factors)

    def largest(self, values: Tensor) -> Floats:
        return self.fetch(values.amax(0))

    def total(self, values: Tensor) -> Vector:
        return values.sum(0, dtype=torch.float64).cpu().numpy()
