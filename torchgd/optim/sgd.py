"""Stochastic gradient descent, without and with momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_non_negative


class SGD(RuleOptimizer):
    """Stochastic gradient descent, in place of `torch.optim.SGD`.

    p −= lr·g, or with momentum: v = μv + (1 − dampening)·g, p −= lr·v

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        momentum: μ. At a parameter's first step v = g.
        dampening: the share of each later gradient that v leaves out.
        weight_decay: adds weight_decay·p to g.
        nesterov: step along g + μv instead of v.
        maximize: climb instead.
        foreach: accepted, and without effect.
        differentiable: let autograd record the step.
        fused: False selects plain torch operations, and True the compiled kernels wherever they apply.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = SGD([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        require_non_negative({"momentum value": momentum})
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        options = {"maximize": maximize, "foreach": foreach, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, "nesterov": nesterov, **options})

    def rule(self, group: Group) -> rules.Rule:
        if group["momentum"] == 0:
            return rules.SGD
        return rules.NESTEROV if group["nesterov"] else rules.SGDM


class SGDM(SGD):
    """`SGD` with a momentum of 0.9 unless another is given.

    v = μv + g, p −= lr·v

    Args:
        params, lr, momentum: as for `SGD`, and so are the rest.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = SGDM([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> optimizer.step()
        >>> p.data
        tensor([0.7100])
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, momentum: float = 0.9, *args: Any, **options: Any
    ) -> None:
        super().__init__(params, lr, momentum, *args, **options)
