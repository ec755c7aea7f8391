"""A parameter's state: its keys, and how its tensors are loaded and follow the parameter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from torchgd.backends.precision import needs_carry, working_dtype
from torchgd.formulas.rules import Rule

COUNTER = "step"
CARRY = "carry"  # see `backends.precision`
OptimizerState: TypeAlias = Mapping[Tensor, dict[str, Any]]


def state_names(rule: Rule, dtype: torch.dtype) -> tuple[str, ...]:
    """The keys of the state tensors that have their parameter's shape."""
    return (*rule.state, CARRY) if needs_carry(dtype) else rule.state


@dataclass
class HiddenTensor:
    """Hides a tensor from torch's `load_state_dict`, which would share it, or round it to the parameter's dtype."""

    tensor: Tensor


def hide_tensors(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    """A hook for `load_state_dict`."""
    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    state = dict(state_dict["state"])
    for index in ids & state.keys():
        state[index] = {k: HiddenTensor(v) if isinstance(v, Tensor) else v for k, v in state[index].items()}
    return {**state_dict, "state": state}


def moved_to(p: Tensor, name: str, tensor: Tensor) -> Tensor:
    """A state tensor in the layout, on the device and of the type that its parameter needs."""
    if tensor.shape != p.shape:
        raise ValueError(
            f"The optimizer's {name} has shape {tuple(tensor.shape)}, but its parameter has {tuple(p.shape)}. Was the "
            "state saved for another model?"
        )
    if p.layout == torch.strided and tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return tensor.to(p.device, working_dtype(p.dtype))


def copy_for(p: Tensor, tensor: Tensor) -> Tensor:
    """A copy of a loaded tensor. Where it can, it takes the parameter's strides, which the compiled step needs."""
    if tensor.shape != p.shape or tensor.layout != torch.strided:
        return tensor.to(p.device, copy=True)
    return torch.empty_like(p, dtype=working_dtype(p.dtype)).copy_(tensor)
