"""Our optimizers with a weight decay for each element, which they keep as one more tensor of state."""

from typing import Any

from torch import Tensor

from torchgd.formulas import rules
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Rule, adagrad, sgd, sgdm
from torchgd.optim import SGD, Adagrad, RuleOptimizer


def _sgd(p: Number, g: Number, decay: Number, lr: Number) -> tuple[Number, ...]:
    return sgd(p, g + decay * p, lr) + (decay,)  # noqa: RUF005


def _sgdm(
    p: Number, g: Number, v: Number, decay: Number, t: Number, lr: Number, momentum: Number, dampening: Number
) -> tuple[Number, ...]:
    return sgdm(p, g + decay * p, v, t, lr, momentum, dampening) + (decay,)  # noqa: RUF005


def _adagrad(
    p: Number, g: Number, s: Number, decay: Number, t: Number, lr: Number, lr_decay: Number, eps: Number
) -> tuple[Number, ...]:
    return adagrad(p, g + decay * p, s, t, lr, lr_decay, eps) + (decay,)  # noqa: RUF005


_DECAYED = {
    rule: Rule(formula, state=(*rule.state, "decay"))
    for rule, formula in ((rules.SGD, _sgd), (rules.SGDM, _sgdm), (rules.ADAGRAD, _adagrad))
}


class _Decayed:
    def rule(self, group: dict[str, Any]) -> Rule:
        rule = super().rule(group)  # type: ignore[misc]
        return _DECAYED[rule] if group.get("decayed") else rule


class _SGD(_Decayed, SGD):
    pass


class _Adagrad(_Decayed, Adagrad):
    pass


def new_optimizer(method: str, weight: Tensor, bias: Tensor, initial_sum: float) -> RuleOptimizer:
    groups = [{"params": [weight]}, {"params": [bias]}]
    if method == "adagrad":
        return _Adagrad(groups, initial_accumulator_value=initial_sum)
    return _SGD(groups, momentum=0.9 * (method == "sgdm"))


def set_decay(optimizer: RuleOptimizer, decays: Tensor) -> None:
    """Give each column of the weight its decay. Without any, steps on sparse rows skip the other features."""
    group = optimizer.param_groups[0]
    (weight,), group["decayed"] = group["params"], bool(decays.any())
    if group["decayed"]:
        optimizer.state[weight]["decay"] = decays.to(weight).expand_as(weight).contiguous()
