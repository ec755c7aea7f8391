"""The kernel SVM's dual variables for all pairs of classes, and how far they are from the optimum."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgd.formulas.duality import dual_objective, hard_objective, soft_objective
from torchgd.formulas.operations import positive_part, where
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.matrix.one_vs_one import Pairs

Mask = NDArray[np.bool_]


class Assessment(NamedTuple):
    """What the coefficients amount to. Each field has a number for each pair, but for the last two."""

    bias: Vector
    factor: Vector  # on β and the bias: not 1 where scaling the model until it has no loss lowers the objective
    primal: Vector
    dual: Vector
    norm: Vector  # ‖w‖² = βᵀKβ
    total: Vector  # Σα
    violation: Vector  # the largest violation of the optimality conditions, in margins
    urgency: Vector  # (slots, rows): each coefficient's own violation, or if negative how far it is from having one
    free: Mask  # (slots, rows): whether it is strictly between its bounds, which puts its row on the margin


class Dual:
    """Arrays of shape (slots, rows), laid out as `one_vs_one` describes, with the names that `smo.Subproblem` explains.

    Args:
        labels, weights: the training rows' classes, and the factors on their C.

    Attributes:
        rows: which of the training rows take part, sorted by class. The other attributes hold only these.
    """

    def __init__(self, labels: Indices, weights: Vector, C: float) -> None:
        used = weights > 0
        for label in np.flatnonzero(np.bincount(labels, weights) == 0):
            used[np.argmax(labels == label)] = True  # a class without weight keeps one row, whose α stays at 0
        self.rows = np.flatnonzero(used)[np.argsort(labels[used], kind="stable")]
        self.labels, self.weights, self.C = labels[self.rows], weights[self.rows], C
        self.pairs = Pairs(np.bincount(self.labels))
        self.signs = self.pairs.signs[:, self.labels].copy()
        limits = self.signs * (np.where(self.weights > 0, C, 0.0) * self.weights)
        self.lower, self.upper = np.minimum(limits, 0), np.maximum(limits, 0)
        self.beta, self.residuals = np.zeros_like(self.signs), self.signs.copy()

    def shrunk(self, kept: Mask) -> "Dual":
        """A copy without the other rows, whose β must be 0."""
        smaller = Dual(self.labels, self.weights * kept, self.C)
        smaller.beta[:], smaller.residuals[:] = self.beta[:, smaller.rows], self.residuals[:, smaller.rows]
        smaller.rows = self.rows[smaller.rows]
        return smaller

    def catch_up(self, space: KernelSpace, smaller: "Dual") -> None:
        """Take over the progress that a shrunk copy has made."""
        kept, before, self.beta = np.isin(self.rows, smaller.rows), self.beta, np.zeros_like(self.beta)
        self.beta[:, kept], self.residuals[:, kept] = smaller.beta, smaller.residuals
        self.subtract_scores(space, self.beta - before, ~kept)

    def subtract_scores(self, space: KernelSpace, change: Vector, wanted: Mask) -> None:
        """Bring the wanted rows' residuals up to date with a change in β. Each kernel value is computed once."""
        changed, slots = change != 0, np.arange(len(change))[:, None]
        for label in np.flatnonzero(np.bincount(self.labels[wanted])).tolist():
            own = self.pairs.rows_of[label]
            rows = own.start + np.flatnonzero(wanted[own])
            # This class's rows count in all its pairs. Another row counts in one, by its slot against this class.
            counts = np.zeros(len(self.rows), bool)
            counts[: own.start], counts[own] = changed[label - 1, : own.start], changed[:, own].any(0)
            counts[own.stop :] = changed[min(label, len(change) - 1), own.stop :]
            sources = np.flatnonzero(counts)
            theirs = self.labels[sources]
            against = change[np.minimum(label - (theirs < label), len(change) - 1), sources]
            coefficients = np.where(theirs == label, change[:, sources], against * (slots == theirs - (theirs > label)))
            left, right = space.points[self.rows[sources]], space.points[self.rows[rows]]
            self.residuals[:, rows] -= space.sums(coefficients, left, right)[0]

    @np.errstate(all="ignore")  # a pair may have no free rows
    def assess(self) -> Assessment:
        pairs, beta, residuals = self.pairs, self.beta, self.residuals
        alpha = np.abs(beta)
        total = pairs.reduce(np.add, alpha)
        # Keeping Σβ at 0 can leave a coefficient a rounding error short of its bound. It must not decide the bias.
        leftover = pairs.by_row(1e-14 * total)
        can_rise, can_fall = beta + leftover < self.upper, beta - leftover > self.lower
        rising, falling = np.where(can_rise, residuals, -np.inf), np.where(can_fall, residuals, np.inf)
        highest, lowest, free = pairs.reduce(np.maximum, rising), pairs.reduce(np.minimum, falling), can_rise & can_fall

        # At the optimum, the bias equals every free row's residual. With no free row, it lies between these two ends.
        ends, count = np.array([highest, lowest]), pairs.reduce(np.add, free)
        middle = ends.sum(0, where=np.isfinite(ends)) / np.maximum(np.isfinite(ends).sum(0), 1)
        bias = np.where(count > 0, pairs.reduce(np.add, residuals * free) / count, middle)
        biases = pairs.by_row(bias)

        shortfalls = self.signs * (residuals - biases)  # 1 − yz
        loss = pairs.reduce(np.add, positive_part(shortfalls) * self.weights)
        norm = total - pairs.reduce(np.add, alpha * shortfalls)
        if not np.isfinite(norm).all():
            raise ValueError("The SVM's objective overflows. Lower C, or scale the features.")
        # A hair less, or rounding could leave a margin just under 1 after scaling, which a huge C would magnify.
        margin = (1 - pairs.reduce(np.maximum, shortfalls)) * (1 - 1e-14)
        soft, hard = soft_objective(norm, loss, self.C), hard_objective(norm, margin)
        scaled = hard < soft
        if scaled.any():  # no α may be scaled past its limit
            scaled &= pairs.reduce(np.fmax, alpha / (self.upper - self.lower)) <= margin
        return Assessment(
            bias=bias,
            factor=np.where(scaled, 1 / margin, 1.0),
            primal=where(scaled, hard, soft),
            dual=dual_objective(total, norm, 0, 0),
            norm=norm,
            total=total,
            violation=positive_part(highest - lowest),
            urgency=np.maximum(rising - biases, biases - falling),
            free=free,
        )
