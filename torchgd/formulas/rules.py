"""Update rules. Each maps a parameter p, its gradient g and its state to the new parameter and state.

After the state come the step number t (from 1), if the rule needs it, and then the settings, under the names that
they have in a parameter group. Weight decay is added to g beforehand, unless the rule takes `weight_decay` itself.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from torchgd.formulas.fingerprints import fingerprint
from torchgd.formulas.operations import Number, evaluate, is_built_in, maximum, power, sqrt, where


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


def moving_average(average: Number, x: Number, beta: Number) -> Number:
    """β·average + (1 − β)·x"""
    return beta * average + (1 - beta) * x


def moments(m: Number, v: Number, g: Number, beta1: Number, beta2: Number) -> tuple[Number, Number]:
    """m = β₁m + (1 − β₁)g, v = β₂v + (1 − β₂)g²"""
    return moving_average(m, g, beta1), moving_average(v, g * g, beta2)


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
    peak = maximum(peak, v)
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


def rmsprop(p: Number, g: Number, v: Number, lr: Number, alpha: Number, eps: Number) -> tuple[Number, Number]:
    """v = αv + (1 − α)g², p −= lr·g/(√v + eps) (Tieleman and Hinton)"""
    v = moving_average(v, g * g, alpha)
    return p - lr * (g / (sqrt(v) + eps)), v


def rmsprop_momentum(
    p: Number, g: Number, v: Number, b: Number, lr: Number, alpha: Number, eps: Number, momentum: Number
) -> tuple[Number, Number, Number]:
    """b = μb + g/(√v + eps), p −= lr·b"""
    v = moving_average(v, g * g, alpha)
    b = momentum * b + g / (sqrt(v) + eps)
    return p - lr * b, v, b


def centered_rmsprop(
    p: Number, g: Number, v: Number, m: Number, lr: Number, alpha: Number, eps: Number
) -> tuple[Number, Number, Number]:
    """RMSprop with the gradient's variance, v − m², in place of v (Graves)"""
    m, v = moments(m, v, g, alpha, alpha)
    return p - lr * (g / (sqrt(v - m * m) + eps)), v, m


def centered_rmsprop_momentum(
    p: Number, g: Number, v: Number, b: Number, m: Number, lr: Number, alpha: Number, eps: Number, momentum: Number
) -> tuple[Number, Number, Number, Number]:
    """b = μb + g/(√(v − m²) + eps), p −= lr·b"""
    m, v = moments(m, v, g, alpha, alpha)
    b = momentum * b + g / (sqrt(v - m * m) + eps)
    return p - lr * b, v, b, m


def adadelta(
    p: Number, g: Number, v: Number, u: Number, lr: Number, rho: Number, eps: Number
) -> tuple[Number, Number, Number]:
    """v = ρv + (1 − ρ)g², Δ = g·√((u + eps)/(v + eps)), u = ρu + (1 − ρ)Δ², p −= lr·Δ (Zeiler)"""
    v = moving_average(v, g * g, rho)
    delta = g * sqrt((u + eps) / (v + eps))
    return p - lr * delta, v, moving_average(u, delta * delta, rho)


def adamax(
    p: Number, g: Number, m: Number, u: Number, t: Number, lr: Number, beta1: Number, beta2: Number, eps: Number
) -> tuple[Number, Number, Number]:
    """Adam's m, u = max(β₂u, |g| + eps), p −= lr/(1 − β₁ᵗ) · m/u (Kingma and Ba)"""
    m = moving_average(m, g, beta1)
    u = maximum(beta2 * u, abs(g) + eps)
    return p - lr / (1 - power(beta1, t)) * (m / u), m, u


def nadam_momentum(t: Number, beta1: Number, momentum_decay: Number) -> Number:
    """μₜ = β₁(1 − ½·0.96^(t·momentum_decay))"""
    return beta1 * (1 - 0.5 * power(0.96, t * momentum_decay))


def nadam(
    p: Number,
    g: Number,
    m: Number,
    v: Number,
    t: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    momentum_decay: Number,
    mu_product: Number,
) -> tuple[Number, Number, Number]:
    """Adam with Nesterov's momentum (Dozat), where Π = μ₁⋯μₜ:

    p −= lr · (μₜ₊₁m/(1 − Πμₜ₊₁) + (1 − μₜ)g/(1 − Π)) / (√(v/(1 − β₂ᵗ)) + eps)
    """
    m, v = moments(m, v, g, beta1, beta2)
    mu = nadam_momentum(t, beta1, momentum_decay)
    next_mu = nadam_momentum(t + 1, beta1, momentum_decay)
    direction = next_mu / (1 - mu_product * next_mu) * m + (1 - mu) / (1 - mu_product) * g
    correction = sqrt(1 - power(beta2, t))
    return p - lr * correction * (direction / (sqrt(v) + eps * correction)), m, v


def nadamw(
    p: Number,
    g: Number,
    m: Number,
    v: Number,
    t: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    eps: Number,
    momentum_decay: Number,
    weight_decay: Number,
    mu_product: Number,
) -> tuple[Number, Number, Number]:
    """p ×= 1 − lr·weight_decay, then NAdam"""
    return nadam(p * (1 - lr * weight_decay), g, m, v, t, lr, beta1, beta2, eps, momentum_decay, mu_product)


def rectification(rho: Number, rho_limit: Number) -> Number:
    """r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ)). It is used only above 5, and kept finite below."""
    rho = maximum(rho, 5)
    rho_limit = maximum(rho_limit, 5)
    return sqrt((rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho))


def radam(
    p: Number, g: Number, m: Number, v: Number, t: Number, lr: Number, beta1: Number, beta2: Number, eps: Number
) -> tuple[Number, Number, Number]:
    """Rectified Adam (Liu et al.), where v amounts to a mean of ρ squares:

    p −= lr · m/(1 − β₁ᵗ) · r·√(1 − β₂ᵗ)/(√v + eps) once ρ > 5, and until then p −= lr · m/(1 − β₁ᵗ)
    """
    m, v = moments(m, v, g, beta1, beta2)
    beta2_power = power(beta2, t)
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * t * beta2_power / (1 - beta2_power)
    adapted = rectification(rho, rho_limit) * sqrt(1 - beta2_power) * (m / (sqrt(v) + eps))
    return p - lr / (1 - power(beta1, t)) * where(rho > 5, adapted, m), m, v


def radamw(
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
    """p ×= 1 − lr·weight_decay, then RAdam"""
    return radam(p * (1 - lr * weight_decay), g, m, v, t, lr, beta1, beta2, eps)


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
        factor: a formula of t and some of the settings, as NAdam has. The rule's last argument is then its product
            over the steps from 1 to t, which the state keeps as one float32 number under that argument's name.

    Attributes:
        settings: the names of the formula's arguments after the state and t.
        product: the last of those if the rule has a factor, and otherwise None.
    """

    factor: Callable[..., Number] | None = None
    product: str | None = None

    def __init__(
        self,
        formula: Callable[..., tuple[Number, ...]],
        state: tuple[str, ...] = (),
        rests: bool = False,
        proportional: bool = False,
        first_step_only: bool = False,
        factor: Callable[..., Number] | None = None,
    ) -> None:
        self.formula = formula
        self.state = state
        self.rests = rests
        self.proportional = proportional
        self.factor = factor
        self.name = getattr(formula, "__name__", repr(formula))
        scalars = tuple(inspect.signature(formula).parameters)[2 + len(state) :]
        self.takes_t = scalars[:1] == ("t",)
        self.settings = scalars[1:] if self.takes_t else scalars
        self.counts_steps = self.takes_t and not first_step_only
        self.takes_decay = "weight_decay" in self.settings
        self.product = self.settings[-1] if factor else None
        self.factor_settings = tuple(inspect.signature(factor).parameters)[1:] if factor else ()
        if "t" in self.settings:
            raise TypeError(
                f"The formula {self.name} must take t right after p, g and its {len(state)} state tensor(s)."
            )
        if factor and not self.counts_steps:
            raise TypeError(f"The formula {self.name} must take t, since its factor does.")

    @cached_property
    def _is_built_in(self) -> bool:
        return is_built_in(self.formula) and (self.factor is None or is_built_in(self.factor))

    def fingerprint(self) -> tuple[Hashable, ...]:
        """What its formulas compute as they stand now: see `fingerprints`."""
        if self._is_built_in:
            return ()
        of_factor = fingerprint(self.factor, 1 + len(self.factor_settings)) if self.factor else ()
        scalars = len(self.settings) + int(self.takes_t)
        return fingerprint(self.formula, 2 + len(self.state) + scalars) + of_factor


class Update(NamedTuple):
    """A rule with all that decides which operations run. Back ends compile one kernel for each."""

    rule: Rule
    maximize: bool = False
    decay: bool = False
    fingerprint: tuple[Hashable, ...] = ()

    @property
    def rests(self) -> bool:
        """Whether elements with a zero gradient may be skipped."""
        return self.rule.rests and not self.decay

    def factor(self, t: Number, settings: Sequence[Number]) -> Number:
        """What step t multiplies the rule's product by. `settings` is as for `apply`."""
        assert self.rule.factor
        own = [settings[1 + self.rule.settings.index(name)] for name in self.rule.factor_settings]
        return evaluate(self.rule.factor, t, *own)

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
ADAM = Rule(adam, state=("exp_avg", "exp_avg_sq"))
ADAMW = Rule(adamw, state=ADAM.state)
AMSGRAD = Rule(amsgrad, state=(*ADAM.state, "max_exp_avg_sq"))
AMSGRADW = Rule(amsgradw, state=AMSGRAD.state)
RMSPROP = Rule(rmsprop, state=("square_avg",))
RMSPROP_MOMENTUM = Rule(rmsprop_momentum, state=("square_avg", "momentum_buffer"))
CENTERED_RMSPROP = Rule(centered_rmsprop, state=("square_avg", "grad_avg"))
CENTERED_RMSPROP_MOMENTUM = Rule(centered_rmsprop_momentum, state=("square_avg", "momentum_buffer", "grad_avg"))
ADADELTA = Rule(adadelta, state=("square_avg", "acc_delta"))
ADAMAX = Rule(adamax, state=("exp_avg", "exp_inf"))
NADAM = Rule(nadam, state=ADAM.state, factor=nadam_momentum)
NADAMW = Rule(nadamw, state=ADAM.state, factor=nadam_momentum)
RADAM = Rule(radam, state=ADAM.state)
RADAMW = Rule(radamw, state=ADAM.state)
RUNNING_MEAN = Rule(running_mean)
