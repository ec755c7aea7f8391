"""What the derivative-free optimizers share: trying the loss near the parameters, and leaving them as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf, isfinite
from operator import index
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torchgd.optim.settings import Group, declared_defaults, require_non_negative

Closure: TypeAlias = Callable[[], Tensor | float]
Offset: TypeAlias = NDArray[np.float64]  # an entry for each real number in the parameters


class Probe:
    """The loss around the point where the parameters stand.

    Every evaluation sees the same random numbers from torch, so that dropout cannot pass for a slope. The parameters
    stay where they were last tried, until `restore`.

    Attributes:
        random: the search's own random numbers.
        parameters: those that are not frozen.
        size: how many real numbers they hold.
        rates: the `lr` of each of those numbers.
        returned: what the closure gave at the point itself.
        loss: that as a number; infinite unless it is finite, so that it loses every comparison.
        evaluations: the calls of the closure so far.
    """

    def __init__(self, groups: list[Group], closure: Closure, random: np.random.Generator) -> None:
        rates = {p: float(group["lr"]) for group in groups for p in group["params"] if p.requires_grad}
        if not rates:
            raise ValueError("Every parameter is frozen. Set requires_grad=True on those that the search may move.")
        self.parameters = list(rates)
        self._live = [torch.view_as_real(p.detach()) if p.is_complex() else p.detach() for p in rates]
        self.origin = [values.clone() for values in self._live]
        self._sizes = [values.numel() for values in self._live]
        self.size = sum(self._sizes)
        self.rates = np.repeat(list(rates.values()), self._sizes)
        self._offset = np.empty(self.size)
        self._pieces = self._views(self._offset)

        self._closure = closure
        self.random = random
        self.evaluations = 0
        cards = {p.device: torch.get_device_module(p.device) for p in rates if not p.is_cpu}
        self._host_state = torch.get_rng_state()
        self._cards = [(module, card, module.get_rng_state(card)) for card, module in cards.items()]
        self.returned = self._evaluate()
        self.loss = _comparable(self.returned)

    def _evaluate(self) -> Tensor | float:
        torch.set_rng_state(self._host_state)
        for module, card, state in self._cards:
            module.set_rng_state(state, card)
        self.evaluations += 1
        with torch.enable_grad():  # a closure written for LBFGS calls backward
            return self._closure()

    def _views(self, offset: Offset) -> list[Tensor]:
        pieces = torch.from_numpy(offset).split_with_sizes(self._sizes)
        return [piece.view(values.shape) for piece, values in zip(pieces, self.origin, strict=True)]

    def split(self, offset: Offset) -> list[Tensor]:
        """The offset as a real tensor for each parameter."""
        return [piece.to(values) for piece, values in zip(self._views(offset), self.origin, strict=True)]

    def place(self, offset: Offset) -> None:
        """Put the parameters at the point plus the offset."""
        self._offset[:] = offset
        torch._foreach_copy_(self._live, self._pieces)
        torch._foreach_add_(self._live, self.origin)

    def at(self, offset: Offset) -> float:
        """The loss at the point plus the offset, or infinity if it is not finite."""
        self.place(offset)
        return _comparable(self._evaluate())

    def restore(self) -> None:
        """Put the parameters back at the point. Subtracting the offset again would leave its rounding behind."""
        torch._foreach_copy_(self._live, self.origin)

    def axis(self, number: int) -> Offset:
        """The unit vector along one axis."""
        return np.eye(1, self.size, number)[0]

    def direction(self) -> Offset:
        """A unit vector, any as likely as any other. It is drawn on the host, and so is the same for every device."""
        normal = self.random.standard_normal(self.size)
        return normal / np.linalg.norm(normal)


def _comparable(loss: Tensor | float | None) -> float:
    """The closure's result as a number, with infinity for NaN."""
    if loss is None:
        raise TypeError("The closure must return the loss as one number, not None.")
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise TypeError(f"The closure must return the loss as one number, not shape {tuple(loss.shape)}.")
    value = float(loss.item() if isinstance(loss, Tensor) else loss)
    return value if isfinite(value) else inf


class ProbingOptimizer(Optimizer):
    """An optimizer that needs only the values of the loss. A subclass supplies its arguments and `search`.

    `lr` may differ between parameter groups. The other settings are the whole optimizer's.
    """

    needs_gradient = False  # so `fit` gives it a closure that skips the backward pass

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        require_non_negative({"seed": index(defaults.get("seed", 0))})
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        require_non_negative({"learning rate": param_group.get("lr", self.defaults["lr"])})
        shared = self.param_groups[0] if self.param_groups else self.defaults
        for name in self.defaults.keys() & param_group.keys() - {"lr"}:
            if param_group[name] != shared[name]:
                raise ValueError(f"Only lr can be set for one parameter group. Give {name} to the optimizer itself.")
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in declared_defaults(type(self), self.defaults).items():
            for group in self.param_groups:
                group.setdefault(name, value)

    @property
    def _search_state(self) -> dict[str, Any]:
        """The whole search's state. As in LBFGS, it is kept under the first parameter."""
        return self.state[self.param_groups[0]["params"][0]]

    @property
    def evaluations(self) -> int:
        """How often the closure has been called."""
        return self._search_state.get("evaluations", 0)

    def search(self, probe: Probe, settings: Group) -> Offset | None:
        """Where to move, or None to stay."""
        raise NotImplementedError

    @contextmanager
    def _probing(self, closure: Closure) -> Iterator[Probe]:
        """Afterwards the parameters are as they were. If the closure raises, so is the state."""
        # A stream for each step makes the count of steps all that resuming needs.
        seed = self.param_groups[0].get("seed", 0)
        number = self._search_state.get("step", 0)
        probe = Probe(self.param_groups, closure, np.random.default_rng([seed, number]))
        try:
            yield probe
        finally:
            probe.restore()
        self._search_state.update(step=number + 1, evaluations=self.evaluations + probe.evaluations)

    def step(self, closure: Closure) -> Tensor | float:  # type: ignore[override]
        """Probe, and move. The closure returns the loss; so does this, as it was before the move."""
        with self._probing(closure) as probe:
            offset = self.search(probe, self.param_groups[0])
        if offset is not None:
            probe.place(offset)
        return probe.returned
