"""Adam and AdamW: running means of the gradient and of its square give each element a rate of its own."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.formulas.operations import Number
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_betas, require_non_negative, with_betas


class Adam(RuleOptimizer):
    """Adam, in place of `torch.optim.Adam`.

    m = β₁m + (1 − β₁)g, v = β₂v + (1 − β₂)g², p −= lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + eps)

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        betas: β₁ and β₂, the shares of m and v that each step keeps.
        eps: keeps the divisor above zero.
        weight_decay: adds weight_decay·p to g.
        amsgrad: divide by the largest v so far.
        capturable: keep the step count on the parameter's device, so that a CUDA graph can advance it.
        decoupled_weight_decay: decay as `AdamW` does.
        foreach, maximize, differentiable, fused: as for `SGD`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = Adam([p], lr=0.1)
        >>> p.grad = torch.full((1,), 500.0)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        require_non_negative({"epsilon value": eps})
        require_betas(betas)
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        variant = {"amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay, "capturable": capturable}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, settings | variant | options)

    def rule(self, group: Group) -> rules.Rule:
        if group["decoupled_weight_decay"]:
            return rules.AMSGRADW if group["amsgrad"] else rules.ADAMW
        return rules.AMSGRAD if group["amsgrad"] else rules.ADAM

    def settings(self, group: Group) -> Mapping[str, Number]:
        return with_betas(group)


class AdamW(Adam):
    """`Adam` with decoupled weight decay, in place of `torch.optim.AdamW`.

    p ×= 1 − lr·weight_decay, and then Adam's step with g as it is

    Args:
        params, lr, betas, eps, weight_decay: as for `Adam`, and so are the rest.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = AdamW([p], lr=0.1, weight_decay=0.5)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.8500])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        options = {"maximize": maximize, "capturable": capturable, "differentiable": differentiable}
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            fused=fused,
            **options,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: Group) -> None:
        """As in torch, the decay stays decoupled whichever optimizer saved the state."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
