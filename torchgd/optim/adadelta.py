"""Adadelta: each element's rate is the size of its recent steps over that of its recent gradients."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_non_negative


class Adadelta(RuleOptimizer):
    """Adadelta, in place of `torch.optim.Adadelta`.

    v = ρv + (1 − ρ)g², Δ = g·√((u + eps)/(v + eps)), u = ρu + (1 − ρ)Δ², p −= lr·Δ

    Args:
        params: parameters, named parameters or parameter groups.
        lr: a factor on each step.
        rho: ρ, the share of v and u that each step keeps.
        eps: keeps the divisor above zero, and sets the size of the first steps.
        weight_decay: adds weight_decay·p to g.
        capturable, foreach, maximize, differentiable, fused: as for `Adam`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = Adadelta([p])
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9968])
    """

    counts_steps = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}")
        require_non_negative({"epsilon value": eps})
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, "capturable": capturable, **options})

    def rule(self, group: Group) -> rules.Rule:
        return rules.ADADELTA
