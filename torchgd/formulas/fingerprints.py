"""Notice when a user's formula changes, because it reads a global that does.

Compiled code holds the values that the formula read when it was traced, so a fingerprint is part of its cache's key.
"""

import builtins
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType

from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate, is_built_in
from torchgd.formulas.proxies import Number, Proxy


class _Recorded(Proxy):
    """Computes nothing, and writes down each operation with its constants.

    Args:
        steps: the list that all the proxies of one call write to.
        number: that of the step that made this one. A formula's arguments have negative ones.
    """

    def __init__(self, steps: list[Hashable], number: int) -> None:
        self._steps = steps
        self.number = number

    def apply(self, operation: Callable[..., Number], operands: Sequence[Number]) -> "_Recorded":
        # A constant goes by its digits, since NaN would not equal itself.
        names = [each.number if isinstance(each, _Recorded) else float(each).hex() for each in operands]
        self._steps.append((operation, *names))
        return _Recorded(self._steps, len(self._steps))


def _operations(formula: Callable[..., Number], arguments: int) -> list[Hashable]:
    steps: list[Hashable] = []
    results = evaluate(formula, *[_Recorded(steps, number) for number in range(-arguments, 0)])
    for result in results if isinstance(results, tuple | list) else [results]:
        steps.append(getattr(result, "number", None))
    return steps


def _reads_only_constants(function: object, found: list[Hashable]) -> bool:
    """Whether all that the function names is numbers and more such functions. Those are added to `found`."""
    if not isinstance(function, FunctionType) or function.__kwdefaults__:
        return False
    code = function.__code__
    if CodeType in map(type, code.co_consts):  # an inner function, with names of its own
        return False
    values = [function.__globals__.get(name, vars(builtins).get(name)) for name in code.co_names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in (*values, *(function.__defaults__ or ())):
        if isinstance(value, int | float):
            found.append(value)
        elif not isinstance(value, FunctionType):
            if value is not abs:
                return False
        else:
            is_new = value not in found
            found.append(value)
            if is_new and not is_built_in(value) and not _reads_only_constants(value, found):
                return False
    return True


def fingerprint(formula: Callable[..., Number], arguments: int) -> tuple[Hashable, ...]:
    """It changes whenever what a formula of so many arguments computes does.

    Usually the numbers and functions that the formula names settle that. If it reads anything that can change within,
    such as a dictionary, it is run on proxies, which takes about as long as a small model's step.
    """
    found: list[Hashable] = []
    if is_built_in(formula) or _reads_only_constants(formula, found):
        return tuple(found)
    return tuple(_operations(formula, arguments))


def loss_fingerprints(losses: object) -> Hashable:
    """Those of a loss, or of any losses in a tuple."""
    if isinstance(losses, Loss):
        return fingerprint(losses.value, 2), fingerprint(losses.slope, 2)
    return tuple(map(loss_fingerprints, losses)) if isinstance(losses, tuple) else None
