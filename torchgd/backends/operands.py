"""What the optimizers and `fit` hand to a back end."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchgd.formulas.activations import Activation
from torchgd.formulas.losses import Loss
from torchgd.formulas.rules import Update

T = TypeVar("T")


class Operands(NamedTuple):
    """The tensors of one optimizer step, all on one device and with parameters of one dtype.

    Attributes:
        state: a list for each state tensor of the rule, and in half precision one more for the carries.
        counters: each parameter's count of steps taken, which the back end advances; or empty, and then
        t: is the step number of them all.
        products: each parameter's product of the rule's factors, if it has any. The back end advances these too, and
            puts them in the place of the last setting.
    """

    params: list[Tensor]
    grads: list[Tensor]
    state: list[list[Tensor]]
    counters: list[Tensor]
    t: int
    products: list[Tensor]

    def addresses(self) -> list[list[int]]:
        """The sizes in real numbers, then the addresses of the counters and products (or 0), parameters and state."""
        sizes = [p.numel() * (2 if p.is_complex() else 1) for p in self.params]
        counters = [counter.data_ptr() for counter in self.counters] or [0] * len(sizes)
        products = [product.data_ptr() for product in self.products] or [0] * len(sizes)
        tensors = [[tensor.data_ptr() for tensor in row] for row in (self.params, *self.state)]
        return [sizes, counters, products, *tensors]


class Memo:
    """Keeps what has been made from some rows, for all the fits on them. Threads may share it."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]


class TrainingProblem(NamedTuple):
    """A chain of linear layers, and what it is trained on. Everything is checked, and has the model's dtype and device.

    Its parameters are the first layer's weight and bias, then the second's, and so on.

    Attributes:
        X: contiguous rows, or a CSR matrix.
        y: class indices (n,) as int64, or targets (n, outputs).
        weights: a factor on each row's loss.
        mean: whether a batch's loss is divided by its number of rows.
        memo: where a back end may keep its own forms of X for other fits.
        state_tensors: how many the rule keeps for each weight, as a guide to the cost of an update.
        hidden: the width and the activation of each layer but the last. A linear model has none.
        clip_norm: a longer gradient, of all the trained parameters together, is scaled down to this length.
    """

    loss: Loss
    X: Tensor
    y: Tensor
    weights: Tensor | None
    outputs: int
    mean: bool
    memo: Memo | None = None
    state_tensors: int = 0
    hidden: tuple[tuple[int, Activation], ...] = ()
    clip_norm: float | None = None


class Batches(NamedTuple):
    """A run of steps. Step i takes the rows order[starts[i] : starts[i] + sizes[i]].

    Without an order it takes those rows themselves; back ends are always given one.
    """

    order: Tensor | None
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def part(self, first: int, last: int) -> "Batches":
        """Some consecutive steps."""
        return Batches(self.order, self.starts[first:last], self.sizes[first:last])

    def trimmed(self) -> "Batches":
        """The same steps of one epoch, without the rows of the order that they do not take."""
        if self.order is None:
            return self
        first = self.starts[0]
        stop = self.starts[-1] + self.sizes[-1]
        return Batches(self.order[first:stop], self.starts - first, self.sizes)


class TrainedParameter(NamedTuple):
    """A layer's weight or bias, and how it is updated over a run of steps.

    Attributes:
        update: None for a parameter that stays as it is.
        t: the step number of the first step.
        settings: a row for each step, or one row for them all.
        average: a running mean of the parameter to keep, and
        averaged: the number of iterates that it holds so far.
    """

    parameter: Tensor
    update: Update | None
    state: list[Tensor]
    t: int
    settings: NDArray[np.float64]
    average: Tensor | None
    averaged: int

    @property
    def tensors(self) -> list[Tensor]:
        return [self.parameter, *self.state, *([] if self.average is None else [self.average])]


class WorkspaceCache:
    """Lets a back end keep the trained tensors in a layout of its own from one run to the next, on any `Epoch`.

    From a run until `write_back`, the parameters, their state and their averages are stale, and must be left alone.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}

    def write_back(self) -> None:
        """Bring the tensors up to date."""
        for workspace in self.by_name.values():
            workspace.write_back()


class EpochKernel:
    """A back end's `Epoch`: compiled code that takes many training steps on one `TrainingProblem` in one call."""

    def lazy_decay(self, update: Update | None, averaged: bool) -> bool:
        """Whether the first weight's decay is kept in a scale factor, which rounds the weights at each `write_back`."""
        return False

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Compile for the parameters' updates, if that can be done before the first `run`."""

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Train the parameters on the batches, and return each batch's loss."""
        raise NotImplementedError
