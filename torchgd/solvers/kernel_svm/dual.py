"""The kernel SVM's dual variables for all pairs of classes, and how far they are from the optimum."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgd.formulas.duality import dual_objective, hard_objective, soft_objective
from torchgd.formulas.operations import positive_part, where
from torchgd.matrix.arrays import Indices, Vector
from torchgd.matrix.kernel_values import KernelSpace
from torchgd.matrix.one_vs_one import Pairs, slot_of

Mask = NDArray[np.bool_]

ROUNDING = 1e-14  # the relative error that some dozens of operations leave in float64


class Assessment(NamedTuple):
    """What the coefficients amount to. Each field has a number for each pair, but for the last two."""

    bias: Vector
    factor: Vector  # on β and the bias: not 1 where scaling the model until it has no loss lowers the objective
    primal: Vector
    dual: Vector
    squared_norm: Vector  # ‖w‖² = βᵀKβ
    alpha_sum: Vector
    violation: Vector  # the largest violation of the optimality conditions, in margins
    row_violations: Vector  # (slots, rows): each coefficient's own, or if negative how far it is from having one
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
        self.labels = labels[self.rows]
        self.weights = weights[self.rows]
        self.C = C
        self.pairs = Pairs(np.bincount(self.labels))
        self.signs = self.pairs.signs[:, self.labels].copy()
        largest_alpha = np.where(self.weights > 0, C, 0.0) * self.weights  # C may be infinite, and ∞ × 0 is NaN
        largest_beta = self.signs * largest_alpha
        self.lower = np.minimum(largest_beta, 0)
        self.upper = np.maximum(largest_beta, 0)
        self.beta = np.zeros_like(self.signs)
        self.residuals = self.signs.copy()

    def shrunk(self, kept: Mask) -> "Dual":
        """A copy without the other rows, whose β must be 0."""
        smaller = Dual(self.labels, np.where(kept, self.weights, 0), self.C)
        smaller.beta[:] = self.beta[:, smaller.rows]
        smaller.residuals[:] = self.residuals[:, smaller.rows]
        smaller.rows = self.rows[smaller.rows]
        return smaller

    def unshrink(self, space: KernelSpace, smaller: "Dual") -> None:
        """Take over the progress that a shrunk copy has made, and update the rows that it left out."""
        kept = np.isin(self.rows, smaller.rows)
        before = self.beta
        self.beta = np.zeros_like(before)
        self.beta[:, kept] = smaller.beta
        self.residuals[:, kept] = smaller.residuals
        self.update_residuals(space, self.beta - before, ~kept)

    def update_residuals(self, space: KernelSpace, change: Vector, wanted: Mask) -> None:
        """Bring the wanted rows' residuals up to date with a change in β. Each kernel value is computed once."""
        changed = change != 0
        for label in np.flatnonzero(np.bincount(self.labels[wanted])).tolist():
            own = self.pairs.rows_of[label]
            rows = own.start + np.flatnonzero(wanted[own])
            sources = self._sources(label, changed)
            coefficients = self._coefficients(label, change, sources)
            scores = space.sums(coefficients, space.points[self.rows[sources]], space.points[self.rows[rows]])
            self.residuals[:, rows] -= scores[0]

    def _sources(self, label: int, changed: Mask) -> Indices:
        """The rows whose coefficient has changed in some pair that this class is part of."""
        own = self.pairs.rows_of[label]
        is_source = np.zeros(len(self.rows), bool)
        is_source[own] = changed[:, own].any(0)
        if label > 0:  # the rows of earlier classes
            is_source[: own.start] = changed[label - 1, : own.start]
        if label < len(changed):  # and those of later ones
            is_source[own.stop :] = changed[label, own.stop :]
        return np.flatnonzero(is_source)

    def _coefficients(self, label: int, change: Vector, sources: Indices) -> Vector:
        """The sources' changes, as (this class's slots, sources). A row of another class counts in one slot only."""
        coefficients = np.zeros((len(change), len(sources)))
        is_own = self.labels[sources] == label
        coefficients[:, is_own] = change[:, sources[is_own]]
        others = np.flatnonzero(~is_own)
        their_labels = self.labels[sources[others]]
        our_slots = slot_of(label, against=their_labels)
        their_slots = slot_of(their_labels, against=label)
        coefficients[our_slots, others] = change[their_slots, sources[others]]
        return coefficients

    @np.errstate(all="ignore")  # a pair may have no free rows
    def assess(self) -> Assessment:
        """Find each pair's bias, its duality gap, and how far its rows are from the optimality conditions."""
        pairs = self.pairs
        alpha = np.abs(self.beta)
        alpha_sum = pairs.reduce(np.add, alpha)
        # Keeping Σβ at 0 can leave a coefficient a rounding error short of its bound. It must not decide the bias.
        leftover = pairs.by_row(ROUNDING * alpha_sum)
        can_rise = self.beta + leftover < self.upper
        can_fall = self.beta - leftover > self.lower
        free = can_rise & can_fall
        rising = np.where(can_rise, self.residuals, -np.inf)
        falling = np.where(can_fall, self.residuals, np.inf)
        highest = pairs.reduce(np.maximum, rising)
        lowest = pairs.reduce(np.minimum, falling)
        bias = self._bias(free, ends=np.array([highest, lowest]))
        row_biases = pairs.by_row(bias)

        shortfalls = self.signs * (self.residuals - row_biases)  # 1 − yz
        loss = pairs.reduce(np.add, positive_part(shortfalls) * self.weights)
        squared_norm = alpha_sum - pairs.reduce(np.add, alpha * shortfalls)
        if not np.isfinite(squared_norm).all():
            raise ValueError("The SVM's objective overflows. Lower C, or scale the features.")
        # A little less, or rounding could leave a margin just under 1 after scaling, which a huge C would magnify.
        least_margin = (1 - pairs.reduce(np.maximum, shortfalls)) * (1 - ROUNDING)
        unscaled_objective = soft_objective(squared_norm, loss, self.C)
        scaled_objective = hard_objective(squared_norm, least_margin)
        is_scaled = scaled_objective < unscaled_objective
        if is_scaled.any():  # no α may be scaled past its limit
            is_scaled &= pairs.reduce(np.fmax, alpha / (self.upper - self.lower)) <= least_margin
        return Assessment(
            bias=bias,
            factor=np.where(is_scaled, 1 / least_margin, 1.0),
            primal=where(is_scaled, scaled_objective, unscaled_objective),
            dual=dual_objective(alpha_sum, squared_norm, 0, 0),
            squared_norm=squared_norm,
            alpha_sum=alpha_sum,
            violation=positive_part(highest - lowest),
            row_violations=np.maximum(rising - row_biases, row_biases - falling),
            free=free,
        )

    def _bias(self, free: Mask, ends: Vector) -> Vector:
        """At the optimum, a pair's bias equals every free row's residual. With no free row, it lies between two ends.

        Args:
            ends: (2, pairs). An end is infinite where no row limits the bias on that side.
        """
        free_count = self.pairs.reduce(np.add, free)
        free_mean = self.pairs.reduce(np.add, self.residuals * free) / free_count
        is_finite = np.isfinite(ends)
        middle = ends.sum(0, where=is_finite) / np.maximum(is_finite.sum(0), 1)
        return np.where(free_count > 0, free_mean, middle)
