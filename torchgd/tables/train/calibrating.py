"""Giving a classifier probabilities: calibrate the first fit on the held-out rows, and carry that to the final one."""

from collections.abc import Iterator

import numpy as np

from torchgd.matrix.arrays import Indices, Vector
from torchgd.tables.model.table_model import BLOCK_CELLS, TableModel
from torchgd.tables.scores.calibration import CALIBRATION_ROWS, Calibration, Calibrator, ScoredRows, with_class_shares
from torchgd.tables.train.examples import take
from torchgd.tables.train.sources import EncodedRows, TableSource
from torchgd.tables.train.splits import FOLDS

MEAN_ROWS = 2000  # show a mean probability to within about half a percent


class HeldOutCalibration:
    """The calibration of one training, from its first model and the rows that this has not seen.

    Attributes:
        is_held_out: false if those rows lack a second class that it knows. The final model's own rows then serve.
        by_fold: for each fold of the held-out rows, a calibration that has not seen it. Row i is in fold i mod FOLDS.
    """

    def __init__(self, first: TableModel, training: EncodedRows, held: EncodedRows) -> None:
        self._sizes = training.sizes + held.sizes
        self._known = training.sizes > 0
        self.is_held_out = np.count_nonzero(held.sizes[self._known]) > 1
        self.by_fold: list[Calibration] = []
        if self.is_held_out:
            unseen, places = _sample(first, held, CALIBRATION_ROWS, self._known)
            calibrator = Calibrator(unseen, self._sizes)
            self._calibration = calibrator.fitted()
            self.by_fold = [calibrator.fitted(np.flatnonzero(places % FOLDS != fold)) for fold in range(FOLDS)]
            self._on_held = self._separation(first, held)
            self._on_trained = self._separation(first, training)

    def for_final(self, final: TableModel, source: TableSource) -> Calibration:
        seen, _ = _sample(final, source.everything(), MEAN_ROWS, self._sizes > 0)
        in_sample = Calibrator(seen, self._sizes).fitted()
        if not self.is_held_out or self._is_overconfident(seen, in_sample):
            return with_class_shares(in_sample, seen, self._sizes, optimism=0.0)
        # A model that learns rows by heart does better on its training rows, and on the held-out ones once it has seen
        # them. The first alone may be luck, and the second alone a change over time.
        on_seen = np.minimum(self._on_trained, self._separation(final, source.held_in_everything()))
        optimism = float(np.nanmax(on_seen - self._on_held, initial=0))
        return with_class_shares(self._calibration, seen, self._sizes, optimism)

    def notes(self) -> Iterator[str]:
        if not self.is_held_out:
            yield (
                "The held-out rows have too few classes to calibrate on. So the probabilities are fitted to rows that "
                "the model has seen, and may be too confident"
            )

    def _is_overconfident(self, seen: ScoredRows, in_sample: Calibration) -> bool:
        """The final model's scores may be far wider than the first's, and no row deserves more trust than its own."""
        gain = seen.log_loss(self._calibration, self._sizes) - seen.log_loss(in_sample, self._sizes)
        by_chance = np.log(len(seen.y)) / len(seen.y)  # the Bayesian information criterion, for two parameters
        return in_sample.scale < self._calibration.scale and gain > by_chance

    def _separation(self, model: TableModel, rows: EncodedRows) -> Vector:
        return _sample(model, rows, MEAN_ROWS, self._known)[0].separation(self._calibration, self._sizes)


def _sample(model: TableModel, rows: EncodedRows, count: int, classes: np.ndarray) -> tuple[ScoredRows, Indices]:
    """The scores of about `count` of the rows of these classes, more if some are rare; and their places."""
    count = min(count, BLOCK_CELLS // len(classes))
    even = np.maximum(1, count // len(classes)) / np.maximum(rows.sizes, 1)
    rates = np.where(classes, np.maximum(count / len(rows), even), 0)
    random = np.random.default_rng(rows.ranks.rank)
    # Shards are random samples, so the first few have enough rows unless a class is rare.
    share = min(1, max(rates.max(), 1 / max(1, rows.shards)))
    rows_left = share * len(rows) / rows.ranks.size if share < 1 else np.inf
    parts = []
    for X, y in rows:
        chosen = np.flatnonzero(random.random(len(y)) < rates[y] / share)
        if len(chosen):
            parts.append((model.scores(take(X, chosen)), y[chosen], chosen))
        rows_left -= len(y)
        if rows_left <= 0:
            break
    parts = [part for own in rows.ranks.gather(parts) for part in own]
    scores, y, places = map(np.concatenate, zip(*parts, strict=True))
    return ScoredRows(scores, y), places
