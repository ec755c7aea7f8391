"""From a file to a saved model. The steps are the same whether the rows are in memory or in shards on disk:

split the rows → choose the penalty → fit → calibrate and score on the held-out rows → fit all the rows → save.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchgd import report
from torchgd.history import Callback
from torchgd.matrix.arrays import Weights
from torchgd.report import summary
from torchgd.runtime.devices import choose_device
from torchgd.runtime.ranks import ALONE, Ranks, launched, under_torchrun
from torchgd.tables.messages import option
from torchgd.tables.model.inspection import influential
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.read.table import Table
from torchgd.tables.scores.scoring import ClassScore, Score
from torchgd.tables.shards.shard_file import ShardSource
from torchgd.tables.train import destination, diagnostics, evaluation, fitting
from torchgd.tables.train.calibrating import HeldOutCalibration
from torchgd.tables.train.checkpoint import FOLDING, FitCheckpoint, check_checkpoints, suited_to_checkpoints
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import TAKEN_BY, Learner, Streaming
from torchgd.tables.train.sources import EncodedRows, MemorySource, TableSource
from torchgd.tables.train.streaming import can_stream, must_stream, stream_unasked
from torchgd.tables.train.tuning import cross_validated, with_penalty

if TYPE_CHECKING:
    from torchgd.report.tensorboard import TensorBoard


@dataclass
class Training:
    """One run of `torchgd train`.

    Attributes:
        data: a file, or a table that was made in Python.
        out: where to save the model. With `default_out`, None stands for a new file named after the input.
        test: a file to score on, in place of held-out rows.
        logdir: for TensorBoard.
    """

    data: Path | Table
    recipe: Recipe
    learner: Learner
    streaming: Streaming
    notes: Notes
    out: Path | None = None
    default_out: bool = False
    test: Path | Table | None = None
    logdir: Path | None = None

    def __post_init__(self) -> None:
        split = self.recipe.split
        has_test = self.test is not None
        if has_test and not self.learner.needs_calibration:
            split = replace(split, holdout=0.0)
        self.recipe = replace(self.recipe, regression=self.learner.regression, split=split, calibration_only=has_test)
        self._name = self.data.resolve().name if isinstance(self.data, Path) else "table"
        self._board: TensorBoard | None = None
        self._test_rows: evaluation.LabelledFile | None = None

    def run(self) -> TableModel:
        """Train, save and log. Of torchrun's processes only the first saves, and has a `report` with the scores."""
        if self.learner.device != "auto":  # which needs the data's size
            choose_device(self.learner.device)
        streamed = must_stream(self.data, self.recipe, self.learner, self.streaming, self.notes)
        with self.notes.on_warnings(), self._processes() as ranks:
            with ranks.together():
                if ranks.rank == 0:
                    self._check_paths()
            model, score = self._train_streamed(ranks) if streamed else self._train_in_memory()
        if ranks.rank == 0:
            self._conclude(model, score)
        return model

    def _destination(self) -> Path | None:
        return self.out or (destination.free_name(self._name) if self.default_out else None)

    def _check_paths(self) -> None:
        if out := self._destination():
            destination.check_destination(out)
        check_checkpoints(self.streaming, out)
        if isinstance(self.test, Path) and not self.test.exists():
            raise FileNotFoundError(f"{self.test} does not exist")

    @contextmanager
    def _processes(self) -> Iterator[Ranks]:
        if not under_torchrun():
            yield ALONE
            return
        with launched(choose_device(self.learner.device)) as ranks:
            self.learner = replace(self.learner, device=str(ranks.device))  # type: ignore[arg-type]
            yield ranks

    def _train_in_memory(self) -> tuple[TableModel, Score]:
        try:
            return self._train(MemorySource(self.data, self.recipe, self.notes))
        except MemoryError:
            if not can_stream(self.data):
                raise
        stream_unasked(self.data, self.learner, self.notes)  # out here, the failed attempt's arrays have been let go
        return self._train_streamed(ALONE)

    def _train_streamed(self, ranks: Ranks) -> tuple[TableModel, Score]:
        from torchgd.tables.shards.opening import open_shards

        assert isinstance(self.data, Path)
        with ranks.together():
            recipe = suited_to_checkpoints(self.recipe, self.streaming) if ranks.rank == 0 else self.recipe
        folds_punctuation, old_width = ranks.first((recipe.folds_punctuation, recipe.old_width))
        self.recipe = replace(self.recipe, folds_punctuation=folds_punctuation, old_width=old_width)
        with open_shards(self.data, self.recipe, self.streaming.cache, ranks, self.notes) as source:
            return self._train(source)

    def _train(self, source: TableSource) -> tuple[TableModel, Score]:
        """The model of all the rows, and the first fit's score on the held-out ones."""
        recipe = self.recipe
        learner = self.learner.for_target(source.target.classes is None)
        training, held = source.split()
        self._begin(source, training, held)

        started = time.perf_counter()
        is_calibrated = len(held) > 0 and learner.needs_calibration
        unscored = source.everything() if recipe.calibration_only else training
        self._guess = unscored.usual_target()
        if learner.needs_cross_validation:
            assert isinstance(source, MemorySource)
            learner = cross_validated(learner, unscored, source.folds(), is_calibrated, recipe.split.seed, self.notes)
        fit = self._fit(learner, source, training)
        score = evaluation.score(fit.model, [])
        if len(held):
            calibrating = HeldOutCalibration(fit.model, training, held) if is_calibrated else None
            if not recipe.calibration_only:
                score = self._score(fit.model, source, training, held, calibrating)
            del training, held, unscored  # to make room for the features of all the rows
            fit = self._fit(learner, source, source.everything(), fit.model.fitted.linear, is_refit=True)
            if calibrating:
                fit.model.calibration = calibrating.for_final(fit.model, source)
                self.notes.add(calibrating.notes())
        seconds = time.perf_counter() - started

        model = fit.model
        model.means = source.means().astype(np.float32)
        model.training = self._settings(fit.learner, source)
        self.notes.add(diagnostics.warning_signs(model, source.everything()))
        model.report = _record(fit, source, seconds)
        return model, score

    def _begin(self, source: TableSource, training: EncodedRows, held: EncodedRows) -> None:
        """Say what will be done, and find any fault at the top of the test file before the long work."""
        name = self.data if isinstance(self.data, Path) else self.data.source
        self.notes.say(f"{name}: " + source.describe_task(training, self.recipe.regression))
        if source.split_note and len(held):
            self.notes.say(source.split_note)
        with training.ranks.together():
            if self.test is not None and training.ranks.rank == 0:
                self._test_rows = evaluation.LabelledFile(training.model, self.test, self.recipe.reading, self.notes)

    def _score(
        self,
        model: TableModel,
        source: TableSource,
        training: EncodedRows,
        held: EncodedRows,
        calibrating: HeldOutCalibration | None,
    ) -> Score:
        """On all the ranks' held-out rows."""
        if classes := model.target.classes:
            self.notes.add(diagnostics.absent_classes(classes, training.sizes, held.sizes))
        if not (self.recipe.split.group or self.recipe.split.time):
            self.notes.add(diagnostics.repeating_identifiers(source.roles))
        first, *others = held.ranks.gather(evaluation.score(model, held, calibrating.by_fold if calibrating else ()))
        return sum(others, first)

    def _fit(
        self,
        learner: Learner,
        source: TableSource,
        rows: EncodedRows,
        start: Weights | None = None,
        is_refit: bool = False,
    ) -> fitting.FittedModel:
        learner = with_penalty(learner, rows)
        seed, epochs = self.recipe.split.seed, self.streaming.epochs
        callbacks: list[Callback] = []
        if self.logdir and not is_refit:
            classes = source.target.classes and [source.target.classes[index] for index in np.flatnonzero(rows.sizes)]
            name = f"{self._name}-{learner.model}"
            self._board = report.TensorBoard(self.logdir, name, classes=classes, dataset=self._name, seed=seed)
            callbacks.append(self._board)
        if self.notes.show:
            callbacks.append(report.ProgressBar("on all rows" if is_refit else str(learner.model)))
        checkpoint = self._checkpoint(learner, source, is_refit)
        settings = fitting.settings_of(learner, seed, epochs)
        if rows.streamed and len(rows) < source.rows:  # it is not saved, and the fit on all the rows goes on from it
            settings = replace(settings, scores_only=True)
        fit = fitting.fit(learner, rows, settings, callbacks, start, checkpoint)
        if fit.solution and (epochs or not fit.solution.converged):
            ending = "converged" if fit.solution.converged else "ended" if epochs else "stopped"
            which = "fit on all rows" if is_refit else "fit"
            subject = f"The {which}" if epochs else f"Warning: the {which}"
            self.notes.add([f"{subject} {ending} {fitting.shortfall(fit.solution)}"])
        return fit

    def _checkpoint(self, learner: Learner, source: TableSource, is_refit: bool) -> FitCheckpoint | None:
        path = self.streaming.checkpoints[1 if is_refit else 0]
        if not (path and isinstance(source, ShardSource)):
            return None
        options = {name: getattr(learner, name) for name in ("model", *TAKEN_BY)} | vars(self.recipe.split)
        options |= {"target": source.target.column, "epochs": self.streaming.epochs}
        settings: dict[str, object] = {option(name): value for name, value in options.items()}
        return FitCheckpoint(path, settings | {FOLDING: self.recipe.folds_punctuation}, source, self.notes)

    def _settings(self, learner: Learner, source: TableSource) -> dict[str, Any]:
        """What the model file keeps of how it was trained."""
        split = self.recipe.split
        given = {"cv": self.learner.cv, "group": split.group, "time": split.time, "epochs": self.streaming.epochs}
        given |= {"stream": isinstance(source, ShardSource)}
        return {
            **learner.given(),
            **{name: value for name, value in given.items() if value},
            **{"file": self._name, "rows": source.rows, "holdout": split.holdout, "seed": split.seed},
        }

    def _conclude(self, model: TableModel, score: Score) -> None:
        """Saving comes first, so that neither a fault far down the test file nor the log can cost the training."""
        if out := self._destination():
            destination.save_trained(model, out)
        try:
            score = evaluation.score(model, self._test_rows) if self._test_rows else score
        except (ValueError, OSError):
            self.notes.say(f"Saved {out}, without a score" if out else "")
            raise
        if not score.rows:
            self.notes.say("No rows are held out, so there is no score", "yellow")
        figures = evaluation.figures(model, score, self._guess)
        model.report |= {"test_rows": score.rows, **figures, "notes": self.notes.told, "out": out and str(out)}
        if self._board:
            curve = score.curve_rows(model.calibration) if isinstance(score, ClassScore) else None
            measures = {name: figures[name] for name in summary.MEASURES if figures.get(name) is not None}
            self._board.log_summary(measures, self.sections(model.report), curve)
        model.report["run_dir"] = str(self._board.folder) if self._board and self._board.folder else None

    def sections(self, record: dict[str, Any]) -> list[summary.Section]:
        """A model's `report` as tables."""
        title = evaluation.score_title(record["test_rows"], self.test if isinstance(self.test, Path) else None)
        return summary.training_sections(title, record)


def _record(fit: fitting.FittedModel, source: TableSource, seconds: float) -> dict[str, Any]:
    """The start of what --json prints."""
    model, learner, solution = fit
    X, _ = source.everything().read(0)
    penalties = {"C": learner.C, "alpha": learner.alpha}
    ending = {}
    if solution:  # a solver may give NumPy's scalars, which JSON does not take
        ending = {"converged": bool(solution.converged), "gap": solution.gap, "passes": int(solution.passes)}
    return {
        "model": str(learner.model),
        "task": "classification" if model.target.classes else "regression",
        "target": model.target.column,
        "rows_read": source.rows_read,
        "train_rows": source.rows,
        "split": source.split_note,
        **{name: value for name, value in penalties.items() if value is not None},
        **ending,
        "columns": source.columns(),
        "features": X.shape[1],
        "influential": influential(model, X),
        "train_seconds": seconds,
    }
