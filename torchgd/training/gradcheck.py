"""Check a model's gradients against two independent ones: autograd's, and central differences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.formulas.activations import Activation
from torchgd.formulas.loss_options import ABSOLUTE
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import evaluate
from torchgd.nn import LinearModel
from torchgd.nn.backpropagation import ForwardPass, forward_pass
from torchgd.nn.inputs import Data, as_tensor, squared_lengths, targets_of
from torchgd.optim import SGDM
from torchgd.training.closed_form import form_of
from torchgd.training.criterion import Criterion, LossFunction
from torchgd.training.engine import Engine
from torchgd.training.forks import safe_after_fork
from torchgd.training.rows import TensorRows, checked_rows, cut
from torchgd.training.task import FitTask

ROWS = 128
PROBES = 16  # single weights and as many random directions, for each parameter
STEP = 1e-6  # the most that a probe moves a score, relative to the largest score or target
KINK_CLEARANCE = 100 * STEP
TOLERANCES = {"autograd": 1e-9, "differences": 1e-5}


@dataclass(frozen=True)
class Comparison:
    """One gradient beside one reference. The error is the largest difference, relative to the gradient's scale."""

    weights: str
    gradient: str
    reference: str
    error: float

    @property
    def ok(self) -> bool:
        return self.error <= TOLERANCES[self.reference]


@dataclass(frozen=True)
class Example:
    """One weight's slope in both ways, which shows what the check does. `step` is the h of the differences."""

    weight: str
    by_formula: float
    by_differences: float
    step: float

    def lines(self) -> list[str]:
        return [
            f"The slope of the loss L along one weight, w = {self.weight}, at random weights:",
            f"  by the formula  {self.by_formula: .8g}",
            f"  by differences  {self.by_differences: .8g}  = (L(w + h) - L(w - h)) / 2h, with h = {self.step:.1e}",
        ]


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `gradcheck`. Print it to read it."""

    model: str
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]
    example: Example | None = None

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        """One line, since a notebook shows this."""
        worst = {name: np.max([0, *(c.error for c in self.comparisons if c.reference == name)]) for name in TOLERANCES}
        errors = ", ".join(f"{error:.0e} against {name}" for name, error in worst.items())
        return f"GradientReport({self.model} {'passed' if self.ok else 'FAILED'}: largest error {errors})"

    def __str__(self) -> str:
        lines = [f"Gradient check of {self.model}, in float64: {'passed' if self.ok else 'FAILED'}"]
        if self.example:
            lines += [f"  {line}" for line in self.example.lines()]
        lines.append("  Over all the weights, the largest error as a share of the gradient's size:")
        lines.append(f"  {'weights':<9}{'gradient':<15}{'against':<13}{'error':<9}limit")
        lines += [
            f"  {c.weights:<9}{c.gradient:<15}{c.reference:<13}{c.error:<9.1e}{TOLERANCES[c.reference]:<7.0e}"
            + ("ok" if c.ok else "FAILED")
            for c in self.comparisons
        ]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


@safe_after_fork()
def gradcheck(model: nn.Module, X: Data, y: Data, *, loss: LossFunction | None = None, seed: int = 0) -> GradientReport:
    """Compare the closed-form gradient, and the fused kernel's, with autograd and central differences.

    The check runs in float64 on a copy of the model and at most 128 of the rows: at the model's own weights, and at
    random ones that put rows on both sides of the margin, since at zero weights every hinge is active. Central
    differences mean nothing at a kink, of the loss or of a ReLU, so their comparison leaves out the rows on one.

    Args:
        model: a module with `loss(X, y)` and `gradient(X, y)`; or with `loss`, any chain that `fit` can fuse.
        loss: as for `fit`.
        seed: of the rows, the random weights and the probes.

    Example:
        >>> from torchgd.nn import LinearSVM
        >>> gradcheck(LinearSVM(1), [[1.0], [2.0], [6.0], [8.0]], [0, 0, 1, 1]).ok
        True
    """
    if loss is None and not callable(getattr(model, "gradient", None)):
        raise TypeError(f"{type(model).__name__} needs a method gradient(X, y) to be checked, or else pass loss=.")
    generator = torch.Generator().manual_seed(seed)
    rows = checked_rows(model, X, y)
    chosen = torch.randperm(len(rows), generator=generator, device="cpu")[:ROWS].to(rows.X.device)
    device = torch.device("cpu") if rows.X.is_mps else rows.X.device  # which has no float64
    model = deepcopy(model).to(device).double().requires_grad_().eval()
    rows = checked_rows(model, rows[chosen].X, rows[chosen].y)
    loss = None if loss is None else _in_float64(loss, device)
    own, randomised = (Criterion(subject, loss, _reduction_of(loss)) for subject in (model, deepcopy(model)))
    if loss is not None and isinstance(reason := form_of(own, rows), str):
        raise ValueError(f"There is no closed-form gradient to check: {reason}.")
    _randomise(randomised, rows, generator)

    # Errors are relative to the size of a gradient, which is zero at an optimum: single rows show its usual size.
    singles = [_autograd(randomised, rows[i : i + 1]) for i in range(min(len(rows), 8))]
    singles = [gradient for gradient in singles if isfinite(_largest(gradient))]  # not a class of weight 0
    comparisons, notes = [], []
    example = None
    for weights, criterion in (("own", own), ("random", randomised)):
        expected = _autograd(criterion, rows)
        scales = [_largest(gradients) for gradients in zip(expected, *singles, strict=True)]
        for name, gradient in _gradients(criterion, rows).items():
            errors = [_largest([g - e]) for g, e in zip(gradient, expected, strict=True)]
            comparisons.append(Comparison(weights, name, "autograd", _relative(errors, scales)))
        smooth, note = _smooth_rows(criterion, rows)
        if note:
            notes.append(f"At {weights} weights, {note}.")
        if len(smooth):
            gradients = _gradients(criterion, smooth)
            for name, errors in _difference_errors(criterion, smooth, gradients, generator).items():
                comparisons.append(Comparison(weights, name, "differences", _relative(errors, scales)))
            if criterion is randomised and "closed form" in gradients:
                example = _example(criterion, smooth, gradients["closed form"], scales)
    return GradientReport(type(model).__name__, tuple(comparisons), tuple(notes), example)


def _in_float64(loss: LossFunction, device: torch.device) -> LossFunction:
    """The loss, with copies of any weights that it holds."""
    if isinstance(loss, nn.Module):
        return deepcopy(loss).to(device).double()
    if isinstance(loss, partial):
        tensors = {name: value for name, value in loss.keywords.items() if isinstance(value, Tensor)}
        return partial(loss, **{name: tensor.to(device).double() for name, tensor in tensors.items()})
    return loss


def _reduction_of(loss: LossFunction | None) -> str:
    own = loss.keywords.get("reduction") if isinstance(loss, partial) else getattr(loss, "reduction", None)
    return "sum" if own == "sum" else "mean"


def _largest(tensors: Sequence[Tensor]) -> float:
    """The largest magnitude; NaN if there is one."""
    return float(torch.stack([tensor.detach().abs().max() for tensor in tensors]).max())


def _relative(errors: Sequence[float], scales: Sequence[float]) -> float:
    return float(np.max([error / (scale or 1.0) for error, scale in zip(errors, scales, strict=True)]))


def _random_like(p: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(p.shape, generator=generator, dtype=p.dtype, device="cpu").to(p.device)


class _Layers(NamedTuple):
    """A model's layers at work on some rows. They show where the kinks are, and how far a weight may be moved.

    Attributes:
        parameters: each layer's weight and then its bias.
    """

    parameters: Sequence[Tensor]
    activations: Sequence[Activation]
    forward: ForwardPass
    loss: Loss
    targets: Tensor

    @property
    def scales(self) -> list[float]:
        """The size of each layer's scores. For the last layer the targets count too."""
        *hidden, last = self.forward.scores
        return [*(_largest([scores]) or 1.0 for scores in hidden), _largest([last, self.targets]) or 1.0]

    @property
    def beyond_margin(self) -> Tensor | None:
        """How far each score is beyond the margin, if the loss has one."""
        return None if self.loss.margin is None else self.targets * self.forward.scores[-1] - self.loss.margin


@torch.no_grad()
def _layers(criterion: Criterion, rows: TensorRows) -> _Layers | None:
    """None for a model that only has methods for its loss and its gradient."""
    model = criterion.model
    if isinstance(model, LinearModel) and not criterion.function:  # which may compute features of its own
        targets = targets_of(model.labels(rows.y, len(rows)), model.out_features, torch.float64)
        forward = ForwardPass(inputs=[model.features(rows.X)], scores=[model(rows.X)])
        return _Layers((model.weight, model.bias), (), forward, model.objective, targets)
    form = form_of(criterion, rows)
    if isinstance(form, str):
        return None
    forward = forward_pass(form.parameters, form.activations, form.rows.X)
    targets = targets_of(form.rows.y, form.outputs, torch.float64)
    return _Layers(form.parameters, form.activations, forward, form.loss, targets)


@torch.no_grad()
def _randomise(criterion: Criterion, rows: TensorRows, generator: torch.Generator) -> None:
    """Give the model random weights, with scores of the targets' size, on both sides of any margin."""
    for _ in range(100):
        for p in criterion.model.parameters():
            p.copy_(_random_like(p, generator) / max(p.shape, default=1) ** 0.5)
        layers = _layers(criterion, rows)
        if layers is None:
            return
        wanted_spreads = [1.0] * len(layers.activations) + [2 * (_largest([layers.targets]) or 1.0)]
        for number, wanted in enumerate(wanted_spreads):
            weight, bias = layers.parameters[2 * number : 2 * number + 2]
            spread = float((layers.forward.scores[number] - bias).square().mean()) ** 0.5
            weight.mul_(wanted / (spread or 1.0))
            layers = _layers(criterion, rows)
            assert layers
        beyond = layers.beyond_margin
        if beyond is None or 0 < int((beyond < 0).sum()) < beyond.numel():
            return


@torch.enable_grad()
def _autograd(criterion: Criterion, rows: TensorRows) -> Sequence[Tensor]:
    return torch.autograd.grad(criterion(rows), list(criterion.model.parameters()), materialize_grads=True)


def _engine_gradient(criterion: Criterion, rows: TensorRows, engine_name: str) -> list[Tensor] | None:
    """The gradient that one of `fit`'s engines steps by; None if that engine does not take the fit."""
    parameters = list(criterion.model.parameters())
    # At its first step SGDM's velocity is the gradient itself, and at a rate of 0 the weights stay.
    is_eager = engine_name == "eager"
    optimizer = SGDM(parameters, lr=0.0, fused=False if is_eager else None)
    engine = Engine(FitTask(criterion, optimizer, rows, len(rows), engine="eager" if is_eager else "auto"))
    if engine.name != engine_name:
        return None
    engine.train(cut(len(rows), len(rows)))
    return [optimizer.state[p]["momentum_buffer"] for p in parameters]


def _gradients(criterion: Criterion, rows: TensorRows) -> dict[str, Sequence[Tensor]]:
    """The gradients under test, by name."""
    model = criterion.model
    gradients: dict[str, Sequence[Tensor] | None] = {}
    if criterion.function:
        gradients["closed form"] = _engine_gradient(criterion, rows, "eager")
    else:
        gradients["closed form"] = own = tuple(model.gradient(rows.X, rows.y))  # type: ignore[operator]
        if [g.shape for g in own] != [p.shape for p in model.parameters()]:
            raise ValueError(
                f"{type(model).__name__}.gradient must return one tensor for each parameter, of its shape."
            )
    if not isinstance(form_of(criterion, rows), str):
        if not rows.X.is_sparse_csr:
            gradients["fused, dense"] = _engine_gradient(criterion, rows, "fused")
        if rows.X.is_cpu:
            matrix = rows.X if rows.X.dim() == 2 else rows.X.reshape(len(rows), -1)
            sparse = TensorRows(as_tensor(matrix.to_sparse(), "X"), rows.y)
            gradients["fused, packed"] = _engine_gradient(criterion, sparse, "fused")
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def _on_a_kink(layers: _Layers) -> Tensor:
    """For each row, whether a probe could move it across a kink of the loss or of an activation."""
    *hidden_scores, scores = layers.forward.scores
    *hidden_clearances, clearance = (KINK_CLEARANCE * scale for scale in layers.scales)
    loss = layers.loss
    targets = layers.targets
    beyond = layers.beyond_margin
    if loss.tied and not loss.curvature:  # its kinks are where two outputs tie
        tilt = clearance * torch.arange(scores.shape[1], device=scores.device)
        above, below = (evaluate(loss.slope, scores + shift, targets) for shift in (tilt, -tilt))
        near = (above - below).abs() >= 0.5
    elif beyond is not None:
        near = beyond.abs() <= clearance
    elif loss is ABSOLUTE:
        near = (scores - targets).abs() <= clearance
    else:
        near = torch.zeros_like(scores, dtype=torch.bool)
    rows = near.any(1)
    for activation, z, hidden_clearance in zip(layers.activations, hidden_scores, hidden_clearances, strict=True):
        if activation.name in ("relu", "leaky_relu"):
            rows |= (z.abs() <= hidden_clearance).any(1)
    return rows


def _smooth_rows(criterion: Criterion, rows: TensorRows) -> tuple[TensorRows, str]:
    """The rows that no probe moves across a kink, and any note on where the rows lie."""
    layers = _layers(criterion, rows)
    if layers is None:
        return rows, ""
    notes = []
    beyond = layers.beyond_margin
    left_out = _on_a_kink(layers)
    if beyond is not None:
        notes.append(f"{int((beyond < 0).sum())} of {beyond.numel()} scores are inside the margin")
    if left_out.any():
        notes.append(f"differences leave out {int(left_out.sum())} row(s) on {'a' if beyond is None else 'the'} kink")
    return rows[(~left_out).nonzero()[:, 0]], "; ".join(notes)


def _probes(p: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Unit directions: single weights, and random mixtures in which an error anywhere shows."""
    for position in torch.randperm(p.numel(), generator=generator, device="cpu")[:PROBES]:
        axis = p.new_zeros(p.numel())
        axis[position] = 1
        yield axis.view(p.shape)
        mixture = _random_like(p, generator)
        yield mixture / mixture.norm()


def _step_sizes(criterion: Criterion, rows: TensorRows) -> dict[Tensor, float]:
    """How far each parameter is moved along a probe."""
    steps: dict[Tensor, float] = {p: STEP * max(1.0, _largest([p])) for p in criterion.model.parameters()}
    if layers := _layers(criterion, rows):
        for number, (inputs, scale) in enumerate(zip(layers.forward.inputs, layers.scales, strict=True)):
            weight, bias = layers.parameters[2 * number : 2 * number + 2]
            longest_row = _largest([squared_lengths(inputs)]) ** 0.5
            steps[weight] = STEP * scale / (longest_row or 1.0)
            steps[bias] = STEP * scale
    return steps


@torch.no_grad()
def _central_difference(criterion: Criterion, rows: TensorRows, p: Tensor, probe: Tensor, step: float) -> Tensor:
    """(L(p + hξ) − L(p − hξ))/2h, for the probe ξ and the step h."""
    start = p.clone()
    p.copy_(start + step * probe)
    above = criterion(rows)
    p.copy_(start - step * probe)
    below = criterion(rows)
    p.copy_(start)
    return (above - below) / (2 * step)


def _difference_errors(
    criterion: Criterion, rows: TensorRows, gradients: dict[str, Sequence[Tensor]], generator: torch.Generator
) -> dict[str, list[float]]:
    """For each gradient and parameter, the most that a slope along a probe differs from the central difference."""
    steps = _step_sizes(criterion, rows)
    errors: dict[str, list[float]] = {name: [] for name in gradients}
    for i, p in enumerate(criterion.model.parameters()):
        misses = defaultdict(list)
        for probe in _probes(p, generator):
            difference = _central_difference(criterion, rows, p, probe, steps[p])
            for name, gradient in gradients.items():
                misses[name].append((gradient[i] * probe).sum() - difference)
        for name in gradients:
            errors[name].append(_largest(misses[name]))
    return errors


def _example(criterion: Criterion, rows: TensorRows, formula: Sequence[Tensor], scales: Sequence[float]) -> Example:
    """A weight on which the formula is wrong, if there is one, and otherwise the first parameter's steepest."""
    expected = _autograd(criterion, rows)
    number = 0
    sizes = expected[0].abs()
    for candidate, scale in enumerate(scales):
        errors = (formula[candidate] - expected[candidate]).abs()
        if not _relative([_largest([errors])], [scale]) <= TOLERANCES["differences"]:
            number = candidate
            sizes = errors
            break
    name, p = list(criterion.model.named_parameters())[number]
    position = tuple(map(int, np.unravel_index(int(sizes.argmax()), p.shape)))
    axis = torch.zeros_like(p)
    axis[position] = 1
    step = _step_sizes(criterion, rows)[p]
    by_differences = _central_difference(criterion, rows, p, axis, step)
    return Example(f"{name}{list(position)}", formula[number][position].item(), by_differences.item(), step)
