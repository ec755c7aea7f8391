"""NAdam: Adam with Nesterov's momentum, which steps along the mean gradient as it will be one step later."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.formulas.operations import Number
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_betas, require_non_negative, with_betas


class NAdam(RuleOptimizer):
    """NAdam, in place of `torch.optim.NAdam`.

    With Adam's m and v, μₜ = β₁(1 − ½·0.96^(t·momentum_decay)) and Π = μ₁⋯μₜ:
    p −= lr · (μₜ₊₁m/(1 − Πμₜ₊₁) + (1 − μₜ)g/(1 − Π)) / (√(v/(1 − β₂ᵗ)) + eps)

    Args:
        params: parameters, named parameters or parameter groups.
        lr, betas, eps, weight_decay, decoupled_weight_decay: as for `Adam`.
        momentum_decay: how fast μ rises from β₁/2 to β₁.
        capturable, foreach, maximize, differentiable, fused: as for `Adam`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = NAdam([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.8944])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        require_non_negative({"epsilon value": eps, "momentum_decay value": momentum_decay})
        require_betas(betas)
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        settings["momentum_decay"] = momentum_decay
        variant = {"decoupled_weight_decay": decoupled_weight_decay, "capturable": capturable}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, settings | variant | options)

    def rule(self, group: Group) -> rules.Rule:
        return rules.NADAMW if group["decoupled_weight_decay"] else rules.NADAM

    def settings(self, group: Group) -> Mapping[str, Number]:
        return with_betas(group)
