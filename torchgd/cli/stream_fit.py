"""Minimise a linear estimator's objective over a converted file, by descent through `fit`, and Newton's steps.

The optimizer works on centred and scaled features and targets. The penalty is still that of the true weights, which
makes it a different weight decay for each feature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, sqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from scipy import sparse
from torch.optim.lr_scheduler import LinearLR

from torchgd.cli.learner import Learner
from torchgd.data.features.encoders import Indexed, Number
from torchgd.nn import LinearModel
from torchgd.pipeline.shards.converted import Converted, Span
from torchgd.report.terminal import speaks
from torchgd.solvers.decay import new_optimizer, set_decay
from torchgd.solvers.finishing import Finishing, affordable
from torchgd.training.fit import fit
from torchgd.training.ranks import Ranks
from torchgd.training.rates import suggest_lr
from torchgd.training.sources import Shards

SMALL_BATCH, LARGE_BATCH = 16, 256
FEWEST_STEPS, ENOUGH_STEPS = 100, 10_000  # in an epoch. Beyond the latter, batches grow
ENTRIES_PER_WEIGHT = 0.5  # in a batch, so that decaying every weight costs no more than the rows do
ROW_VISITS = 2_000_000  # that it takes to settle a narrow model
WIDE_EPOCHS = 8  # more, for a model with as many features as rows
FEW_EPOCHS, MANY_EPOCHS = 2, 50
FEWEST_ROWS = 5000  # in an epoch: those of a smaller file are repeated
CAPPED_EPOCHS, CHEAP_WORK = 15, 3e8  # a fit takes more epochs than that only within this many multiply-adds
LONG_STEP = 50_000  # multiply-adds
ALIKE = 4  # features whose sizes are within this factor of 1 need no scaling
SAMPLE_ROWS = 5000


class _Coordinates:
    """x → (x − centre)/scale, where the scale is the usual size of an entry.

    LIBSVM features come in any size. Others are scaled already, but for what the held-out rows may hold.
    """

    def __init__(self, data: Converted, dense: bool, decay: float) -> None:
        self.centre, self.scale = np.zeros(data.width), np.ones(data.width)
        counts, sums, squares = data.sums.T
        if not isinstance(data.model.features[0], Indexed):
            sizes = np.sqrt(squares / np.maximum(counts, 1))
            self.scale = np.where(sizes > ALIKE, sizes, 1)
        else:
            # Moving a sparse column that some row lacks would fill in its zeros.
            centre = np.where(dense or counts == data.rows, sums / data.rows, 0)
            spread = squares - centre * sums
            varies = spread > 1e-12 * squares
            scale = np.sqrt(np.where(varies, spread, squares) / np.maximum(counts, 1) + decay)
            scale[scale == 0] = 1
            if dense or np.any(np.abs(np.log(scale[varies])) > np.log(ALIKE)) or np.any(np.abs(centre) > ALIKE * scale):
                self.centre, self.scale = centre, scale
        self.centre, self.scale = self.centre.astype(data.model.dtype), self.scale.astype(data.model.dtype)
        self._moves, self._scales = self.centre.any(), np.any(self.scale != 1)

    def __call__(self, X: Any) -> Any:
        if not (self._moves or self._scales):
            return X
        if not sparse.issparse(X):
            moved = X - self.centre
            return np.divide(moved, self.scale, out=moved)
        values = X.data - self.centre.take(X.indices) if self._moves else X.data
        return sparse.csr_matrix((values / self.scale.take(X.indices), X.indices, X.indptr), X.shape)


@dataclass
class _Share(Shards):
    """One rank's rows, as the optimizer sees them."""

    data: Converted
    spans: Sequence[Span]
    coordinates: _Coordinates
    class_weights: NDArray[np.float64] | None
    repeats: int = 1

    @property
    def fingerprint(self) -> str:
        return self.data.fingerprint

    def __len__(self) -> int:
        return len(self.spans)

    def read(self, index: int) -> tuple[Any, ...]:
        return self.rows(self.spans[index])

    def rows(self, span: Span) -> tuple[Any, ...]:
        X, y = self.data.read(span)
        if self.repeats > 1:
            again = np.tile(np.arange(len(y)), self.repeats)
            X, y = X[again], y[again]
        if self.data.model.target.classes is None:
            centre, scale = self.data.targets.centre_and_scale()
            return self.coordinates(X), (y - centre) / scale
        return self.coordinates(X), y.astype(np.int64), *(() if self.class_weights is None else [self.class_weights[y]])


def _number_columns(data: Converted) -> NDArray[np.int64]:
    features = data.model.features
    return np.flatnonzero(np.repeat([isinstance(own, Number) for own in features], [own.width for own in features]))


def _by_newton(finishing: Finishing, weight: Any, bias: Any, columns: Any = None) -> tuple[Any, Any]:
    with Console(stderr=True, quiet=not speaks()).status("taking Newton's steps"):
        return replace(finishing, columns=columns)(weight, bias)


def _epochs(rows: float, features: int, work: float) -> int:
    """For a rank with this many rows, each of which takes `work` multiply-adds."""
    needed = ROW_VISITS / rows + WIDE_EPOCHS * sqrt(min(1, features / rows))
    return ceil(max(FEW_EPOCHS, min(needed, MANY_EPOCHS, max(CAPPED_EPOCHS, CHEAP_WORK / (rows * work)))))


def _batch_size(rows: float, decayed: int, entries: float) -> int:
    """For a rank with this many rows of this many entries, and a model that decays so many features at each step."""
    usual = min(max(SMALL_BATCH, rows / ENOUGH_STEPS), LARGE_BATCH)
    return int(max(1, min(max(usual, ENTRIES_PER_WEIGHT * decayed / entries), rows / FEWEST_STEPS)))


@dataclass
class StreamFit:
    """What the fits of one command have in common.

    Attributes:
        epochs: None to choose them.
        named: the options that a checkpoint must agree on, by the names that an error should use.
    """

    data: Converted
    learner: Learner
    ranks: Ranks
    seed: int
    epochs: int | None
    resume: bool
    named: dict[str, Any]

    def __call__(self, with_held: bool, checkpoint: Path | None, callbacks: Sequence[Any]) -> Any:
        """The estimator, fitted to all the rows or to those that are not held out. Every rank gets the same."""
        data, ranks, classes = self.data, self.ranks, self.data.model.target.classes
        rows, sizes = (data.rows, data.sizes) if with_held else (data.trained_rows, data.trained_sizes)
        estimator = self.learner.linear(rows, data.width, self.seed)
        loss, penalty = estimator._objective()
        sharers = ranks.size if rows >= max(FEWEST_ROWS, ranks.size) else 1  # few rows are not worth dividing
        spans = data.spans(held=with_held, rank=ranks.rank % sharers, ranks=sharers)
        sample = spans[0]._replace(stop=min(spans[0].stop, spans[0].start + SAMPLE_ROWS))
        dense = not sparse.issparse(data.read(sample)[0])
        coordinates = _Coordinates(data, dense, penalty / rows)
        share = _Share(data, spans, coordinates, rows / (len(sizes) * sizes) if self.learner.balanced else None)

        X = share.rows(sample)[0]
        values = X.data if sparse.issparse(X) else X
        entries, length = ranks.first(
            (max(1, values.size / X.shape[0]), np.square(values, dtype=float).sum() / X.shape[0])
        )
        outputs, own_rows = len(classes) if classes and len(classes) > 2 else 1, rows / sharers
        share.repeats = int(max(1, min(FEWEST_ROWS, CHEAP_WORK / (MANY_EPOCHS * entries * outputs)) / own_rows))
        own_rows *= share.repeats
        epochs = self.epochs or _epochs(own_rows, data.width, entries * outputs)
        batch_size = _batch_size(own_rows, data.width if penalty else 0, entries)

        model = LinearModel(loss, data.width, outputs, device=ranks.device, dtype=getattr(torch, X.dtype.name))
        method = "adagrad" if estimator.solver == "auto" else estimator.solver
        optimizer = new_optimizer(method, model.weight, model.bias, 0)
        decay = penalty / rows / coordinates.scale.astype(float) ** 2
        set_decay(optimizer, torch.from_numpy(decay))
        # Adagrad's first steps are of the rate's size in every weight, and should move a score by about 1.
        rate = 1 / sqrt(1 + length)
        if method != "adagrad":
            rate = ranks.first(suggest_lr(model, optimizer, share, batch_size=batch_size, seed=self.seed))
        for group in optimizer.param_groups:
            group["lr"] = float(rate)
        penalties = {f"--{name}": getattr(estimator, name, None) for name in ("C", "alpha")}
        optimizer.param_groups[0] |= {
            **self.named,
            **penalties,
            "--balanced": self.learner.balanced,
            "--epochs": epochs,
        }

        add_up = self._add_up if sharers > 1 else lambda array: None
        newton = partial(_by_newton, Finishing(loss, replace(share, repeats=1), rows, decay, add_up))
        narrow = estimator.solver == "auto" and affordable(loss, rows / sharers, data.width, outputs, entries, dense)
        numbers = _number_columns(data)
        if (
            estimator.solver == "auto"
            and not narrow
            and len(numbers)
            and affordable(loss, rows / sharers, len(numbers), outputs, 0, True)
        ):
            # A wide table's numbers are what descent finds hard, so it starts from the best model of those alone.
            start = newton(np.zeros((outputs, len(numbers))), np.zeros(outputs), numbers)
            model.weight.data[:, numbers], model.bias.data[:] = (
                torch.from_numpy(part).to(model.bias) for part in start
            )

        # The rate falls to zero. Where steps are too short to set it for each, the last ones are averaged instead.
        long_steps = batch_size * entries * outputs >= LONG_STEP
        steps = sum(ceil((span.stop - span.start) * share.repeats / batch_size) for span in spans)
        history = fit(
            *(model, optimizer, share, None, epochs, batch_size),
            seed=self.seed,
            scheduler=LinearLR(optimizer, 1, 0, epochs * (steps if long_steps else 1)),
            scheduler_interval="step" if long_steps else "epoch",
            average=0 if long_steps else epochs - epochs // 4,
            callbacks=callbacks,
            checkpoint=checkpoint,
            resume=self.resume,
            distributed=ranks.size > 1,
        )
        weight, bias = (p.detach().cpu().double().numpy() for p in (model.weight, model.bias))
        if narrow:
            weight, bias = newton(weight, bias)
        self._hand_over(weight, bias, coordinates, estimator)
        estimator.n_iter_, estimator.n_samples_seen_ = history.epochs, float(rows)
        return estimator.set_params(solver=method)

    def _add_up(self, array: NDArray[np.float64]) -> None:
        self.ranks.add_up(total := torch.from_numpy(array).to(self.ranks.device))
        array[...] = total.cpu().numpy()

    def _hand_over(self, weight: Any, bias: Any, coordinates: _Coordinates, estimator: Any) -> None:
        """Give the estimator the weights of the features and targets as they are."""
        weight = weight / coordinates.scale
        bias = bias - (weight * coordinates.centre).sum(1)
        estimator.n_features_in_ = self.data.width
        if classes := self.data.model.target.classes:
            estimator.coef_, estimator.intercept_, estimator.classes_ = weight, bias, np.arange(len(classes))
        else:
            centre, scale = self.data.targets.centre_and_scale()
            estimator.coef_, estimator.intercept_ = weight[0] * scale, float(bias[0] * scale + centre)
