"""Update rules. Each maps a parameter p, its gradient g and its state to the new parameter and state.

After the state come the step number t (from 1), if the rule needs it, and then the settings, under the names that
they have in a parameter group. Weight decay is added to g beforehand, unless the rule takes `weight_decay` itself.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchgd.formulas.operations import Number, evaluate, power, sqrt, where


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


def moments(m: Number, v: Number, g: Number, beta1: Number, beta2: Number) -> tuple[Number, Number]:
    """m = β₁m + (1 − β₁)g, v = β₂v + (1 − β₂)g²"""
    return beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * (g * g)


def adam_step(m: Number, v: Number, t: Number, lr: Number, beta1: Number, beta2: Number, eps: Number) -> Number:
    """lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps), with the corrections moved to the scalars"""
    correction = sqrt(1 - power(beta2, t))
    return lr * correction / (1 - power(beta1, t)) * (m / (sqrt(v) + eps * correction))


def adam(
    p: Number, g: Number, m: Number, v: Number, t: Number, lr: Number, beta1: Number, beta2: Number, eps: Number
) -> tuple[Number, Number, Number]:
    """Adam (Kingma and Ba)"""
    m, v = moments(m, v, g, beta1, beta2)
    return p - adam_step(m, v, t, lr, beta1, beta2, eps), m, v


def adamw(
    p: Number,
    g: Number,
    m: Number,
    v: Number,
    t: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
) -> tuple[Number, Number, Number]:
    """p ×= 1 − lr·weight_decay, then Adam (Loshchilov and Hutter)"""
    return adam(p * (1 - lr * weight_decay), g, m, v, t, lr, beta1, beta2, eps)


def amsgrad(
    p: Number,
    g: Number,
    m: Number,
    v: Number,
    peak: Number,
    t: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
) -> tuple[Number, Number, Number, Number]:
    """Adam with the largest v so far (Reddi, Kale and Kumar)"""
    m, v = moments(m, v, g, beta1, beta2)
    peak = where(peak > v, peak, v)
    return p - adam_step(m, peak, t, lr, beta1, beta2, eps), m, v, peak


def amsgradw(
    p: Number,
    g: Number,
    m: Number,
    v: Number,
    peak: Number,
    t: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    weight_decay: Number,
) -> tuple[Number, Number, Number, Number]:
    """p ×= 1 − lr·weight_decay, then AMSGrad"""
    return amsgrad(p * (1 - lr * weight_decay), g, m, v, peak, t, lr, beta1, beta2, eps)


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
        first_step_only: whether it only asks if t == 1. Its state then needs no count of steps.
    """

    def __init__(
        self,
        formula: Callable[..., tuple[Number, ...]],
        state: tuple[str, ...] = (),
        rests: bool = False,
        proportional: bool = False,
        first_step_only: bool = False,
    ) -> None:
        self.formula, self.state, self.rests, self.proportional = formula, state, rests, proportional
        scalars = tuple(inspect.signature(formula).parameters)[2 + len(state) :]
        self.takes_t = scalars[:1] == ("t",)
        self.settings = scalars[self.takes_t :]
        self.counts_steps = self.takes_t and not first_step_only
        self.takes_decay = "weight_decay" in self.settings
        self.name = getattr(formula, "__name__", repr(formula))
        if "t" in self.settings:
            raise TypeError(
                f"The formula {self.name} must take t right after p, g and its {len(state)} state tensor(s)."
            )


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
        new = evaluate(self.rule.formula, p, g, *state, *step, *settings[1:])
        if not isinstance(new, tuple | list) or len(new) != 1 + len(state):
            raise TypeError(
                f"The formula {self.rule.name} must return a tuple of the new parameter and its {len(state)} state "
                "tensor(s). Without state, write `return (p,)`."
            )
        if not isinstance(p, int | float) and any(isinstance(value, int | float) for value in new):
            raise TypeError(f"The formula {self.rule.name} returns a constant. Compute it from p, g or the state.")
        return tuple(new)


SGD = Rule(sgd, rests=True, proportional=True)
SGDM = Rule(sgdm, state=("momentum_buffer",), first_step_only=True)
NESTEROV = Rule(nesterov, state=("momentum_buffer",), first_step_only=True)
ADAGRAD = Rule(adagrad, state=("sum",), rests=True)
ADAM, ADAMW = (Rule(formula, state=("exp_avg", "exp_avg_sq")) for formula in (adam, adamw))
AMSGRAD, AMSGRADW = (Rule(formula, state=(*ADAM.state, "max_exp_avg_sq")) for formula in (amsgrad, amsgradw))
RUNNING_MEAN = Rule(running_mean)
