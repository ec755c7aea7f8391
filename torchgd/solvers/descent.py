"""Minimise Σ cᵢ·loss(zᵢ, yᵢ) + penalty/2·‖w‖² with one of our optimizers, through `fit`.

The optimizer works on v = w·scale, for features divided by their scale. The penalty is still that of w, which makes
it a different weight decay for each feature. Targets are scaled too. Under Huber's loss their unit is δ, so that one
compiled kernel serves for any δ.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch.optim.lr_scheduler import LambdaLR

from torchgd.formulas.objective import Objective
from torchgd.history import Run
from torchgd.matrix.arrays import Features, Targets, Vector, Weights
from torchgd.matrix.block import Block
from torchgd.matrix.rows import Rows, Shard
from torchgd.matrix.scaling import Scaling
from torchgd.matrix.scores import linear_scores
from torchgd.nn import LinearModel
from torchgd.solvers.decay import new_optimizer, set_decay
from torchgd.solvers.robust import RunningThreshold
from torchgd.solvers.solution import PERFECT_FIT, Solution, Task
from torchgd.solvers.yardstick import yardstick_for
from torchgd.training.fit import fit
from torchgd.training.rates import suggest_lr
from torchgd.training.snapshots import assign
from torchgd.training.sources import Shards

BATCH_SIZE, LARGE_BATCH = 16, 256  # rows
FEWEST_STEPS, ENOUGH_STEPS = 100, 10_000  # in an epoch. Beyond the latter, batches grow
UNAVERAGED_STEPS = 1000  # the way in from zero, which would weigh on the average for long
TRUSTED_ROWS = 50  # so many give a normal column's deviation to within a tenth
FULL_RATE_STEPS = 100  # of a stream, after which SGD's rate falls


def _weighted_rows(X: Features, y: Targets, weights: Vector | None) -> Shard:
    """Without the rows of weight 0, which must have no say in the scales."""
    y = y.reshape(len(y), -1) if y.dtype.kind == "f" else y.astype(np.int64, copy=False)
    if weights is None or weights.all():
        return X, y, weights
    rows = np.flatnonzero(weights)
    return X[rows], y[rows], weights[rows]


@dataclass
class GradientDescent:
    """A linear model in scaled coordinates, and its optimizer.

    Args:
        start: the weights to go on from, and
        seen: the total weight of the rows that they were trained on.
        solved: whether they are those rows' optimum. They then count as that many iterates of an average, so that the
            noise of a few more steps cannot spoil them.
        delta: Huber's δ for those rows. Unless the objective fixes it, `one_pass` keeps it up to date.
        start_objective: the objective at that optimum.
    """

    objective: Objective
    method: str
    device: str
    start: Weights
    seen: float = 0.0
    solved: bool = False
    delta: float | None = None
    start_objective: float = 0.0
    _start_errors: Scaling | None = field(default=None, init=False)  # of a regression, on the rows of `one_pass`

    def __post_init__(self) -> None:
        outputs, features = self.start[0].shape
        self.loss, penalty, self.intercept = self.objective
        if self.loss.margin and not penalty.l2:
            raise ValueError("A gradient solver, and so partial_fit, needs a finite C. A hard margin takes 'auto'.")
        self._x = Scaling(features, self.intercept)
        self._y = Scaling(outputs, self.intercept)
        self.penalty = penalty.l2
        self._solved_rows = self.seen if self.solved else 0.0
        self._model: Any = None
        self._threshold = RunningThreshold(self.delta, self.seen) if self.loss.parameters else None
        if self._threshold:
            self.delta = self.loss.parameters[0] or self._threshold.delta

    def __getstate__(self) -> dict[str, Any]:
        """With CPU copies of the tensors, so that it loads on any machine. `one_pass` moves them back."""
        if self._model is None or self._model.weight.is_cpu:
            return vars(self)
        state = deepcopy(vars(self))
        state["_model"].cpu().zero_grad()
        for own in (*state["_optimizer"].state.values(), *state["_optimizer"].param_groups):
            own.update({name: value.cpu() for name, value in own.items() if isinstance(value, torch.Tensor)})
        return state

    def weights(self) -> Weights:
        if not self._solved_rows:
            return self._iterate()
        new_rows = (self.seen - self._solved_rows) * self._new_row_weight()
        share = self._solved_rows / (self._solved_rows + new_rows)
        weights, bias = self._iterate()
        return weights + share * (self.start[0] - weights), bias + share * (self.start[1] - bias)

    def _new_row_weight(self) -> float:
        """What a new row counts for beside one of the start's: 1, unless a column has grown far beyond those.

        That shows in the start's errors, which even with every sign reversed would vary 4 times as much as the targets.
        The new targets may be alike by chance or by their order, so the start's own squared error is added to theirs.
        """
        if not self._start_errors:
            return 1.0
        most = 4 * (self._y.variances().sum() + 2 * self.start_objective / self._solved_rows)
        return max(1.0, float(self._start_errors.variances().sum() / most)) if most else 1.0

    def _iterate(self) -> Weights:
        """The optimizer's present weights, in the data's own units."""
        if self._model is None:
            return self.start
        weight, bias = (p.detach().cpu().double().numpy() for p in self._model.parameters())
        coefficients = np.asfortranarray(weight * self._y.scale[:, None] / self._x.scale)
        return coefficients, bias * self._y.scale + self._y.centre - coefficients @ self._x.centre

    def _corrected(self, chunk: Shard, before: float) -> Weights:
        """The present weights; or those with their steps cut to the columns' sizes, if that suits all the rows better.

        A column that hardly varied at first got a small scale, and so long steps. Its weight may be wild for its
        later values, and the short steps that suit those would never undo that. The earlier rows are gone, so their
        loss from the cut is taken as half its square in their scales, as under least squares.
        """
        present = coefficients, intercepts = self._iterate()
        if self._model is None:
            return present
        x = self._x
        excess = (coefficients - self.start[0]) * (1 - x.scale / np.maximum(x.scale, np.sqrt(x.mean_squares())))
        cut = coefficients - excess, intercepts + excess @ x.centre
        loss = self.loss.with_parameters(self.delta) if self.delta else self.loss
        block = Block(*chunk, len(intercepts), np.dtype(float))

        def loss_of(model: Weights) -> float:
            return float(block.weighted(loss.value(linear_scores(block.X, *model), block.targets())).sum())

        earlier_rows_lose = before * np.square(excess * x.scale).sum() / 2
        return cut if loss_of(present) - loss_of(cut) > earlier_rows_lose else present

    def _rescale(self, model: Weights, chunk: Shard, history: float) -> None:
        """Put these weights into coordinates that suit the rows so far, with a new optimizer.

        Args:
            chunk: the latest rows.
            history: about what Adagrad's sums would have reached by now.
        """
        coefficients, intercepts = model
        X, targets, _ = chunk
        x, y, loss, dtype = self._x, self._y, self.loss, X.dtype
        x.adapt(self.penalty / self.seen, dtype)
        y.adapt()
        if self.delta:  # outliers would spoil the targets' own mean and deviation
            y.centre = intercepts + coefficients @ x.centre
            y.scale = np.full_like(y.scale, self.delta)
            loss = loss.with_parameters(1.0)
        elif self._start_errors:  # Adagrad's steps are at most about a unit long, and the start may be many units off
            present_error = np.square(linear_scores(X, *model) - targets, dtype=float).mean(0)
            error = np.minimum(present_error, self._start_errors.mean_squares())  # or long steps could feed themselves
            y.scale = np.maximum(y.scale, np.sqrt(error))
        outputs, features = coefficients.shape
        self._model = LinearModel(loss, features, outputs, device=self.device, dtype=getattr(torch, dtype.name))
        self._model.bias.requires_grad = self.intercept
        weight = coefficients * x.scale / y.scale[:, None]
        bias = (intercepts + coefficients @ x.centre - y.centre) / y.scale
        assign(list(self._model.parameters()), [torch.from_numpy(weight), torch.from_numpy(bias)])
        self._optimizer = new_optimizer(self.method, self._model.weight, self._model.bias, history)

    def _observe(self, X: Features, y: Targets, weights: Vector | None) -> None:
        self._x.observe(X)
        if y.dtype.kind == "f":
            self._y.observe(y)
            if self.intercept and not (self.seen or any(map(np.any, self.start))):
                self.start = self.start[0], np.median(y, 0)  # steps that suit their spread might never get there
        self.seen += len(y) if weights is None else float(weights.sum())

    def _prepare(self, chunk: Shard, rows: float, before: float) -> int:
        """Scale to the rows observed. Returns a batch size: small, but with as many entries as a step decays weights.

        Args:
            chunk, rows: the latest rows that were observed, and the number of those in a pass.
            before: the weight of the rows that were trained on already.
        """
        X = chunk[0]
        wanted = min(max(BATCH_SIZE, rows // ENOUGH_STEPS), LARGE_BATCH)
        if self.penalty > 0:
            cells_per_entry = X.shape[0] * X.shape[1] // max(X.size, 1)
            wanted = max(wanted, cells_per_entry)
        batch_size = int(min(wanted, max(1, rows // FEWEST_STEPS)))
        targets_have_changed = self.delta != self._y.scale[0] if self.delta else self._y.is_outgrown
        if self._x.is_outgrown or targets_have_changed:
            self._rescale(self._corrected(chunk, before), chunk, history=0.3 * before / batch_size**2)
        set_decay(self._optimizer, torch.from_numpy(self.penalty / self.seen / self._x.scale.astype(float) ** 2))
        return batch_size

    def scaled(self, X: Features, y: Targets, weights: Vector | None) -> Shard:
        return self._x(X), self._y(y) if y.dtype.kind == "f" else y, weights

    def _steady_rate(self, X: Features, weights: Vector | None, batch_size: int) -> float:
        """A rate from the curvature: a step overshoots on neither the usual row nor the longest."""
        usual = 1 + float((self._x.mean_squares() / self._x.scale.astype(float) ** 2).sum())
        if self.method == "adagrad":
            return usual**-0.5
        lengths = X.multiply(X).sum(1) if scipy.sparse.issparse(X) else np.einsum("ij,ij->i", X, X)
        longest = ((1 + lengths) * (1 if weights is None else weights / weights.mean())).max()
        return min(1 / usual, batch_size / float(longest)) / (20 if self.method == "sgdm" else 2)

    def _set_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate

    def converge(self, rows: Rows, epochs: int, seed: int, **options: Any) -> None:
        """Average the iterates after the first few, with the rate falling as 1/√epoch. The options are `fit`'s."""
        for index in range(rows.shards):
            self._observe(*_weighted_rows(*rows.read(index)))
        self._x, self._y, self.start = rows.ranks.first((self._x, self._y, self.start))  # the same for every rank
        self.seen = sum(rows.ranks.gather(self.seen))
        X, y, weights = _weighted_rows(*rows.read(0))
        batch_size = rows.ranks.first(self._prepare((X, y, weights), self._x.rows, before=0))
        X, y, weights = self.scaled(X, y, weights)

        # Trials judge the last iterate, whose noise averaging removes: a rate below the steady one would only be slow.
        tried = suggest_lr(self._model, self._optimizer, X, y, batch_size, sample_weight=weights, seed=seed)
        self._set_rate(rows.ranks.first(max(tried, self._steady_rate(X, weights, batch_size))))
        if self.method != "adagrad":
            options["scheduler"] = LambdaLR(self._optimizer, lambda epoch: (1 + epoch) ** -0.5)
        # Huber's slopes are bounded, so at the trials' rate the way in takes all their steps, and more as it falls.
        unaveraged = UNAVERAGED_STEPS * (2 if self.delta else 1)
        options["average"] = min(epochs, 1 + ceil(unaveraged * batch_size / self._x.rows))
        if rows.shards > 1:
            X, y, weights = _Scaled(self, rows), None, None  # type: ignore[assignment]
        options |= {"sample_weight": weights, "seed": seed, "distributed": rows.ranks.size > 1}
        fit(self._model, self._optimizer, X, y, epochs, batch_size, **options)

    def one_pass(self, X: Features, y: Targets, weights: Vector | None, seed: int) -> None:
        """Train once on each row of a chunk, which may be too small for trials of the rate."""
        chunk = X, y, weights = _weighted_rows(X, y, weights)
        if not len(y):
            return
        before = self.seen
        known = max(self._x.rows, TRUSTED_ROWS)
        self._observe(X, y, weights)
        if y.dtype.kind == "f" and self.start[0].any():
            self._start_errors = self._start_errors or Scaling(y.shape[1], centred=False)
            self._start_errors.observe(linear_scores(X, *self.start) - y)
        if not self._threshold or len(y) <= known:
            self._train(chunk, chunk, before, seed)
            return
        # The residuals fall quickly at first, so δ is measured again each time the rows have doubled.
        ends = known * (2 ** np.arange(1, (len(y) // known).bit_length()) - 1)
        for rows in np.split(np.random.default_rng(seed).permutation(len(y)), ends):
            self._train((X[rows], y[rows], None if weights is None else weights[rows]), chunk, before, seed)
            before += len(rows) if weights is None else weights[rows].sum()

    def _follow_residuals(self, X: Features, y: Targets) -> float:
        """Update δ. Returns a factor on the rate: a fixed δ far below the residuals cuts their slopes that short."""
        if not self._threshold:
            return 1.0
        self._threshold.update(linear_scores(X, *self._iterate()), y)
        self.delta = self.loss.parameters[0] or self._threshold.delta
        return max(1.0, self._threshold.delta / self.delta)

    def _train(self, part: Shard, chunk: Shard, before: float, seed: int) -> None:
        """One pass over a chunk that has been observed, or over a part of it."""
        factor = self._follow_residuals(*part[:2])
        batch_size = self._prepare(chunk, len(chunk[1]), before)
        X, y, weights = self.scaled(*part)
        # Scales from a handful of rows are guesses, which must not undo what many more rows have taught.
        factor *= min(1.0, self._x.rows / min(self.seen, TRUSTED_ROWS)) ** 2
        if self.method != "adagrad":  # whose rate falls by itself
            steps = self.seen / batch_size
            factor *= min(1, (batch_size / (1 + steps / FULL_RATE_STEPS)) ** 0.5)
        self._set_rate(factor * self._steady_rate(X, weights, batch_size))
        fit(self._model.to(self.device), self._optimizer, X, y, 1, batch_size, sample_weight=weights, seed=seed)


@dataclass
class _Scaled(Shards):
    descent: GradientDescent
    rows: Rows

    def __len__(self) -> int:
        return self.rows.shards

    def read(self, index: int) -> tuple[Any, ...]:
        shard = self.descent.scaled(*_weighted_rows(*self.rows.read(index)))
        return shard[:2] if shard[2] is None else shard


def descend(task: Task, reference: Solution) -> Solution:
    """Descend from zero, or from a checkpoint's start, until within the tolerance of the reference's bound."""
    objective, rows, settings, checkpoint = task.objective, task.rows, task.settings, task.checkpoint
    zero = np.zeros((rows.outputs, rows.features)), np.zeros(rows.outputs)
    start = checkpoint.start if checkpoint and checkpoint.start else zero
    descent = GradientDescent(objective, settings.method, settings.device, start)
    history: list[float] = list(checkpoint.state) if checkpoint and checkpoint.state else []
    yardstick = yardstick_for(task).of_sum()
    # No noisy method ends exactly on a perfect fit.
    yardstick = yardstick._replace(floor=2 * yardstick.floor / PERFECT_FIT**0.5)

    def value_and_gap() -> tuple[float, float]:
        return history[-1] / objective.scale, max(0.0, history[-1] - reference.bound) / objective.scale

    def has_converged() -> bool:
        value, gap = value_and_gap()
        return bool(gap <= yardstick.allowed_gap(value))

    def stop(run: Run) -> bool:
        found = descent.weights()
        is_new = run.history.epochs > len(history)  # a resumed fit may repeat its last epoch
        history[run.history.epochs - 1 :] = [rows.objective(objective, found)]
        stopped = is_new and task.watcher.record(history[-1:], lambda: found)
        if checkpoint:
            checkpoint.save(history)
        return stopped or (has_converged() and not settings.passes)

    options: dict[str, Any] = {"stop": stop}
    if checkpoint:
        path = checkpoint.path.with_name(f"{checkpoint.path.name}.descent")
        if not history:
            path.unlink(missing_ok=True)
        options |= {"checkpoint": path, "resume": True}
    descent.converge(rows, task.limit, settings.seed, **options)
    weights, bias = descent.weights()
    value, gap = value_and_gap()
    return replace(
        reference,
        weights=weights,
        bias=bias,
        gap=yardstick.relative(gap, value),
        converged=has_converged(),
        method=settings.method,
        history=history,
    )
