"""Searches that only compare losses: they try a step, and keep it if the loss fell."""

from operator import index

import numpy as np
from torch.optim.optimizer import ParamsT

from torchgd.optim.probing import Offset, Probe, ProbingOptimizer
from torchgd.optim.settings import Group


class _Walk:
    """The lowest point that one step of a search has reached."""

    def __init__(self, probe: Probe, max_moves: int) -> None:
        self._probe = probe
        self._max_moves = max_moves
        self._loss = probe.loss
        self.offset: Offset | None = None

    def repeat(self, move: Offset) -> bool:
        """Make the move for as long as it lowers the loss. Says whether it did so at all."""
        before = self._loss
        for _ in range(self._max_moves):
            offset = move if self.offset is None else self.offset + move
            loss = self._probe.at(offset)
            if loss >= self._loss:
                break
            self.offset = offset
            self._loss = loss
        return self._loss < before


def _checked_moves(max_moves: int) -> int:
    if index(max_moves) < 1:
        raise ValueError(f"max_moves must be at least 1, not {max_moves}.")
    return max_moves


class ConstantStepDescent(ProbingOptimizer):
    """Move a fixed step along each axis in turn while that lowers the loss. When no axis does, shrink the step.

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the length of the first steps.
        shrink: the factor on that length after a round in which nothing helped.
        max_moves: the most moves along one axis in a round, which ends even a slope without a bottom.

    Example:
        >>> import torch
        >>> p = torch.zeros(1, requires_grad=True)
        >>> optimizer = ConstantStepDescent([p], lr=0.25)
        >>> _ = optimizer.step(lambda: (p - 1).abs().sum())
        >>> p.data
        tensor([1.])
    """

    def __init__(self, params: ParamsT, lr: float = 0.1, shrink: float = 0.5, max_moves: int = 100) -> None:
        if not 0 < shrink < 1:
            raise ValueError(f"shrink must be above 0 and below 1, not {shrink}.")
        super().__init__(params, {"lr": lr, "shrink": shrink, "max_moves": _checked_moves(max_moves)})

    def search(self, probe: Probe, settings: Group) -> Offset | None:
        walk = _Walk(probe, settings["max_moves"])
        scale = self._search_state.get("scale", 1.0)
        for number in np.flatnonzero(probe.rates):
            move = scale * probe.rates * probe.axis(int(number))
            if not walk.repeat(move):
                walk.repeat(-move)
        # A rate of zero, as in a warm-up, says nothing about the step's length.
        if walk.offset is None and probe.rates.any():
            self._search_state["scale"] = scale * settings["shrink"]
        return walk.offset


class RandomSearch(ProbingOptimizer):
    """Random search with linear tactics: repeat a random step while it helps, then undo it and draw another.

    The lengths are spread evenly over a logarithmic scale. Short steps settle into a minimum, and long ones can still
    jump to a deeper one.

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the longest step.
        shortest: the shortest step, as a share of `lr`. 1 makes all steps equally long.
        max_moves: the most repeats of one step. A short one can help for long, and gain little for its evaluations.
        seed: of the steps.

    Example:
        >>> import torch
        >>> p = torch.zeros(2, requires_grad=True)
        >>> optimizer = RandomSearch([p])
        >>> for _ in range(300):
        ...     _ = optimizer.step(lambda: (p - 1).abs().sum())
        >>> p.data.round(decimals=2)
        tensor([1., 1.])
    """

    def __init__(
        self, params: ParamsT, lr: float = 1.0, shortest: float = 1e-4, max_moves: int = 10, *, seed: int = 0
    ) -> None:
        if not 0 < shortest <= 1:
            raise ValueError(f"shortest must be above 0 and at most 1, not {shortest}.")
        super().__init__(params, {"lr": lr, "shortest": shortest, "max_moves": _checked_moves(max_moves), "seed": seed})

    def search(self, probe: Probe, settings: Group) -> Offset | None:
        walk = _Walk(probe, settings["max_moves"])
        share = settings["shortest"] ** probe.random.random()  # of the longest step
        walk.repeat(share * probe.rates * probe.direction())
        return walk.offset
