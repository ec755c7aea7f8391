"""Which back end takes which of a group's parameters.

Deciding that takes longer than a small step, so the answer is kept, and each step only confirms that the live
tensors still have the types, layouts and addresses that it was made for.
"""

from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from torchgd.backends import eager
from torchgd.backends.memory import any_emptied, is_freed, is_plain, overlapping, same_dense_layout
from torchgd.backends.operands import Operands
from torchgd.backends.selection import compiled_back_end
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update
from torchgd.optim.settings import Group
from torchgd.optim.state import COUNTER, OptimizerState, state_names


def counter_device(p: Tensor, group: Group) -> torch.device:
    """As in torch, a step count stays on the host unless a compiled kernel reads it, or a CUDA graph is to."""
    if p.is_cpu:
        return torch.device("cpu")
    if group.get("capturable") or (is_plain(p) and _step_back_end(p, group["fused"])):
        return p.device
    return torch.device("cpu")


def _step_back_end(p: Tensor, fused: bool | None) -> ModuleType | None:
    """The module whose `Step` takes this parameter, if any."""
    module = compiled_back_end("step", p.device, fused)
    return module if module and module.supports(p.dtype) else None


class _BucketKey(NamedTuple):
    """What the parameters of one bucket have in common.

    Attributes:
        back_end: None for the eager one.
        t: 1 at a parameter's first step, and 2 after. A rule without a count of steps asks no more than that.
        alone: the position of a parameter that must have a bucket to itself.
    """

    back_end: ModuleType | None
    t: int
    device: torch.device
    dtype: torch.dtype
    alone: int | None


class _Bucket:
    """Parameters that one call updates.

    Their tensors go in one list, a kind at a time: parameters, each state, counters, products and gradients.
    """

    def __init__(
        self,
        plan: "StepPlan",
        key: _BucketKey,
        positions: list[int],
        params: list[Tensor],
        grads: list[Any],
        state: OptimizerState,
    ) -> None:
        self._update = plan.update
        self._differentiable = plan.differentiable
        self._t = key.t
        self._positions = None if len(positions) == len(params) else positions
        self._state_names = state_names(plan.update.rule, key.dtype)
        self._names = list(self._state_names)
        if plan.counts_steps:
            self._names.append(COUNTER)
        if plan.update.rule.product:
            self._names.append(plan.update.rule.product)
        self._count = len(positions)
        self._written_count = self._count * (1 + len(self._names))

        tensors = self.gather(params, grads, state)
        operands = self._operands(tensors)
        self._step = key.back_end.Step(plan.update, operands) if key.back_end else None
        self.counts_on_host = key.device.type == "cuda" and plan.counts_steps and operands.counters[0].is_cpu
        # The eager back end takes any gradient, and tensors without an address.
        written = tensors[: self._written_count]
        guarded = tensors if self._step else written
        # TensorGuards ends the process on a tensor without strides, so a plan for one serves a single step.
        strided = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in guarded)
        self._guard = TensorGuards(*guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None) if strided else None
        self._addresses = list(map(Tensor.data_ptr, written)) if all(map(is_plain, written)) else None

    def gather(self, params: list[Tensor], grads: list[Any], state: OptimizerState) -> list[Any]:
        if self._positions:
            params = [params[i] for i in self._positions]
            grads = [grads[i] for i in self._positions]
        if not self._names:
            return params + grads
        states = [state[p] for p in params]
        return params + [own.get(name) for name in self._names for own in states] + grads

    def confirm(self, tensors: list[Tensor]) -> list[int] | None:
        """The gradients' addresses, where the back end takes those; None if the tensors are not as planned."""
        if not self._guard:
            return None
        written = tensors[: self._written_count]
        grads = tensors[self._written_count :]
        if self._step:
            fits = self._guard.check(*tensors)
        else:
            fits = all(g is not None for g in grads) and self._guard.check(*written) and not any(map(is_freed, tensors))
        if not fits:
            return None
        if self._addresses and self._addresses != list(map(Tensor.data_ptr, written)):
            return None
        addresses = self.gradient_addresses(tensors)
        if addresses and any_emptied(grads, addresses):
            return None
        return addresses

    def gradient_addresses(self, tensors: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors[self._written_count :])) if self._step else []

    def _operands(self, tensors: list[Tensor]) -> Operands:
        params, *rest, grads = (tensors[i : i + self._count] for i in range(0, len(tensors), self._count))
        by_name: dict[str | None, list[Tensor]] = dict(zip(self._names, rest, strict=True))
        state = [by_name[name] for name in self._state_names]
        products = by_name.get(self._update.rule.product, [])
        return Operands(params, grads, state, by_name.get(COUNTER, []), self._t, products)

    def run(self, tensors: list[Tensor], addresses: list[int], settings: Sequence[Number]) -> None:
        if self._step:
            self._step(addresses, settings)
            # Autograd cannot see a write through an address.
            torch._C._increment_version(tensors[: self._count * (1 + len(self._state_names))])
        else:
            with torch.set_grad_enabled(self._differentiable):
                eager.step(self._update, self._operands(tensors), settings)


class StepPlan:
    """One group's parameters, sorted into buckets.

    Args:
        grads: one for each of the group's parameters; None leaves it out.
        fresh: for each parameter, whether its state was made for this step.
    """

    def __init__(
        self,
        update: Update,
        group: Group,
        grads: list[Any],
        state: OptimizerState,
        fresh: list[bool],
        counts_steps: bool,
        differentiable: bool,
    ) -> None:
        self.update = update
        self.counts_steps = counts_steps
        self.differentiable = differentiable
        params = group["params"]
        self._fused = group["fused"]
        self._size = len(params)
        self._without_gradient = [i for i, grad in enumerate(grads) if grad is None]
        written = {
            i: [p, *(state[p][name] for name in state_names(update.rule, p.dtype))]
            for i, p in enumerate(params)
            if grads[i] is not None
        }
        # Tensors that share memory, or might, are updated one after another, as torch's plain loop would.
        alone = {i for i, tensors in written.items() if not all(map(is_plain, tensors))}
        alone |= overlapping({i: tensors for i, tensors in written.items() if i not in alone})

        # Autograd and make_fx record operators, and compiled code runs none.
        recorded = differentiable or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        buckets = defaultdict(list)
        for i, tensors in written.items():
            p, g = params[i], grads[i]
            can_be_compiled = not recorded and i not in alone and is_plain(g) and same_dense_layout([*tensors, g])
            gradient_matches = g.dtype == p.dtype and g.device == p.device
            key = _BucketKey(
                back_end=_step_back_end(p, self._fused) if can_be_compiled and gradient_matches else None,
                t=1 if fresh[i] else 2,
                device=p.device,
                dtype=p.dtype,
                alone=i if i in alone else None,
            )
            buckets[key].append(i)
        self._buckets = [_Bucket(self, key, positions, params, grads, state) for key, positions in buckets.items()]
        self._counts_on_host = any(bucket.counts_on_host for bucket in self._buckets)

    def step(
        self, update: Update, group: Group, grads: list[Any], state: OptimizerState, settings: Sequence[Number]
    ) -> bool:
        """Take the step if the plan still holds, and say whether it did."""
        if update != self.update or len(grads) != self._size or group["fused"] != self._fused:
            return False
        if self._without_gradient and any(grads[i] is not None for i in self._without_gradient):
            return False
        if self._counts_on_host and torch.cuda.is_current_stream_capturing():
            return False
        gathered = []
        for bucket in self._buckets:
            tensors = bucket.gather(group["params"], grads, state)
            addresses = bucket.confirm(tensors)
            if addresses is None:
                return False
            gathered.append((bucket, tensors, addresses))
        for bucket, tensors, addresses in gathered:
            bucket.run(tensors, addresses, settings)
        return True

    def run(self, group: Group, grads: list[Any], state: OptimizerState, settings: Sequence[Number]) -> None:
        """Take the step that the plan was just made for."""
        if self._counts_on_host and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "Attempting CUDA graph capture of step(), but the count of steps is on the host, where a replay would "
                "not advance it. Set capturable=True in the optimizer, or in its parameter groups."
            )
        for bucket in self._buckets:
            tensors = bucket.gather(group["params"], grads, state)
            bucket.run(tensors, bucket.gradient_addresses(tensors), settings)
