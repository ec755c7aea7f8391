"""RMSprop: a running mean of the squared gradient gives each element a rate of its own."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_non_negative


class RMSprop(RuleOptimizer):
    """RMSprop, in place of `torch.optim.RMSprop`.

    v = αv + (1 − α)g², p −= lr·g/(√v + eps)

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        alpha: α, the share of v that each step keeps.
        eps: keeps the divisor above zero.
        weight_decay: adds weight_decay·p to g.
        momentum: μ. Then b = μb + g/(√v + eps), and p −= lr·b.
        centered: divide by the gradient's standard deviation, √(v − m²), where m is its running mean.
        capturable, foreach, maximize, differentiable, fused: as for `Adam`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = RMSprop([p])
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9000])
    """

    counts_steps = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
    ) -> None:
        require_non_negative({"epsilon value": eps, "momentum value": momentum, "alpha value": alpha})
        settings = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        variant = {"centered": centered, "capturable": capturable}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, settings | variant | options)

    def rule(self, group: Group) -> rules.Rule:
        if group["momentum"] > 0:
            return rules.CENTERED_RMSPROP_MOMENTUM if group["centered"] else rules.RMSPROP_MOMENTUM
        return rules.CENTERED_RMSPROP if group["centered"] else rules.RMSPROP
