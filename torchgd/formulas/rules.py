"""Update rules. Each maps a parameter p, its gradient g and its state to the new parameter and state.

After the state come the step number t (from 1), if the rule needs it, and then the settings, under the names that
they have in a parameter group.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchgd.formulas.operations import Number, sqrt, where


def sgd(p: Number, g: Number, lr: Number) -> tuple[Number]:
    """p −= lr·g"""
    return (p - lr * g,)


def velocity(v: Number, g: Number, t: Number, momentum: Number, dampening: Number) -> Number:
    """v = g at the first step, then v = μv + (1 − dampening)·g"""
    return where(t == 1, g, momentum * v + (1 - dampening) * g)


def sgdm(
    p: Number, g: Number, v: Number, t: Number, lr: Number, momentum: Number, dampening: Number
) -> tuple[Number, Number]:
    """p −= lr·v"""
    v = velocity(v, g, t, momentum, dampening)
    return p - lr * v, v


def nesterov(
    p: Number, g: Number, v: Number, t: Number, lr: Number, momentum: Number, dampening: Number
) -> tuple[Number, Number]:
    """p −= lr·(g + μv)"""
    v = velocity(v, g, t, momentum, dampening)
    return p - lr * (g + momentum * v), v


def adagrad(
    p: Number, g: Number, s: Number, t: Number, lr: Number, lr_decay: Number, eps: Number
) -> tuple[Number, Number]:
    """s += g², p −= lr/(1 + (t − 1)·lr_decay) · g/(√s + eps)"""
    s = s + g * g
    rate = lr / (1 + (t - 1) * lr_decay)
    return p - rate * g / (sqrt(s) + eps), s


def running_mean(mean: Number, p: Number, t: Number) -> tuple[Number]:
    """The mean of the first t iterates, from that of the first t − 1."""
    return (mean + (p - mean) * (1 / t),)


def descent_gradient(p: Number, g: Number, weight_decay: Number, maximize: bool, decay: bool) -> Number:
    """What every rule takes as g: negated to maximise, then g += weight_decay·p"""
    if maximize:
        g = -g
    if decay:
        g = g + weight_decay * p
    return g


class Rule:
    """A formula and what a back end needs to know to run it.

    Args:
        formula: the function, with its arguments in the order that this module describes.
        state: the keys of its state tensors in the optimizer's state.
        rests: whether a zero gradient changes neither the parameter nor the state, so that it may be skipped.
        proportional: whether the step is just its first setting times g. Weight decay is then a factor on p.
    """

    def __init__(
        self,
        formula: Callable[..., tuple[Number, ...]],
        state: tuple[str, ...] = (),
        rests: bool = False,
        proportional: bool = False,
    ) -> None:
        self.formula, self.state, self.rests, self.proportional = formula, state, rests, proportional
        scalars = tuple(inspect.signature(formula).parameters)[2 + len(state) :]
        self.takes_t = scalars[:1] == ("t",)
        self.settings = scalars[self.takes_t :]


class Update(NamedTuple):
    """A rule with the options that decide which operations run. Back ends compile one kernel for each."""

    rule: Rule
    maximize: bool = False
    decay: bool = False

    @property
    def rests(self) -> bool:
        """Whether elements with a zero gradient may be skipped."""
        return self.rule.rests and not self.decay

    def apply(
        self, p: Number, g: Number, state: Sequence[Number], t: Number, settings: Sequence[Number]
    ) -> tuple[Number, ...]:
        """The new parameter and state. `settings` holds the weight decay, then the rule's own."""
        g = descent_gradient(p, g, settings[0], self.maximize, self.decay)
        step = (t,) if self.rule.takes_t else ()
        return self.rule.formula(p, g, *state, *step, *settings[1:])


SGD = Rule(sgd, rests=True, proportional=True)
SGDM = Rule(sgdm, state=("momentum_buffer",))
NESTEROV = Rule(nesterov, state=("momentum_buffer",))
ADAGRAD = Rule(adagrad, state=("sum",), rests=True)
RUNNING_MEAN = Rule(running_mean)
