"""RAdam: Adam with a warm-up of its own, for the steps in which v rests on few gradients."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.formulas.operations import Number
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_betas, require_non_negative, with_betas


class RAdam(RuleOptimizer):
    """Rectified Adam, in place of `torch.optim.RAdam`.

    With Adam's m and v: p −= lr · m/(1 − β₁ᵗ) · r·√(1 − β₂ᵗ)/(√v + eps), where r rises towards 1 with the step number.
    Until v amounts to a mean of five squares, p −= lr · m/(1 − β₁ᵗ).

    Args:
        params: parameters, named parameters or parameter groups.
        lr, betas, eps, weight_decay, decoupled_weight_decay: as for `Adam`.
        capturable, foreach, maximize, differentiable, fused: as for `Adam`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = RAdam([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> p.data
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        require_non_negative({"epsilon value": eps})
        require_betas(betas)
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        variant = {"decoupled_weight_decay": decoupled_weight_decay, "capturable": capturable}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, settings | variant | options)

    def rule(self, group: Group) -> rules.Rule:
        return rules.RADAMW if group["decoupled_weight_decay"] else rules.RADAM

    def settings(self, group: Group) -> Mapping[str, Number]:
        return with_betas(group)
