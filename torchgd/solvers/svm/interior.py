"""Solve the dual over a few rows exactly, by an interior-point method, whose steps do not grow in number with C.

This is Mehrotra's predictor and corrector, for: minimise ½αᵀQα + cᵀα, with 0 ≤ α ≤ limit and a given Σαy.
"""

import numpy as np
import torch
from scipy.linalg import lapack

from torchgd.matrix.compiled import Vector

MOST_STEPS = 50
PRECISION = 1e-9  # of a row's distance from its bound times that bound's multiplier, both in margins


def _longest_step(values: Vector, changes: Vector) -> float:
    """Up to 1, that keeps the values positive."""
    return 1 / max(1.0, float((-changes / values).max()) / 0.99)


@np.errstate(all="ignore")  # a step that is not finite fails the next factorisation
def solve_exactly(
    K: Vector, signs: Vector, alpha: Vector, sums: Vector, limits: Vector, imbalance: float
) -> tuple[Vector, float] | None:
    """The best α for these rows while the others stay as they are, and the bias; None if rounding prevents it.

    Args:
        K: their kernel matrix.
        sums, imbalance: each one's Σ αⱼyⱼK(xⱼ, x) and Σαy at present, over all the rows.
    """
    usual, diagonal = alpha.mean(), np.diag_indices(len(K))
    limits, scale = np.minimum(limits, 1e6 * usual), K[diagonal].mean()
    edge = 0.2 * np.minimum(usual, limits)
    x, bias, left = alpha.clip(edge, limits - edge), 0.0, 1.0
    room, sides = np.array([x, limits - x]), np.array([[1.0], [-1.0]])  # below and above
    prices, factor, failed = 0.3 * usual / room, np.empty(K.shape, order="F"), torch.zeros((), dtype=torch.int32)
    for _ in range(MOST_STEPS):
        mean, moved = (room * prices).mean(), (room[0] - alpha) * signs
        if left < 1e-6 and mean * scale < PRECISION * max(1.0, 1e-4 * usual * scale):
            at_bound = room * scale < prices
            return np.where(at_bound[0], 0.0, np.where(at_bound[1], limits, room[0].clip(max=limits))), bias
        factor[:] = K.T
        factor[diagonal] += (prices / room).sum(0)
        torch.linalg.cholesky_ex(shared := torch.from_numpy(factor), out=(shared, failed))
        if failed or not np.isfinite(mean):
            return None
        shortfall, along_bias = signs - sums - K @ moved - bias, lapack.dpotrs(factor, np.ones(len(K)), lower=True)[0]
        aims = np.zeros_like(room)
        for correcting in (False, True):
            step = lapack.dpotrs(factor, shortfall + signs * (sides * aims / room).sum(0), lower=True)[0]
            bias_step = (step.sum() + moved.sum() + imbalance) / along_bias.sum()
            room_step = sides * signs * (step - bias_step * along_bias)
            price_step = (aims - prices * room_step) / room - prices
            t = min(_longest_step(room, room_step), _longest_step(prices, price_step))
            if not correcting:
                reached = ((room + t * room_step) * (prices + t * price_step)).mean()
                aims = reached**3 / mean**2 - room_step * price_step
        room, prices, bias, left = room + t * room_step, prices + t * price_step, bias + t * bias_step, left * (1 - t)
    return None
