"""From a file to a saved model. The steps are the same whether the rows are in memory or in shards on disk:

split the rows → choose the penalty → fit → calibrate and score on the held-out rows → fit all the rows → save.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchgd import report
from torchgd.data.features.roles import FEW
from torchgd.data.readers.reading import read_table
from torchgd.data.readers.table import SAMPLE_ROWS, Table, listed
from torchgd.devices import choose_device
from torchgd.history import Callback
from torchgd.matrix.arrays import Weights
from torchgd.pipeline import destination, diagnostics, evaluation, fitting
from torchgd.pipeline.checkpoint import FitCheckpoint
from torchgd.pipeline.inspection import influential
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.notes import Notes
from torchgd.pipeline.options import TAKEN_BY, Kind, Learner, Streaming, flag, under_torchrun
from torchgd.pipeline.scoring import ClassScore, Score
from torchgd.pipeline.shards.cache import can_stream
from torchgd.pipeline.shards.conversion import Recipe
from torchgd.pipeline.shards.source import ShardSource, open_shards
from torchgd.pipeline.sources import EncodedRows, MemorySource, OneProcess, Processes, Source
from torchgd.pipeline.streaming import must_stream, stream_unasked
from torchgd.pipeline.tuning import cross_validated, with_penalty
from torchgd.report import summary

if TYPE_CHECKING:
    from torchgd.report.tensorboard import TensorBoard


@dataclass
class Outcome:
    """A finished training.

    Attributes:
        model: of all the rows that have a target.
        record: what --json prints.
        sections: the same as tables.
    """

    model: TableModel
    record: dict[str, Any]
    sections: list[summary.Section] = field(default_factory=list)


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
        if self.test is not None:
            split = replace(split, holdout=split.holdout * self.learner.needs_calibration, calibration_only=True)
        self.recipe = replace(self.recipe, regression=self.learner.regression, split=split)
        self._name = self.data.resolve().name if isinstance(self.data, Path) else "table"
        self._board: TensorBoard | None = None
        self._test_rows: evaluation.LabelledFile | None = None

    def run(self) -> Outcome:
        """Train, save and log. Of torchrun's processes only the first saves and reports."""
        streamed = must_stream(self.data, self.recipe, self.learner, self.streaming, self.notes)
        with self.notes.on_warnings(), self._processes() as ranks:
            with ranks.together():
                if ranks.rank == 0:
                    destination.check_destinations(self._destination(), self.streaming)
                    if isinstance(self.test, Path) and not self.test.exists():
                        raise FileNotFoundError(f"{self.test} does not exist")
            try:
                outcome, score = self._train(streamed, ranks)
            except MemoryError:
                if streamed or not (isinstance(self.data, Path) and can_stream(self.data)):
                    raise
                outcome = None
            if outcome is None:  # out here, where the failed attempt's arrays have been let go
                stream_unasked(self.data, self.learner, self.notes)
                outcome, score = self._train(True, ranks)
        return self._conclude(outcome, score) if ranks.rank == 0 else outcome

    def _destination(self) -> Path | None:
        return self.out or (destination.free_name(Path(self._name)) if self.default_out else None)

    @contextmanager
    def _processes(self) -> Iterator[Processes]:
        if not under_torchrun():
            yield OneProcess()
            return
        from torchgd.training.ranks import launched

        with launched(choose_device(self.learner.device)) as ranks:
            self.learner = replace(self.learner, device=str(ranks.device))
            yield ranks

    def _source(self, streamed: bool, ranks: Processes) -> AbstractContextManager[Source]:
        if streamed and isinstance(self.data, Path):
            return open_shards(self.data, self.recipe, self.streaming.cache, ranks, self.notes)
        return nullcontext(open_table(self.data, self.recipe, self.notes))

    def _train(self, streamed: bool, ranks: Processes) -> tuple[Outcome, Score]:
        """The model of all the rows, and the first fit's score on the held-out ones."""
        with self._source(streamed, ranks) as source:
            learner, split = self.learner.for_target(source.target.classes is None), self.recipe.split
            training, held = source.split()
            announce(self.data, source, training, self.recipe.regression, self.notes)
            with ranks.together():
                if self.test is not None and ranks.rank == 0:
                    test = evaluation.LabelledFile(training.model, self.test, self.recipe.reading, self.notes)
                    self._test_rows = test

            started = time.perf_counter()
            known = source.everything() if split.calibration_only else training  # all that is not to be scored
            folds = partial(source.folds, split.calibration_only)
            calibrated = bool(len(held) and source.target.classes and learner.needs_calibration)
            learner = cross_validated(learner, known, folds, calibrated, split.seed, self.notes)
            self._guess, fit = evaluation.baseline_guess(known), self._fit(learner, source, training)
            calibrations, score = [], fit.model.score([])
            if len(held):
                if calibrated:
                    calibrations = evaluation.calibrate(fit.model, held, training.sizes)
                if not split.calibration_only:
                    score = evaluation.score_held_out(fit.model, held, calibrations[1:])
                self._note_absent_classes(training)
                del training, held, known  # to make room for the features of all the rows
                fit = self._fit(learner, source, source.everything(), fit.model.fitted.linear, is_refit=True)
            seconds, model = time.perf_counter() - started, fit.model
            model.calibration = calibrations[0] if calibrations else model.calibration
            model.means, model.training = source.means().astype(np.float32), self._settings(fit.learner, source)
            return Outcome(model, self._record(fit, source, seconds)), score

    def _fit(
        self, learner: Learner, source: Source, rows: EncodedRows, start: Weights | None = None, is_refit: bool = False
    ) -> fitting.Fit:
        learner, seed, epochs = with_penalty(learner, rows), self.recipe.split.seed, self.streaming.epochs
        callbacks: list[Callback] = []
        if self.logdir and not is_refit:
            classes = source.target.classes and [source.target.classes[index] for index in np.flatnonzero(rows.sizes)]
            name = f"{self._name}-{learner.model}"
            self._board = report.TensorBoard(self.logdir, name, classes=classes, dataset=self._name, seed=seed)
            callbacks.append(self._board)
        if self.notes.show:
            callbacks.append(report.ProgressBar("on all rows" if is_refit else str(learner.model)))
        checkpoint = None
        if (path := self.streaming.checkpoints[is_refit]) and isinstance(source, ShardSource):
            agreed = {flag(name): getattr(learner, name) for name in ("model", *TAKEN_BY)}
            agreed |= {flag(name): getattr(self.recipe.split, name) for name in ("holdout", "seed", "group", "time")}
            agreed |= {"--target": source.target.column, "--epochs": epochs}
            checkpoint = FitCheckpoint(path, agreed, source.data, rows.ranks)
        fit = fitting.fit(learner, rows, fitting.settings_of(learner, seed, epochs), callbacks, start, checkpoint)
        if fit.solution and (epochs or not fit.solution.converged):
            ending = "converged" if fit.solution.converged else "ended" if epochs else "stopped"
            subject = f"{'The' if epochs else 'Warning: the'} fit{' on all rows' * is_refit}"
            self.notes.add([f"{subject} {ending} {fitting.shortfall(fit.solution)}"])
        return fit

    def _note_absent_classes(self, training: EncodedRows) -> None:
        classes = training.model.target.classes
        if classes and (absent := [classes[index] for index in np.flatnonzero(training.sizes == 0)]):
            self.notes.add([f"Only held-out rows have the class {listed(absent)}, so the score counts them as errors"])

    def _settings(self, learner: Learner, source: Source) -> dict[str, Any]:
        """What the model file keeps of how it was trained."""
        split = self.recipe.split
        given = {"cv": self.learner.cv, "group": split.group, "time": split.time, "epochs": self.streaming.epochs}
        given |= {"stream": isinstance(source, ShardSource)}
        return {
            **learner.given(),
            **{name: value for name, value in given.items() if value},
            **{"file": self._name, "rows": source.rows, "holdout": split.holdout, "seed": split.seed},
        }

    def _record(self, fit: fitting.Fit, source: Source, seconds: float) -> dict[str, Any]:
        model, learner, solution = fit.model, fit.learner, fit.solution
        X, y = source.sample()
        self.notes.add(diagnostics.leaking_columns(model, X, y))
        if learner.model == Kind.REGRESSION:
            self.notes.add(diagnostics.extreme_targets(model, source.everything()))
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
            **{name: value for name, value in penalties.items() if value is not None},
            **ending,
            "columns": describe_columns(source),
            "features": X.shape[1],
            "influential": influential(model, X),
            "train_seconds": seconds,
        }

    def _conclude(self, outcome: Outcome, score: Score) -> Outcome:
        """Saving comes first, so that neither a fault far down the test file nor the log can cost the training."""
        model, record, out = outcome.model, outcome.record, self._destination()
        if out:
            destination.save_trained(model, out)
        try:
            score = model.score(self._test_rows) if self._test_rows else score
        except (ValueError, OSError):
            self.notes.say(f"Saved {out}, without a score" if out else "")
            raise
        if not score.rows:
            self.notes.say("No rows are held out, so there is no score", "yellow")
        figures = evaluation.figures(model, score, self._guess)
        record |= {"test_rows": score.rows, **figures, "notes": self.notes.told, "out": out and str(out)}
        title = evaluation.score_title(score.rows, self.test if isinstance(self.test, Path) else None)
        outcome.sections = summary.training_sections(title, record)
        if self._board:
            curve = score.curve_rows(model.calibration) if isinstance(score, ClassScore) else None
            measures = {name: figures[name] for name in summary.MEASURES if figures.get(name) is not None}
            self._board.log_summary(measures, outcome.sections, curve)
        record["run_dir"] = str(self._board.folder) if self._board and self._board.folder else None
        model.report = record
        return outcome


def open_table(data: Path | Table, recipe: Recipe, notes: Notes) -> MemorySource:
    return MemorySource(read_table(data, recipe.reading) if isinstance(data, Path) else data, recipe, notes)


def describe_columns(source: Source) -> list[dict[str, str]]:
    return [{"name": name, "kind": role.kind, "reason": role.reason} for name, role in source.roles.items()]


def announce(data: Path | Table, source: Source, rows: EncodedRows, regression: bool | None, notes: Notes) -> None:
    """Say what the task is. `regression` is what the user asked for."""
    target = source.target
    if target.classes:
        task = f"classification: {target.column!r} has {len(target.classes):,} classes"
    else:
        task = f"regression: {target.column!r} is a number"
        values = set(rows.read(0)[1][:SAMPLE_ROWS])
        if regression is None and len(values) <= FEW and not any(value % 1 for value in values):
            task += ". If its values are classes, add --model svm"
    name = data if isinstance(data, Path) else data.source
    notes.say(f"{name}: {source.rows_read:,} rows, of which {source.rows:,} are used. The task is {task}")
