"""Adagrad: a rate for each element, which falls as its gradients add up."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.formulas import rules
from torchgd.optim.base import RuleOptimizer
from torchgd.optim.settings import Group, require_non_negative


class Adagrad(RuleOptimizer):
    """Adagrad, in place of `torch.optim.Adagrad`.

    s += g², p −= lr/(1 + (t − 1)·lr_decay) · g/(√s + eps)

    Args:
        params: parameters, named parameters or parameter groups.
        lr: the learning rate.
        lr_decay: how fast the rate falls with the step number t.
        weight_decay: adds weight_decay·p to g.
        initial_accumulator_value: where s starts.
        eps: keeps the divisor above zero.
        foreach, maximize, differentiable, fused: as for `SGD`.

    Example:
        >>> import torch
        >>> p = torch.ones(1, requires_grad=True)
        >>> optimizer = Adagrad([p], lr=0.1)
        >>> p.grad = torch.ones(1)
        >>> optimizer.step()
        >>> optimizer.step()
        >>> p.data
        tensor([0.8293])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        start = initial_accumulator_value
        require_non_negative(
            {"lr_decay value": lr_decay, "initial_accumulator_value value": start, "epsilon value": eps}
        )
        settings = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        options = {"foreach": foreach, "maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**settings, "initial_accumulator_value": start, **options})

    def rule(self, group: Group) -> rules.Rule:
        return rules.ADAGRAD

    def initial_state(self, group: Group) -> float:
        return group["initial_accumulator_value"]

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. Its state exists at once, as in torch, so that it can be shared or saved before any step."""
        super().add_param_group(param_group)
        for p in param_group["params"]:
            if p.layout != torch.strided:
                raise ValueError("Adagrad takes sparse gradients, but no sparse parameters. SGD and SGDM take both.")
            self.prepare_state(p, param_group)
