"""Adamax: Adam with the largest recent gradient in place of the root mean square."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.formulas.operations import Number
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_betas, require_non_negative, with_betas


class Adamax(RuleOptimizer):
    """Adamax, in place of `torch.optim.Adamax`.

    m = β₁m + (1 − β₁)g, u = max(β₂u, |g| + eps), p −= lr/(1 − β₁ᵗ) · m/u

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        betas: β₁ and β₂, the shares of m and u that each step keeps.
        eps: keeps the divisor above zero.
        weight_decay: adds weight_decay·p to g.
        capturable, foreach, maximize, differentiable, fused: as for `Adam`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = Adamax([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        require_non_negative({"epsilon value": eps})
        require_betas(betas)
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, "capturable": capturable, **options})

    def rule(self, group: Group) -> rules.Rule:
        return rules.ADAMAX

    def settings(self, group: Group) -> Mapping[str, Number]:
        return with_betas(group)
