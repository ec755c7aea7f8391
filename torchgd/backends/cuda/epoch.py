"""Many training steps of a linear model in one launch.

Each program trains one output, with its weights and state in registers from the first step to the last. Outputs do
not interact, so no program waits for another or writes what another reads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchgd.backends.cuda.binding import apply, bound, form_of
from torchgd.backends.cuda.launch import launch
from torchgd.backends.operands import Batches, LinearProblem, TrainedParameter, WorkspaceCache
from torchgd.formulas import rules
from torchgd.formulas.rules import Update

TILE_BYTES = 64 << 10  # of rows; two tiles, the one in use and the one on its way, take half of the registers
WIDEST_BYTES = 16 << 10
WARPS = 8
RESIDENT_PROGRAMS = 128  # about as many as a large card runs at once
STEP_BYTES = 8 << 20  # that a processor reads for one step in the time that launching matrix products would take

_running_mean = bound(rules.running_mean)


def _row_bytes(problem: LinearProblem) -> int:
    return triton.next_power_of_2(problem.X.shape[1]) * problem.X.dtype.itemsize


def suits(problem: LinearProblem, batch_size: int) -> bool:
    """Whether this kernel can be expected to beat matrix products."""
    if problem.X.is_sparse_csr or _row_bytes(problem) > WIDEST_BYTES:
        return False
    return triton.cdiv(problem.outputs, RESIDENT_PROGRAMS) * batch_size * max(_row_bytes(problem), 256) <= STEP_BYTES


@triton.jit
def _load_all(tensors: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        values = values + (tl.load(tensors[i] + at, mask, other=0.0),)
    return values


@triton.jit
def _stepped(
    values: tl.tuple,
    g: tl.tensor,
    mask: tl.tensor,
    schedule: tl.tensor,
    formula: tl.constexpr,
    form: tl.constexpr,
) -> tl.tuple:
    """A parameter, its state and any average, one step on. The schedule holds both step numbers, then settings."""
    if formula is not None:
        state: tl.tuple = ()
        for i in tl.static_range(form.state):
            state = state + (values[1 + i],)
        settings: tl.tuple = ()
        for i in tl.static_range(form.settings):
            settings = settings + (tl.load(schedule + 2 + i),)
        new = apply(formula, form, values[0], g, state, tl.load(schedule), settings)
        # Lanes past the last feature stay zero, whatever the rule makes of a zero gradient.
        result: tl.tuple = (tl.where(mask, new[0], 0.0),)
        for i in tl.static_range(form.state):
            result = result + (new[1 + i],)
        if len(values) > len(result):
            result = result + _running_mean(values[len(result)], result[0], tl.load(schedule + 1))
        values = result
    return values


@triton.jit
def _fetch(
    X: tl.tensor,
    y: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    features: tl.tensor,
) -> tl.tuple:
    """A tile of rows, this output's targets for them, and their factors in the loss. Row −1 is none."""
    real, output = rows >= 0, tl.program_id(0)
    x = tl.load(X + rows * features + columns, real & (columns < features), other=0.0)
    if y.dtype.element_ty == tl.int64:
        targets = tl.where(tl.load(y + rows, real, other=0) == output, 1.0, -1.0).to(x.dtype)
    else:
        targets = tl.load(y + rows * tl.num_programs(0) + output, real, other=0.0)
    factors = real.to(x.dtype)
    if row_weights is not None:
        factors = tl.load(row_weights + rows, real, other=0.0)
    return x, targets, factors


@triton.jit(do_not_specialize=["steps", "tiles", "schedule_width"])
def epoch_kernel(
    X: tl.tensor,
    y: tl.tensor,
    row_weights: tl.tensor,
    order: tl.tensor,
    schedules: tl.tensor,
    losses: tl.tensor,
    weight_tensors: tl.tuple,
    bias_tensors: tl.tuple,
    features: tl.int32,
    steps: tl.int32,
    tiles: tl.int32,
    schedule_width: tl.int32,
    value: tl.constexpr,
    slope: tl.constexpr,
    weight_formula: tl.constexpr,
    weight_form: tl.constexpr,
    bias_formula: tl.constexpr,
    bias_form: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """`order` holds `tiles` tiles of `tall` rows for each step, and two spare tiles."""
    output = tl.program_id(0).to(tl.int64)
    columns, lanes, only = tl.arange(0, wide)[None, :], tl.arange(0, tall)[:, None], tl.zeros((1, 1), tl.int32)
    weight = _load_all(weight_tensors, output * features + columns, columns < features)
    bias = _load_all(bias_tensors, output + only, only == 0)

    # Loads run ahead of the arithmetic, across steps too: a tile's rows by one turn, and their numbers by two.
    x, targets, factors = _fetch(X, y, row_weights, tl.load(order + lanes), columns, features)
    coming = tl.load(order + tall + lanes)
    order += 2 * tall
    for step in range(steps):
        share = tl.load(schedules)
        weight_gradient, slope_sums = tl.zeros((1, wide), x.dtype), tl.zeros((tall, 1), x.dtype)
        loss = tl.zeros((tall, 1), tl.float64)
        for _ in range(tiles):
            next_x, next_targets, next_factors = _fetch(X, y, row_weights, coming, columns, features)
            coming = tl.load(order + lanes)
            order += tall

            scores = tl.sum(x * weight[0], 1, keep_dims=True) + bias[0]
            slopes = tl.where(factors != 0, slope(scores, targets) * (factors * share), 0.0)
            loss += tl.where(factors != 0, value(scores, targets) * factors, 0.0).to(tl.float64)
            weight_gradient += tl.sum(slopes * x, 0, keep_dims=True)
            slope_sums += slopes
            x, targets, factors = next_x, next_targets, next_factors

        tl.store(losses + output * steps + step, tl.sum(loss) * share)
        weight = _stepped(weight, weight_gradient, columns < features, schedules + 1, weight_formula, weight_form)
        bias_gradient = tl.sum(slope_sums, 0, keep_dims=True)
        bias = _stepped(bias, bias_gradient, only == 0, schedules + 1 + schedule_width, bias_formula, bias_form)
        schedules += 1 + 2 * schedule_width

    for i in tl.static_range(len(weight_tensors)):
        tl.store(weight_tensors[i] + output * features + columns, weight[i], columns < features)
    for i in tl.static_range(len(bias_tensors)):
        tl.store(bias_tensors[i] + output + only, bias[i])


class Epoch:
    """Trains on one problem that `suits`, a run of steps at a time. It borrows nothing between runs."""

    def __init__(
        self, problem: LinearProblem, batch_size: int, passes: float, workspaces: WorkspaceCache | None = None
    ) -> None:
        self._problem = problem
        self._wide = triton.next_power_of_2(problem.X.shape[1])
        self._tall = min(TILE_BYTES // _row_bytes(problem), triton.next_power_of_2(batch_size), 64)
        self._tiles = triton.cdiv(batch_size, self._tall)

    def lazy_decay(self, update: Update | None, averaged: bool) -> None:
        """No decay goes into a factor here."""

    def prepare(self, updates: Sequence[Update | None], averaged: Sequence[bool]) -> None:
        """Nothing: Triton compiles at the first launch."""

    def _order(self, batches: Batches) -> Tensor:
        """Each batch's rows, filled with −1 to whole tiles."""
        device = self._problem.X.device
        starts, sizes = torch.from_numpy(np.stack([batches.starts, batches.sizes])[:, :, None]).to(device)
        offsets = torch.arange(self._tiles * self._tall, device=device)
        rows = batches.order[(starts + offsets).clamp_(max=len(batches.order) - 1)].masked_fill_(offsets >= sizes, -1)
        return torch.nn.functional.pad(rows.flatten(), (0, 2 * self._tall), value=-1)

    def _schedules(self, parameters: Sequence[TrainedParameter], batches: Batches) -> tuple[Tensor, int]:
        """For each step: each row's share of the loss, then the weight's schedule and the bias's. And their width."""
        steps, width = np.arange(len(batches.sizes)), 2 + max(trained.settings.shape[1] for trained in parameters)
        table = np.zeros((len(steps), 1 + 2 * width))
        table[:, 0] = 1 / batches.sizes if self._problem.mean else 1
        for trained, own in zip(parameters, (table[:, 1:], table[:, 1 + width :]), strict=True):
            own[:, 0], own[:, 1] = trained.t + steps, trained.averaged + 1 + steps
            own[:, 2 : 2 + trained.settings.shape[1]] = trained.settings
        return torch.from_numpy(table).to(self._problem.X.device, self._problem.X.dtype), width

    def run(self, parameters: Sequence[TrainedParameter], batches: Batches) -> Tensor:
        """Train the weight and the bias on the batches, and return each batch's loss once they are done."""
        problem, steps = self._problem, len(batches.sizes)
        schedules, width = self._schedules(parameters, batches)
        losses = problem.X.new_empty((problem.outputs, steps), dtype=torch.float64)
        copies = [tuple(tensor.detach().contiguous().clone() for tensor in trained.tensors) for trained in parameters]
        constants: dict[str, Any] = {"value": bound(problem.loss.value), "slope": bound(problem.loss.slope)}
        for name, trained in zip(("weight", "bias"), parameters, strict=True):
            constants[f"{name}_formula"] = trained.update and bound(trained.update.rule.formula)
            constants[f"{name}_form"] = trained.update and form_of(trained.update)
        tensors = problem.y, problem.weights, self._order(batches), schedules, losses, *copies
        constants |= {"tall": self._tall, "wide": self._wide}
        sizes = problem.X.shape[1], steps, self._tiles, width
        launch(epoch_kernel, problem.outputs, WARPS, problem.X, *tensors, *sizes, **constants)
        for trained, results in zip(parameters, copies, strict=True):
            torch._foreach_copy_(trained.tensors, results)
        return losses.sum(0).cpu()
