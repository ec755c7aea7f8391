"""What the optimizers share: torch.optim's interface around an update rule."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from torchgd.backends.memory import is_freed
from torchgd.backends.precision import working_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Rule, Update
from torchgd.optim.plan import CARRY, COUNTER, Group, Plan, counter_device, state_names

COMMON = {"weight_decay": 0, "maximize": False, "foreach": None, "differentiable": False, "fused": None}


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )


def require_non_negative(values: dict[str, Number]) -> None:
    """Refuse a negative or NaN setting, in torch.optim's words."""
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"Invalid {name}: {value}")


def _observed_on_demand(step: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper for hooks and the profiler takes longer than a small model's step: enter it only for them."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return outside_graph(self, *args, **kwargs)
        # torch wraps a subclass's own step, which has then run the hooks.
        if (has_step_hooks(self) or torch.autograd.profiler._is_profiler_enabled) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    # The step is compiled already. torch.compile breaks its graph here, as it does around torch's own steps.
    outside_graph = torch._disable_dynamo(wrapper)
    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper


def _sparing_dynamo(method: Callable[..., Any]) -> Any:
    """torch hides these methods from torch.compile by importing it, which takes a second. Do so only if in use."""
    bare = inspect.unwrap(method)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (method if "torch._dynamo" in sys.modules else bare)(*args, **kwargs)

    return wrapper


@dataclass
class _Sealed:
    """Hides a tensor from torch's `load_state_dict`, which would share it, or round it to the parameter's dtype."""

    tensor: Tensor


def _seal(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    state = dict(state_dict["state"])
    for index in ids & state.keys():
        state[index] = {k: _Sealed(v) if isinstance(v, Tensor) else v for k, v in state[index].items()}
    return {**state_dict, "state": state}


class RuleOptimizer(Optimizer):
    """An optimizer that applies a `Rule`. A subclass supplies its arguments and `rule`.

    Args:
        defaults: holds `lr` and the rule's other settings, and any of the keys in `COMMON`.
    """

    # Keep a count of steps in the state even if the rule needs none, as some of torch's optimizers do.
    counts_steps = False

    add_param_group = _sparing_dynamo(Optimizer.add_param_group)
    zero_grad = _sparing_dynamo(Optimizer.zero_grad)
    state_dict = _sparing_dynamo(Optimizer.state_dict)

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = COMMON | defaults
        if isinstance(defaults["lr"], Tensor) and defaults["lr"].numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        require_non_negative({"learning rate": defaults["lr"], "weight_decay value": defaults["weight_decay"]})
        if defaults["fused"] and defaults["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if defaults["fused"] and defaults["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        self._plans: dict[int, Plan] = {}
        super().__init__(params, defaults)

    def rule(self, group: Group) -> Rule:
        """The rule that the group's settings select."""
        raise NotImplementedError

    def initial_state(self, group: Group) -> float:
        """The value that the rule's state tensors start from."""
        return 0.0

    def settings(self, group: Group) -> Mapping[str, Number]:
        """The rule's settings, under the names of its arguments."""
        return group

    def update(self, group: Group) -> tuple[Update, list[Number]]:
        """The group's update and its settings as they stand."""
        rule, decay, settings = self.rule(group), group["weight_decay"], self.settings(group)
        update = Update(rule, group["maximize"], not rule.takes_decay and (isinstance(decay, Tensor) or decay != 0))
        try:
            return update, [decay, *[settings[name] for name in rule.settings]]
        except KeyError as name:
            raise TypeError(
                f"The formula {rule.name} takes {name}, which is not among the optimizer's settings."
            ) from None

    def keeps_count(self, rule: Rule) -> bool:
        """Whether each parameter's state has a count of its steps."""
        return self.counts_steps or rule.counts_steps

    def prepare_state(self, p: Tensor, group: Group) -> bool:
        """Create the parameter's missing state, and bring the rest to its device and dtype. Says if any was new."""
        rule, dtype, fresh = self.rule(group), working_dtype(p.dtype), False
        names, counts_steps = state_names(rule, p.dtype), self.keeps_count(rule)
        if not (names or counts_steps):
            return False
        state = self.state[p]
        if counts_steps:
            state[COUNTER] = torch.as_tensor(
                state.get(COUNTER, 0), dtype=torch.float32, device=counter_device(p, group)
            )
        if CARRY not in names:
            state.pop(CARRY, None)
        for name in names:
            if state.get(name) is None:
                value = 0.0 if name == CARRY else self.initial_state(group)
                state[name] = torch.zeros_like(p, dtype=dtype)
                if value:
                    state[name].fill_(complex(value, value) if p.is_complex() else value)
                fresh |= name != CARRY
            elif state[name].shape != p.shape:
                raise ValueError(
                    f"The optimizer's {name} has shape {tuple(state[name].shape)}, but its parameter has "
                    f"{tuple(p.shape)}. Was the state saved for another model?"
                )
            else:
                tensor = state[name].to_dense() if p.layout == torch.strided != state[name].layout else state[name]
                state[name] = tensor.to(p.device, dtype)
        return fresh

    def _require_memory(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            tensors = {} if g is None else {"data": p, "gradient": g, **self.state.get(p, {})}
            for name, tensor in tensors.items():
                if is_freed(tensor):
                    raise RuntimeError(
                        f"The {name} of parameter {i} in its group has no memory: its storage "
                        f"was resized to {tensor.untyped_storage().nbytes()} bytes. Restore it before the step."
                    )

    @_observed_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A closure is called first, and its loss returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for index, group in enumerate(self.param_groups):
            params = group["params"]
            grads = [p.grad for p in params]
            update, settings = self.update(group)
            plan = self._plans.get(index)
            if plan is None or not plan.step(update, group, grads, self.state, settings):
                self._require_memory(params, grads)
                fresh = [g is not None and self.prepare_state(p, group) for p, g in zip(params, grads, strict=True)]
                counts_steps, differentiable = self.keeps_count(update.rule), self.defaults["differentiable"]
                plan = Plan(update, group, grads, self.state, fresh, counts_steps, differentiable)
                plan.run(group, grads, self.state, settings)
                if not any(fresh):
                    self._plans[index] = plan
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of the state that this class, or its twin in torch.optim, saved."""
        with self.register_load_state_dict_pre_hook(_seal):
            _sparing_dynamo(Optimizer.load_state_dict)(self, state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}
        for group in self.param_groups:
            for name, value in COMMON.items():
                group.setdefault(name, value)  # torch's older versions did not save them all
            for p in group["params"]:
                own = self.state.get(p, {})
                for name, value in own.items():
                    if isinstance(value, _Sealed):
                        own[name] = _copy_for(p, name, value.tensor)

    def share_memory(self) -> None:
        """Move the state into shared memory, for training from several processes at once."""
        for state in self.state.values():
            for name, tensor in state.items():
                if isinstance(tensor, Tensor) and name != COUNTER:
                    tensor.share_memory_()


def _copy_for(p: Tensor, name: str, tensor: Tensor) -> Tensor:
    if name == COUNTER:
        return tensor.clone()
    if tensor.shape != p.shape or tensor.layout != torch.strided:
        return tensor.to(p.device, copy=True)
    return torch.empty_like(p, dtype=working_dtype(p.dtype)).copy_(tensor)
