"""Kernel models: scores z = Σ βᵢK(xᵢ, x) + b over some centres xᵢ, which is a linear model on those kernel values."""

from typing import Any

import torch
from torch import Tensor

from torchgd.formulas.kernels import KERNELS, Kernel
from torchgd.formulas.losses import HINGE
from torchgd.nn.inputs import as_features, as_tensor, targets_of
from torchgd.nn.linear import LinearModel, check_reduction
from torchgd.nn.space import Points, Space, scale_gamma


class KernelExpansion(LinearModel):
    """The scores and their hinge loss, with no penalty. `weight` holds β, as (outputs, centres)."""

    centres: Tensor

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
            self._prepared = key, Space(self.kernel, centres, centres.dtype, centres.device), {"centres": centres}
        return self._prepared[1:]

    def _points(self, X: Any) -> Points:
        X = as_features(X, self.weight.new_empty(0, self.centres.shape[1]))
        return self._space()[0].points(X.detach())

    def features(self, X: Any) -> Tensor:
        """K(x, xᵢ) for each row and centre."""
        space = self._space()[0]
        return space.matrix(self._points(X), space.reference).to(self.weight.dtype)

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


class KernelSVM(KernelExpansion):
    """A kernel support vector machine for gradient descent. It holds the centres' kernel matrix, so they must be few.

    loss = ½βᵀKβ + C Σ max(0, 1 − yz), over all the centres with `reduction="sum"`. Each row bears an equal share of
    the first term.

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
        value: Any = scale_gamma(centres) if gamma == "scale" else 1 / centres.shape[1] if gamma == "auto" else gamma
        if kernel not in KERNELS or isinstance(value, str) or not (value >= 0 and 0 < C < torch.inf and degree >= 0):
            raise ValueError(
                f"kernel must be one of {KERNELS}, gamma 'scale', 'auto' or at least 0, degree at least 0, and C "
                f"finite and above 0, but they are {kernel!r}, {gamma!r}, {degree} and {C}."
            )
        super().__init__(centres, Kernel(kernel, float(value), degree, coef0), out_features, init)
        self.C = C

    def _gram(self) -> Tensor:
        kept = self._space()[1]
        if "gram" not in kept:
            kept["gram"] = super().features(self.centres)
        return kept["gram"]

    def features(self, X: Any) -> Tensor:
        X = as_tensor(X, "X")
        same = X.layout == torch.strided and X.device == self.centres.device and torch.equal(X, self.centres)
        return self._gram() if same else super().features(X)

    def _share(self, X: Any, reduction: str) -> float:
        """Of the penalty."""
        return (len(as_tensor(X, "X")) if reduction == "sum" else 1) / len(self.centres)

    def loss(self, X: Any, y: Any, reduction: str = "mean") -> Tensor:
        penalty = 0.5 * (self.weight @ self._gram() * self.weight).sum()
        return self._share(X, reduction) * penalty + self.C * super().loss(X, y, reduction)

    @torch.no_grad()
    def gradient(self, X: Any, y: Any, reduction: str = "mean") -> tuple[Tensor, Tensor]:
        weight, bias = super().gradient(X, y, reduction)
        return self._share(X, reduction) * self.weight @ self._gram() + self.C * weight, self.C * bias
