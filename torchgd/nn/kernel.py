"""Kernel models: scores z = Σ βᵢK(xᵢ, x) + b over some centres xᵢ, which is a linear model on those kernel values."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.formulas.losses import HINGE
from torchgd.matrix.arrays import Features, Indices, Vector
from torchgd.matrix.kernel_values import KernelSpace, Points, gamma_value
from torchgd.matrix.one_vs_one import Pairs
from torchgd.nn.base import check_reduction
from torchgd.nn.inputs import Data, as_array, as_features, as_tensor
from torchgd.nn.linear import LinearModel
from torchgd.runtime.devices import require_float64

SMALLEST_EIGENVALUE = 1e-10  # of the largest: directions below it are rounding, or for the sigmoid not convex
MOST_CENTRES = 16384  # of a KernelSVM, whose matrices then take 2 GiB each


def _on_host(X: Data, centres: Tensor) -> Features:
    """X, checked against the centres, as a NumPy array or a SciPy matrix."""
    dtype = torch.promote_types(centres.dtype, torch.float32)
    return as_array(as_features(X, torch.empty(0, centres.shape[1], dtype=dtype, device="cpu")))


class KernelExpansion(LinearModel):
    """The model that `KernelSVMClassifier` shows its callbacks. It scores rows, and cannot be trained.

    `weight` holds β as (classes − 1, training rows), and `bias` a number for each pair of classes. A row's loss is the
    sum of its hinge losses in the pairs that its class is part of.
    """

    def __init__(self, X: Features, labels: Indices, kernel: Kernel, device: str) -> None:
        self._pairs = Pairs(np.bincount(labels))
        classes = len(self._pairs.sizes)
        super().__init__(HINGE, len(labels), classes if classes > 2 else 1, device="cpu", dtype=torch.float64)
        self.weight = nn.Parameter(self.weight.new_zeros(classes - 1, len(labels)))
        self.bias = nn.Parameter(self.bias.new_zeros(len(self._pairs)))
        self.centres = as_tensor(X, "X")
        self.kernel = kernel
        self._labels = labels
        self._space = KernelSpace(kernel, X, False, device)
        self._by_class = np.argsort(labels, kind="stable")

    def _support(self) -> tuple[Pairs, tuple[KernelSpace, Points, Vector, Vector]]:
        """The pairs over the support vectors alone, and the arguments that their scores take."""
        beta = self.weight.numpy(force=True)
        bias = self.bias.numpy(force=True)
        rows = self._by_class[beta[:, self._by_class].any(0)]
        pairs = Pairs(np.bincount(self._labels[rows], minlength=len(self._pairs.sizes)))
        return pairs, (self._space, self._space.points[rows], beta[:, rows], bias)

    def forward(self, X: Data) -> Tensor:
        pairs, model = self._support()
        return torch.from_numpy(pairs.class_scores(*model, _on_host(X, self.centres)))

    def _scores_and_targets(self, X: Features, y: Data) -> tuple[Vector, Vector]:
        """As (pairs, rows). The target is 0 where the row's class is not in the pair."""
        pairs, model = self._support()
        rows = X.shape[0]
        labels = self.labels(y, rows).flatten().long().clamp(min=0).numpy()  # of two classes, −1 becomes 0
        targets = np.zeros((len(pairs), rows))
        targets[pairs.numbers[:, labels], np.arange(rows)] = pairs.signs[:, labels]
        return pairs.scores(*model, X), targets

    def loss(self, X: Data, y: Data, reduction: str = "mean") -> Tensor:
        check_reduction(reduction, ("mean", "sum", "none"))
        scores, targets = self._scores_and_targets(_on_host(X, self.centres), y)
        losses = torch.from_numpy((self.objective.value(scores, targets) * np.abs(targets)).sum(0))
        if reduction == "none":
            return losses
        return losses.mean() if reduction == "mean" else losses.sum()

    def gradient(self, X: Data, y: Data, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        check_reduction(reduction)
        X = _on_host(X, self.centres)
        divisor = X.shape[0] if reduction == "mean" else 1
        slopes = self.objective.slope(*self._scores_and_targets(X, y)) / divisor
        space = self._space
        points = space.prepare(X)
        weight = np.empty(self.weight.shape)
        for numbers, rows in zip(self._pairs.numbers.T, self._pairs.rows_of, strict=True):  # a class at a time
            centres = self._by_class[rows]
            in_margin = np.flatnonzero(slopes[numbers].any(0))
            weight[:, centres] = space.sums(slopes[numbers][:, in_margin], points[in_margin], space.points[centres])[0]
        return torch.from_numpy(weight), torch.from_numpy(slopes.sum(1))


class _Basis(NamedTuple):
    """What a `KernelSVM` computes once from its centres."""

    key: object
    centres: Tensor  # kept, so that no other tensor takes their id
    space: KernelSpace
    root: Tensor  # K^½, which is the centres' own features
    inverse_root: Tensor


class KernelSVM(LinearModel):
    """A kernel support vector machine for gradient descent. It holds the centres' kernel matrix, so they must be few.

    loss = ½βᵀKβ + C Σ max(0, 1 − yz), over all the centres with `reduction="sum"`. Each row bears an equal share of
    the first term.

    On β itself the curvature is that of K², and plain descent takes tens of thousands of epochs. So `weight` holds
    v = K^½·β, in which this is an ordinary linear SVM with the penalty ½‖v‖², and `beta` gives β.

    Args:
        centres: the training rows.
        kernel, gamma, degree, coef0, C: as in scikit-learn's SVC.
        out_features, init, device, dtype: as for `LinearModel`.

    Example:
        >>> from torchgd import fit, optim
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> model = KernelSVM(X)
        >>> _ = fit(model, optim.Adagrad(model.parameters(), lr=0.1), X, y, epochs=50, batch_size=None)
        >>> model.accuracy(X, y)
        1.0
    """

    centres: Tensor
    _kept: _Basis | None = None

    def __init__(
        self,
        centres: Data,
        out_features: int = 1,
        init: str = "zeros",
        *,
        kernel: str = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        C: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        centres = as_tensor(centres, "centres").detach().to_dense()
        centres = centres.to(device, dtype or torch.get_default_dtype(), copy=True)
        if centres.dim() != 2 or not centres.numel() or not centres.isfinite().all():
            raise ValueError(
                f"centres must be a matrix of finite numbers, and not empty; its shape is {tuple(centres.shape)}."
            )
        if len(centres) > MOST_CENTRES:
            raise ValueError(f"KernelSVM takes at most {MOST_CENTRES:,} centres. KernelSVMClassifier takes any number.")
        valid_gamma = gamma in ("scale", "auto") if isinstance(gamma, str) else gamma >= 0
        if not (kernel in KERNELS and valid_gamma and 0 < C < torch.inf and degree >= 0):
            raise ValueError(
                f"kernel must be one of {KERNELS}, gamma 'scale', 'auto' or at least 0, degree at least 0, and C "
                f"finite and above 0, but they are {kernel!r}, {gamma!r}, {degree} and {C}."
            )
        super().__init__(HINGE, len(centres), out_features, init, centres.device, centres.dtype)
        self.kernel = Kernel(kernel, gamma_value(gamma, _on_host(centres, centres)), degree, coef0)
        self.C = C
        self.register_buffer("centres", centres)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def extra_repr(self) -> str:
        return f"centres={tuple(self.centres.shape)}, out_features={self.out_features}, {self.kernel}"

    def _basis(self) -> _Basis:
        """Made again whenever the centres have changed or moved."""
        centres = self.centres
        require_float64(centres.device, "KernelSVM")
        key = id(centres), centres._version, centres.dtype, centres.device, self.kernel
        if self._kept is None or self._kept.key != key:
            device = str(centres.device) if centres.is_cuda else "cpu"  # other devices may lack float64
            space = KernelSpace(self.kernel, _on_host(centres, centres), True, device)
            gram = torch.from_numpy(space.gram(space.points)).to(device)
            if not gram.isfinite().all():
                raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
            values, vectors = torch.linalg.eigh(gram)
            used = values > SMALLEST_EIGENVALUE * values.abs().max()
            roots = values[used].sqrt()
            vectors = vectors[:, used]
            root = (vectors * roots @ vectors.T).to(self.weight.dtype).to(centres.device)
            self._kept = _Basis(key, centres, space, root, inverse_root=vectors / roots @ vectors.T)
        return self._kept

    @property
    def beta(self) -> Tensor:
        """The expansion's coefficients, as (outputs, centres) in float64."""
        inverse_root = self._basis().inverse_root
        return self.weight.to(inverse_root.device).double() @ inverse_root

    def features(self, X: Data) -> Tensor:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise RuntimeError(
                "KernelSVM computes its kernel outside torch, so it cannot be exported or traced. Fit a "
                "KernelSVMClassifier, and give its to_sklearn() to skl2onnx."
            )
        X = as_tensor(X, "X")
        centres = self.centres
        basis = self._basis()
        if X.layout == torch.strided and X.device == centres.device and torch.equal(X, centres):
            return basis.root
        points = basis.space.prepare(_on_host(X, centres))
        values = torch.from_numpy(basis.space.matrix(points, basis.space.points)).to(basis.inverse_root.device)
        return (values @ basis.inverse_root).to(self.weight.dtype).to(centres.device)

    def _penalty_share(self, X: Data, reduction: str) -> float:
        """How much of the penalty these rows bear."""
        rows = len(as_tensor(X, "X")) if reduction == "sum" else 1
        return rows / len(self.centres)

    def loss(self, X: Data, y: Data, reduction: str = "mean") -> Tensor:
        penalty = self._penalty_share(X, reduction) / 2 * self.weight.square().sum()
        return penalty + self.C * super().loss(X, y, reduction)

    @torch.no_grad()
    def gradient(self, X: Data, y: Data, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        weight, bias = super().gradient(X, y, reduction)
        return self._penalty_share(X, reduction) * self.weight + self.C * weight, self.C * bias
