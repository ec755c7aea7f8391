"""Naive Bayes, the linear SVM and the kernel SVM on the same features: their held-out scores and their times."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchgd.report import summary
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.notes import Notes
from torchgd.tables.train import evaluation, fitting
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import Kind, Learner
from torchgd.tables.train.sources import EncodedRows, MemorySource

KERNEL_ROWS = 30_000  # the kernel SVM's time grows with the square of the rows
KERNEL_WEIGHTS = 250_000  # and with rows times classes


def compare_models(
    file: Path, recipe: Recipe, test: Path | None, notes: Notes
) -> tuple[list[dict[str, Any]], list[summary.Section]]:
    """A record for each model, and the same as tables."""
    source = MemorySource(file, replace(recipe, split=replace(recipe.split, holdout=0)) if test else recipe, notes)
    training, held = source.split()
    notes.say(f"{file}: {source.describe_task(training, regression=False)}")
    scored = list(evaluation.LabelledFile(training.model, test, recipe.reading, notes) if test else held)
    if not (test or len(held)):
        raise ValueError("no rows are held out to compare the models on. Raise --holdout, or give --test")

    records = []
    for kind in (Kind.NAIVE_BAYES, Kind.SVM, Kind.KERNEL_SVM):
        try:
            model, seconds = _timed_fit(Learner(kind), training, recipe.split.seed, notes)
        except fitting.TooLarge as error:
            notes.say(f"{kind} is left out: {error}", "yellow")
            continue
        started = time.perf_counter()
        score = evaluation.score(replace(model, calibration=None), scored)
        times = {"train_seconds": seconds, "predict_seconds": time.perf_counter() - started}
        figures = evaluation.figures(model, score, training.usual_target())
        records.append({"model": str(kind), "train_rows": len(training), "test_rows": score.rows, **figures, **times})

    title = evaluation.score_title(score.rows, test)
    ranking = summary.ranking_section(
        title, records, training="{train_seconds:.2f} s", scoring="{predict_seconds:.2f} s"
    )
    return records, [summary.columns_section(source.columns()), ranking]


def _timed_fit(learner: Learner, rows: EncodedRows, seed: int, notes: Notes) -> tuple[TableModel, float]:
    if learner.model == Kind.KERNEL_SVM and (len(rows) > KERNEL_ROWS or len(rows) * len(rows.sizes) > KERNEL_WEIGHTS):
        raise fitting.TooLarge(
            f"it would be slow on this many rows and classes. To run it: train --model {learner.model}"
        )
    notes.say(f"Fitting {learner.model}")
    X, y = rows.read(0)
    settings = fitting.settings_of(learner, seed)
    few = np.union1d(np.unique(y, return_index=True)[1], np.arange(min(len(y), 50)))
    with warnings.catch_warnings(action="ignore"):  # untimed, so that no model is charged for loading its code
        fitting.fit(learner, EncodedRows.of(rows.model, X[few], y[few]), settings)
    with notes.on_warnings():
        started = time.perf_counter()
        return fitting.fit(learner, rows, settings).model, time.perf_counter() - started
