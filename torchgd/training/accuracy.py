"""The accuracy of a model that is trained with a loss function, where it is certain which scores go with which labels.

A loss of the user's own may shift, flatten or mask a sequence before it compares it, as a language model's does. Only
what it then hands to `cross_entropy` or `nll_loss` shows that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

IGNORE_INDEX = -100  # torch's default


class Classified(NamedTuple):
    """Scores with the classes in their second dimension, and class indices in the shape of the other dimensions."""

    scores: Tensor
    y: Tensor
    ignore_index: int

    def right_and_counted(self) -> tuple[int, int] | None:
        """None if these turn out not to be scores of those classes. A lone output could be a logit or a count."""
        scores = self.scores
        y = self.y.long()
        if self.y.is_floating_point() or not _may_hold_classes(scores, 1, y) or scores.shape[1] == 1:
            return None
        counted = y != self.ignore_index
        if (counted & ((y < 0) | (y >= scores.shape[1]))).any():
            return None
        return int(((scores.argmax(1) == y) & counted).sum()), int(counted.sum())


def _may_hold_classes(scores: Tensor, dim: int, y: Tensor) -> bool:
    return dim < scores.dim() and scores.shape[:dim] + scores.shape[dim + 1 :] == y.shape


class ClassLossCalls(TorchFunctionMode):
    """While it is entered, this notes what `cross_entropy` and `nll_loss` are called with in this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Classified] = []

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):  # these pass their options on by name
            self.seen.append(Classified(args[0], args[1], kwargs["ignore_index"]))
        return func(*args, **kwargs)


def classified_by(calls: Sequence[Classified], output: object, y: Tensor, ignore_index: int) -> Classified | None:
    """The scores and the labels of a loss that made these calls, given the model's output and y; None if in doubt.

    `ignore_index` serves if there was no call.
    """
    if y.dim() > 1 and len(calls) == 1:
        return calls[0]
    # The output itself is judged, so that a margin which the loss takes off the true class does not count against it.
    if not isinstance(output, Tensor) or any(_may_hold_classes(output, dim, y) for dim in range(2, output.dim())):
        return None
    if any(call.scores.shape[1:] != output.shape[1:] for call in calls):
        return None  # such as embeddings, which the loss turns into scores
    return Classified(output, y, calls[0].ignore_index if calls else ignore_index)
