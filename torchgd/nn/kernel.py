"""Kernel models: scores z = Σ βᵢK(xᵢ, x) + b over some centres xᵢ, which is a linear model on those kernel values."""

from typing import Any

import torch
from torch import Tensor

from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.formulas.losses import HINGE
from torchgd.nn.inputs import as_features, as_tensor, targets_of
from torchgd.nn.linear import LinearModel, check_reduction
from torchgd.nn.space import Points, Space, scale_gamma

SMALLEST_EIGENVALUE = 1e-10  # of the largest: directions below it are rounding, or for the sigmoid not convex
MOST_CENTRES = 16384  # of a KernelSVM, whose matrices then take 2 GiB each


class _OnCentres(LinearModel):
    centres: Tensor
    _precision: torch.dtype | None = None  # of the kernel's values, if not the centres' own

    def __init__(self, centres: Tensor, kernel: Kernel, out_features: int, init: str = "zeros") -> None:
        super().__init__(HINGE, len(centres), out_features, init, centres.device, centres.dtype)
        self.kernel = kernel
        self.register_buffer("centres", centres)
        self._prepared: tuple[object, Space, dict[str, Tensor]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": None}

    def extra_repr(self) -> str:
        return f"centres={tuple(self.centres.shape)}, out_features={self.out_features}, {self.kernel}"

    def _space(self) -> tuple[Space, dict[str, Tensor]]:
        """The space of the centres as they now are, and a place for results that last as long."""
        centres = self.centres
        key = id(centres), centres._version, centres.dtype, centres.device, self.kernel
        if self._prepared is None or self._prepared[0] != key:
            space = Space(self.kernel, centres, self._precision or centres.dtype, centres.device)
            self._prepared = key, space, {"centres": centres}
        return self._prepared[1:]

    def _points(self, X: Any) -> Points:
        X = as_features(X, self.weight.new_empty(0, self.centres.shape[1]))
        return self._space()[0].points(X.detach())

    def _kernel_values(self, X: Any) -> Tensor:
        """K(x, xᵢ) for each row and centre."""
        space = self._space()[0]
        return space.matrix(self._points(X), space.reference)


class KernelExpansion(_OnCentres):
    """What the estimator shows its callbacks: scores and their hinge loss. `weight` holds β, which is mostly zero."""

    def features(self, X: Any) -> Tensor:
        return self._kernel_values(X).to(self.weight.dtype)

    def forward(self, X: Any) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(X)
        space, used = self._space()[0], self.weight.any(0).nonzero()[:, 0]
        scores = space.expand(self._points(X), space.reference[used], self.weight[:, used].T)
        return (scores + self.bias).to(self.weight.dtype)

    @torch.no_grad()
    def gradient(self, X: Any, y: Any, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        check_reduction(reduction)
        space, scores = self._space()[0], self(X)
        slopes = self.objective.slope(scores, targets_of(self.labels(y, len(scores)), self.weight))
        slopes /= len(scores) if reduction == "mean" else 1
        rows = slopes.any(1).nonzero()[:, 0]
        return space.expand(space.reference, self._points(X)[rows], slopes[rows]).T.to(slopes.dtype), slopes.sum(0)


class KernelSVM(_OnCentres):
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

    _precision = torch.float64

    def __init__(
        self,
        centres: Any,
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
        centres = (
            as_tensor(centres, "centres").detach().to_dense().to(device, dtype or torch.get_default_dtype(), copy=True)
        )
        if centres.dim() != 2 or not centres.numel() or not centres.isfinite().all():
            raise ValueError(
                f"centres must be a matrix of finite numbers, and not empty; its shape is {tuple(centres.shape)}."
            )
        if len(centres) > MOST_CENTRES:
            raise ValueError(f"KernelSVM takes at most {MOST_CENTRES:,} centres. KernelSVMClassifier takes any number.")
        value: Any = scale_gamma(centres) if gamma == "scale" else 1 / centres.shape[1] if gamma == "auto" else gamma
        if kernel not in KERNELS or isinstance(value, str) or not (value >= 0 and 0 < C < torch.inf and degree >= 0):
            raise ValueError(
                f"kernel must be one of {KERNELS}, gamma 'scale', 'auto' or at least 0, degree at least 0, and C "
                f"finite and above 0, but they are {kernel!r}, {gamma!r}, {degree} and {C}."
            )
        super().__init__(centres, Kernel(kernel, float(value), degree, coef0), out_features, init)
        self.C = C

    def _roots(self) -> dict[str, Tensor]:
        """K^½, which is the centres' own features, and K^−½."""
        kept = self._space()[1]
        if "root" not in kept:
            gram = self._kernel_values(self.centres)
            if not gram.isfinite().all():
                raise ValueError("The kernel's values overflow. Scale the features, or lower gamma or degree.")
            values, vectors = torch.linalg.eigh(gram)
            used = values > SMALLEST_EIGENVALUE * values.abs().max()
            roots, vectors = values[used].sqrt(), vectors[:, used]
            kept["inverse"], kept["root"] = (
                vectors / roots @ vectors.T,
                (vectors * roots @ vectors.T).to(self.weight.dtype),
            )
        return kept

    @property
    def beta(self) -> Tensor:
        """The expansion's coefficients, as (outputs, centres) in float64."""
        return self.weight.double() @ self._roots()["inverse"]

    def features(self, X: Any) -> Tensor:
        X = as_tensor(X, "X")
        if X.layout == torch.strided and X.device == self.centres.device and torch.equal(X, self.centres):
            return self._roots()["root"]
        return (self._kernel_values(X) @ self._roots()["inverse"]).to(self.weight.dtype)

    def _share(self, X: Any, reduction: str) -> float:
        """Of the penalty."""
        return (len(as_tensor(X, "X")) if reduction == "sum" else 1) / len(self.centres)

    def loss(self, X: Any, y: Any, reduction: str = "mean") -> Tensor:
        return self._share(X, reduction) / 2 * self.weight.square().sum() + self.C * super().loss(X, y, reduction)

    @torch.no_grad()
    def gradient(self, X: Any, y: Any, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        weight, bias = super().gradient(X, y, reduction)
        return self._share(X, reduction) * self.weight + self.C * weight, self.C * bias
