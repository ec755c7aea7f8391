"""Descents along a slope that is estimated from differences of the loss f."""

from math import inf, isfinite
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.optim.probing import Closure, Offset, Probe, ProbingOptimizer
from torchgd.optim.settings import Group

HALVINGS = 20  # of a step that ends where the loss is not finite


class _SlopeDescent(ProbingOptimizer):
    """w −= lr·slope. One more probe makes sure that the loss is finite there."""

    error_order: int  # the power of δ in the error of the difference quotient

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        if defaults["delta"] is not None and not 0 < defaults["delta"] < inf:
            raise ValueError(f"delta must be a finite number above 0, not {defaults['delta']}.")
        super().__init__(params, defaults)

    def _delta(self, probe: Probe, settings: Group) -> float:
        """Unless one is given, the δ at which the quotient's own error is about that of rounding."""
        if settings["delta"] is not None:
            return settings["delta"]
        rounding = max(torch.finfo(values.dtype).eps for values in probe.origin)
        largest = max(float(values.abs().max()) for values in probe.origin if values.numel())
        return rounding ** (1 / (1 + self.error_order)) * max(1.0, largest)

    def _slope(self, probe: Probe, settings: Group) -> Offset:
        raise NotImplementedError

    def search(self, probe: Probe, settings: Group) -> Offset | None:
        move = -probe.rates * self._slope(probe, settings)
        if not move.any():
            return None
        for _ in range(HALVINGS):
            if probe.at(move) < inf:
                return move
            move = move / 2
        return None


def _finite_or_zero(quotient: float) -> float:
    """A probe without a finite loss tells nothing of the slope."""
    return quotient if isfinite(quotient) else 0.0


class EstimatedGradientDescent(_SlopeDescent):
    """Descent on the stochastic estimate of the gradient, from m random unit directions ξ in d dimensions.

    w −= lr · d/m · Σ ξ·(f(w + δξ) − f(w))/δ

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        directions: m, or "axes" for the d axes, which gives the finite-difference gradient.
        delta: δ. By default it suits the parameters' precision and size.
        seed: of the directions.

    Example:
        >>> p = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
        >>> EstimatedGradientDescent([p], directions="axes").estimate(lambda: p.square().sum())
        [tensor([2.0000, 4.0000], dtype=torch.float64)]
    """

    error_order = 1

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        directions: int | Literal["axes"] = 8,
        delta: float | None = None,
        *,
        seed: int = 0,
    ) -> None:
        if directions != "axes" and not (isinstance(directions, int | np.integer) and directions >= 1):
            raise ValueError(f"directions must be a whole number of at least 1, or 'axes', not {directions!r}.")
        super().__init__(params, {"lr": lr, "directions": directions, "delta": delta, "seed": seed})

    def _slope(self, probe: Probe, settings: Group) -> Offset:
        delta = self._delta(probe, settings)
        on_axes = settings["directions"] == "axes"
        count = probe.size if on_axes else settings["directions"]
        total = np.zeros(probe.size)
        for number in range(count):
            direction = probe.axis(number) if on_axes else probe.direction()
            total += direction * _finite_or_zero((probe.at(delta * direction) - probe.loss) / delta)
        return total * (probe.size / count)

    def estimate(self, closure: Closure) -> list[Tensor]:
        """A new estimate, as a tensor for each parameter that is not frozen. The parameters do not move."""
        with self._probing(closure) as probe:
            slope = self._slope(probe, self.param_groups[0])
        pieces = zip(probe.parameters, probe.split(slope), strict=True)
        return [torch.complex(*piece.unbind(-1)) if p.is_complex() else piece for p, piece in pieces]


class GradientRandomSearch(_SlopeDescent):
    """Descent along one random unit direction ξ, whose slope two probes measure.

    w −= lr·ξ·(f(w + δξ) − f(w − δξ))/(2δ)

    Args:
        params, lr, delta, seed: as for `EstimatedGradientDescent`.

    Example:
        >>> p = torch.ones(1, dtype=torch.float64, requires_grad=True)
        >>> _ = GradientRandomSearch([p], lr=0.1).step(lambda: p.square().sum())
        >>> p.data
        tensor([0.8000], dtype=torch.float64)
    """

    error_order = 2

    def __init__(self, params: ParamsT, lr: float = 1e-3, delta: float | None = None, *, seed: int = 0) -> None:
        super().__init__(params, {"lr": lr, "delta": delta, "seed": seed})

    def _slope(self, probe: Probe, settings: Group) -> Offset:
        delta = self._delta(probe, settings)
        direction = probe.direction()
        return direction * _finite_or_zero((probe.at(delta * direction) - probe.at(-delta * direction)) / (2 * delta))
