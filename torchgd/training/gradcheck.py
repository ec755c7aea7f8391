"""Check a model's gradients against two independent ones: autograd's, and central differences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data, as_tensor, squared_lengths, targets_of
from torchgd.optim import SGDM
from torchgd.training.criterion import Criterion
from torchgd.training.engine import Engine
from torchgd.training.forks import safe_after_fork
from torchgd.training.rows import TensorRows, checked_rows, cut
from torchgd.training.task import Task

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


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The result of `gradcheck`. Print it to read it."""

    model: str
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]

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
        lines.append(f"  {'weights':<9}{'gradient':<15}{'against':<13}{'error':<9}limit")
        lines += [
            f"  {c.weights:<9}{c.gradient:<15}{c.reference:<13}{c.error:<9.1e}{TOLERANCES[c.reference]:<7.0e}"
            + ("ok" if c.ok else "FAILED")
            for c in self.comparisons
        ]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


@safe_after_fork()
def gradcheck(model: nn.Module, X: Data, y: Data, *, seed: int = 0) -> GradientReport:
    """Compare the closed-form gradient, and the fused kernel's, with autograd and central differences.

    The check runs in float64 on a copy of the model and at most 128 of the rows: at the model's own weights, and at
    random ones that put rows on both sides of the margin, since at zero weights every hinge is active. Central
    differences mean nothing at a kink, so their comparison leaves out the rows that lie on one.

    Args:
        model: a module with `loss(X, y)` and `gradient(X, y)`.
        seed: of the rows, the random weights and the probes.

    Example:
        >>> from torchgd.nn import LinearSVM
        >>> gradcheck(LinearSVM(1), [[1.0], [2.0], [6.0], [8.0]], [0, 0, 1, 1]).ok
        True
    """
    if not callable(getattr(model, "gradient", None)):
        raise TypeError(f"{type(model).__name__} needs a method gradient(X, y) to be checked.")
    generator = torch.Generator().manual_seed(seed)
    rows = checked_rows(model, X, y)
    chosen = torch.randperm(len(rows), generator=generator, device="cpu")[:ROWS].to(rows.X.device)
    device = "cpu" if rows.X.is_mps else rows.X.device  # which has no float64
    model = deepcopy(model).to(device).double().requires_grad_().eval()
    rows = checked_rows(model, rows[chosen].X, rows[chosen].y)
    randomised = _randomised(model, rows, generator)

    # Errors are relative to the size of a gradient, which is zero at an optimum: single rows show its usual size.
    singles = [_autograd(randomised, rows[i : i + 1]) for i in range(min(len(rows), 8))]
    comparisons, notes = [], []
    for weights, subject in (("own", model), ("random", randomised)):
        expected = _autograd(subject, rows)
        scales = [_largest(gradients) for gradients in zip(expected, *singles, strict=True)]
        for name, gradient in _gradients(subject, rows).items():
            errors = [_largest([g - e]) for g, e in zip(gradient, expected, strict=True)]
            comparisons.append(Comparison(weights, name, "autograd", _relative(errors, scales)))
        smooth, note = _smooth_rows(subject, rows)
        notes += [f"At {weights} weights, {note}."] if note else []
        for name, errors in _difference_errors(subject, smooth, generator).items() if len(smooth) else ():
            comparisons.append(Comparison(weights, name, "differences", _relative(errors, scales)))
    return GradientReport(type(model).__name__, tuple(comparisons), tuple(notes))


def _largest(tensors: Sequence[Tensor]) -> float:
    """The largest magnitude; NaN if there is one."""
    return float(torch.stack([tensor.detach().abs().max() for tensor in tensors]).max())


def _relative(errors: Sequence[float], scales: Sequence[float]) -> float:
    return float(np.max([error / (scale or 1.0) for error, scale in zip(errors, scales, strict=True)]))


def _random_like(p: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(p.shape, generator=generator, dtype=p.dtype, device="cpu").to(p.device)


def _targets(model: LinearModel, rows: TensorRows) -> Tensor:
    return targets_of(model.labels(rows.y, len(rows)), model.out_features, model.weight.dtype)


@torch.no_grad()
def _randomised(model: nn.Module, rows: TensorRows, generator: torch.Generator) -> nn.Module:
    """A copy with random weights. A linear model's give scores of the targets' size, on both sides of its margin."""
    model = deepcopy(model)
    for _ in range(100):
        for p in model.parameters():
            p.copy_(_random_like(p, generator) / max(p.shape, default=1) ** 0.5)
        if not isinstance(model, LinearModel):
            break
        targets = _targets(model, rows)
        spread = float((model(rows.X) - model.bias).square().mean()) ** 0.5
        model.weight.mul_(2 * (_largest([targets]) or 1.0) / (spread or 1.0))
        margin = model.objective.margin
        if margin is None or 0 < int((targets * model(rows.X) < margin).sum()) < targets.numel():
            break
    return model


@torch.enable_grad()
def _autograd(model: nn.Module, rows: TensorRows) -> Sequence[Tensor]:
    return torch.autograd.grad(Criterion(model)(rows), list(model.parameters()), materialize_grads=True)


def _gradients(model: Any, rows: TensorRows) -> dict[str, Sequence[Tensor]]:
    """The gradients under test, by name."""
    gradients: dict[str, Sequence[Tensor]] = {"closed form": tuple(model.gradient(rows.X, rows.y))}
    if [g.shape for g in gradients["closed form"]] != [p.shape for p in model.parameters()]:
        raise ValueError(f"{type(model).__name__}.gradient must return one tensor for each parameter, of its shape.")
    layouts = {} if rows.X.is_sparse_csr else {"fused, dense": rows.X}
    if rows.X.is_cpu and isinstance(model, LinearModel):
        layouts["fused, packed"] = as_tensor(rows.X.to_sparse(), "X")
    for name, X in layouts.items():
        # At its first step SGDM's velocity is the gradient itself, and at a rate of 0 the weights stay.
        optimizer = SGDM(model.parameters(), lr=0.0)
        engine = Engine(Task(Criterion(model), optimizer, TensorRows(X, rows.y), len(rows)))
        if engine.name == "fused":
            engine.train(cut(len(rows), len(rows)))
            gradients[name] = [optimizer.state[p]["momentum_buffer"] for p in model.parameters()]
    return gradients


@torch.no_grad()
def _score_scale(model: LinearModel, rows: TensorRows) -> float:
    return _largest([model(rows.X), _targets(model, rows)]) or 1.0


@torch.no_grad()
def _smooth_rows(model: nn.Module, rows: TensorRows) -> tuple[TensorRows, str | None]:
    """The rows that no probe moves across a kink, and a note on where the rows lie."""
    if not isinstance(model, LinearModel):
        return rows, None
    if model.objective.tied and not model.objective.curvature:  # its kinks are where two outputs tie
        scores, targets, slope = model(rows.X), _targets(model, rows), model.objective.slope
        tilt = KINK_CLEARANCE * _score_scale(model, rows) * torch.arange(model.out_features, device=scores.device)
        clear = ((slope(scores + tilt, targets) - slope(scores - tilt, targets)).abs() < 0.5).all(1)
        note = None if clear.all() else f"differences leave out {int((~clear).sum())} row(s) on a kink"
        return rows[clear.nonzero()[:, 0]], note
    if model.objective.margin is None:
        return rows, None
    beyond = _targets(model, rows) * model(rows.X) - model.objective.margin
    clear = (beyond.abs() > KINK_CLEARANCE * _score_scale(model, rows)).all(1)
    note = f"{int((beyond < 0).sum())} of {beyond.numel()} scores are inside the margin"
    if not clear.all():
        note += f"; differences leave out {int((~clear).sum())} row(s) on the kink"
    return rows[clear.nonzero()[:, 0]], note


def _probes(p: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Unit directions: single weights, and random mixtures in which an error anywhere shows."""
    for position in torch.randperm(p.numel(), generator=generator, device="cpu")[:PROBES]:
        axis = p.new_zeros(p.numel())
        axis[position] = 1
        yield axis.view(p.shape)
        mixture = _random_like(p, generator)
        yield mixture / mixture.norm()


@torch.no_grad()
def _difference_errors(model: nn.Module, rows: TensorRows, generator: torch.Generator) -> dict[str, list[float]]:
    """For each gradient and parameter, the most that a slope differs from (f(p + hξ) − f(p − hξ))/2h."""
    gradients, loss = _gradients(model, rows), Criterion(model)
    errors: dict[str, list[float]] = {name: [] for name in gradients}
    for i, p in enumerate(model.parameters()):
        start, misses = p.clone(), defaultdict(list)
        step = STEP * (_score_scale(model, rows) if isinstance(model, LinearModel) else max(1.0, _largest([p])))
        if isinstance(model, LinearModel) and p is model.weight:
            step /= _largest([squared_lengths(model.features(rows.X))]) ** 0.5 or 1.0  # the longest row
        for probe in _probes(p, generator):
            values = []
            for sign in (1, -1):
                p.copy_(start + sign * step * probe)
                values.append(loss(rows))
            for name, gradient in gradients.items():
                misses[name].append((gradient[i] * probe).sum() - (values[0] - values[1]) / (2 * step))
        p.copy_(start)
        for name in gradients:
            errors[name].append(_largest(misses[name]))
    return errors
