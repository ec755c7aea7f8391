"""What the optimizers share: torch.optim's interface around an update rule."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from torchgd.backends.memory import is_freed
from torchgd.backends.precision import working_dtype
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Rule, Update
from torchgd.optim.plan import StepPlan, counter_device
from torchgd.optim.settings import Group, declared_arguments, declared_defaults, names_read, require_non_negative
from torchgd.optim.state import CARRY, COUNTER, HiddenTensor, copy_for, hide_tensors, moved_to, state_names

COMMON = {"weight_decay": 0, "maximize": False, "foreach": None, "differentiable": False, "fused": None}


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )


def _with_hooks_if_any(step: Callable[..., Any]) -> Callable[..., Any]:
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


def _without_importing_dynamo(method: Callable[..., Any]) -> Any:
    """torch hides these methods from torch.compile by importing it, which takes a second. Do so only if in use."""
    bare = inspect.unwrap(method)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (method if "torch._dynamo" in sys.modules else bare)(*args, **kwargs)

    return wrapper


class RuleOptimizer(Optimizer):
    """An optimizer that applies a `Rule`. A subclass supplies its arguments and `rule`.

    Args:
        defaults: holds `lr` and the rule's other settings, and any of the keys in `COMMON`.
    """

    # Keep a count of steps in the state even if the rule needs none, as some of torch's optimizers do.
    counts_steps = False

    add_param_group = _without_importing_dynamo(Optimizer.add_param_group)
    zero_grad = _without_importing_dynamo(Optimizer.zero_grad)
    state_dict = _without_importing_dynamo(Optimizer.state_dict)

    _keywords: frozenset[str]  # the names that the constructor was called with

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        optimizer = super().__new__(cls)
        optimizer._keywords = frozenset(keywords)
        return optimizer

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = COMMON | defaults
        if isinstance(defaults["lr"], Tensor) and defaults["lr"].numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        require_non_negative({"learning rate": defaults["lr"], "weight_decay value": defaults["weight_decay"]})
        if defaults["fused"] and defaults["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if defaults["fused"] and defaults["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        self._plans: dict[int, StepPlan] = {}
        super().__init__(params, defaults)
        self._refuse_unknown_keywords()

    def _refuse_unknown_keywords(self) -> None:
        """A subclass that passes its `**options` on would otherwise take a misspelt setting, and ignore it."""
        cls: type = type(self)
        unknown = (self._keywords & self.defaults.keys()) - {*COMMON, "capturable", *declared_arguments(cls)}
        for group in self.param_groups:
            if unknown:
                unknown -= set(self.rule(group).settings)
                unknown -= names_read(group, self.rule, self.settings, self.initial_state)
        if unknown:
            raise TypeError(f"{cls.__name__}() got an unexpected keyword argument {min(unknown)!r}")

    def rule(self, group: Group) -> Rule:
        """The rule that the group's settings select."""
        raise NotImplementedError

    def initial_state(self, group: Group) -> float | Mapping[str, float]:
        """The value that the rule's state tensors start from, or values by their keys. Those left out start at 0."""
        return 0.0

    def settings(self, group: Group) -> Mapping[str, Number]:
        """The rule's settings, under the names of its arguments."""
        return group

    def update(self, group: Group) -> tuple[Update, list[Number]]:
        """The group's update, and the values of its weight decay and its rule's settings.

        A running product, such as NAdam's of its momenta, is kept for each parameter. Here 1 holds its place.
        """
        rule = self.rule(group)
        decay = group["weight_decay"]
        adds_decay = not rule.takes_decay and (isinstance(decay, Tensor) or decay != 0)
        update = Update(rule, group["maximize"], adds_decay, rule.fingerprint())
        settings = self.settings(group)
        try:
            return update, [decay, *[1.0 if name == rule.product else settings[name] for name in rule.settings]]
        except KeyError as name:
            raise TypeError(
                f"The formula {rule.name} takes {name}, which is not among the optimizer's settings."
            ) from None

    def keeps_count(self, rule: Rule) -> bool:
        """Whether each parameter's state has a count of its steps."""
        return self.counts_steps or rule.counts_steps

    def advance(
        self, p: Tensor, update: Update, settings: NDArray[np.float64], steps: int
    ) -> tuple[int, NDArray[np.float64]]:
        """Count steps that an epoch's kernel is about to take, in the state of a parameter that `keeps_count`.

        Args:
            settings: as `update` gives them, in a row for each step or one row for them all.

        Returns:
            The number of the first step, and the settings with each step's product in its place.
        """
        state = self.state[p]
        first = int(state[COUNTER]) + 1
        state[COUNTER] += steps
        if name := update.rule.product:
            settings = np.broadcast_to(settings, (steps, settings.shape[1])).copy()
            factors = update.factor(np.arange(first, first + steps, dtype=np.float64), list(settings.T))
            # Rounded to float32 at each step, as the state is, so that it does not matter where a run of steps ends.
            settings[:, -1] = np.cumprod(np.append(float(state[name]), factors).astype(np.float32))[1:]
            state[name].fill_(settings[-1, -1])
        return first, settings

    def _scalar_names(self, group: Group) -> tuple[str, str | None]:
        return COUNTER, self.rule(group).product

    def _new_state(self, p: Tensor, group: Group, name: str) -> Tensor:
        start = 0.0 if name == CARRY else self.initial_state(group)
        if isinstance(start, Mapping):
            if unknown := start.keys() - self.rule(group).state:
                raise ValueError(f"initial_state names {min(unknown)!r}, which is not in the rule's state.")
            start = start.get(name, 0.0)
        tensor = torch.zeros_like(p, dtype=working_dtype(p.dtype))
        if start:
            tensor.fill_(complex(start, start) if p.is_complex() else start)
        return tensor

    def prepare_state(self, p: Tensor, group: Group) -> bool:
        """Create the parameter's missing state, and bring the rest to its device and dtype. Says if any was new."""
        rule = self.rule(group)
        names = state_names(rule, p.dtype)
        if not (names or self.keeps_count(rule)):
            return False
        state = self.state[p]
        scalars = {COUNTER: 0} if self.keeps_count(rule) else {}
        if rule.product:
            scalars[rule.product] = 1
        for name, start in scalars.items():
            state[name] = torch.as_tensor(state.get(name, start), dtype=torch.float32, device=counter_device(p, group))
        if CARRY not in names:
            state.pop(CARRY, None)
        missing = [name for name in names if state.get(name) is None]
        for name in names:
            state[name] = self._new_state(p, group, name) if name in missing else moved_to(p, name, state[name])
        return any(name != CARRY for name in missing)

    def _require_memory(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        for i, (p, g) in enumerate(zip(params, grads, strict=True)):
            if g is None:
                continue
            tensors = {"data": p, "gradient": g, **self.state.get(p, {})}
            for name, tensor in tensors.items():
                if is_freed(tensor):
                    raise RuntimeError(
                        f"The {name} of parameter {i} in its group has no memory: its storage "
                        f"was resized to {tensor.untyped_storage().nbytes()} bytes. Restore it before the step."
                    )

    @_with_hooks_if_any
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
                counts_steps = self.keeps_count(update.rule)
                plan = StepPlan(update, group, grads, self.state, fresh, counts_steps, self.defaults["differentiable"])
                plan.run(group, grads, self.state, settings)
                if not any(fresh):
                    self._plans[index] = plan
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of the state that this class, or its twin in torch.optim, saved."""
        with self.register_load_state_dict_pre_hook(hide_tensors):
            _without_importing_dynamo(Optimizer.load_state_dict)(self, state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}
        # A setting that the state lacks was not in force when it was saved, whatever this optimizer was given.
        settings = COMMON | self.defaults
        defaults = settings | COMMON | declared_defaults(type(self), settings)
        for group in self.param_groups:
            for name, value in defaults.items():
                group.setdefault(name, value)
            for p in group["params"]:
                self._copy_loaded_tensors(p, group)

    def _copy_loaded_tensors(self, p: Tensor, group: Group) -> None:
        """Replace each tensor that `load_state_dict` hid from torch with a copy that suits the parameter."""
        state = self.state.get(p, {})
        for name, value in state.items():
            if isinstance(value, HiddenTensor):
                is_scalar = name in self._scalar_names(group)
                state[name] = value.tensor.clone() if is_scalar else copy_for(p, value.tensor)

    def share_memory(self) -> None:
        """Move the state into shared memory, for training from several processes at once."""
        for group in self.param_groups:
            for p in group["params"]:
                for name, tensor in self.state.get(p, {}).items():
                    if isinstance(tensor, Tensor) and name not in self._scalar_names(group):
                        tensor.share_memory_()
