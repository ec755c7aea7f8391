"""`torchgd train`."""

import itertools
import os
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options
from torchgd.cli.learner import Kind, Learner

if TYPE_CHECKING:
    from torchgd.cli.trial import Trial
    from torchgd.data.examples import Examples
    from torchgd.data.layout import Reading
    from torchgd.data.model import TableModel

MANY_ROWS = 100_000
Out = Annotated[Path | None, Option(metavar="MODEL", show_default="FILE's name", help="Where to save the model.")]


@file_options.grouped(learner=Learner, columns=file_options.columns, reading=file_options.reading)
def command(
    file: file_options.File,
    learner: Learner,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.Target = None,
    out: Out = None,
    test: file_options.Test = None,
    holdout: file_options.Holdout = file_options.DEFAULT_HOLDOUT,
    seed: file_options.Seed = 0,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Train a model on your own file, score it on rows that it has not seen, and save it."""
    from torchgd.cli.overlap import preloading
    from torchgd.cli.trial import Trial, describe_columns, open_examples, show, telling_warnings
    from torchgd.report import summary
    from torchgd.report.terminal import note

    told: list[str] = []
    regression = None if learner.model is None else learner.model == Kind.REGRESSION
    with preloading(file, target) as wait:
        examples = open_examples(file, target, reading, told, regression=regression, **columns)
        learner = learner.for_target(examples.target.classes is None)
        if test or any(role.kind == "text" for role in examples.roles.values()):
            wait()
        trial = Trial.of(examples, test, reading, holdout, seed, told)
        # Its solver takes a thread for each output, so a linear SVM of two classes leaves the other cores idle.
        idle_cores = learner.model == Kind.SVM and len(examples.target.classes or ()) == 2
        large_refit = len(examples.rows) > len(trial.train[1]) >= MANY_ROWS
        whole = examples.prepare(examples.rows) if idle_cores and large_refit else None

    from torchgd.data.model_file import save
    from torchgd.report.tensorboard import TensorBoard, log_summary, new_run_folder

    out = _checked_destination(out or _free_name(file))
    start, name = time.perf_counter(), f"{file.resolve().name}-{learner.model}"
    board = TensorBoard(logdir, name, classes=examples.target.classes, dataset=file.name, seed=seed)
    with telling_warnings(told):
        if learner.cv:
            learner = learner.with_C(*trial.train, seed)
            note(f"Cross-validation chose C = {learner.C:.4g}")
        scores, model, X = _score_and_refit(learner, examples, trial, whole, seed, board)
    seconds = time.perf_counter() - start
    save(model, out)
    folder = board.folder if hasattr(board, "folder") else new_run_folder(logdir, name)
    if not scores:
        note("No rows are held out, so there is no score", "yellow")

    record = {
        "model": str(learner.model),
        "task": "classification" if examples.target.classes else "regression",
        "target": examples.target.column,
        "rows_read": len(examples.table),
        "train_rows": len(examples.rows),
        "test_rows": scores.pop("rows", 0),
        **scores,
        **{
            key: value
            for key in ("C", "alpha")
            if (value := getattr(model.estimator, key, None)) not in (None, float("inf"))
        },
        "columns": describe_columns(examples),
        "features": X.shape[1],
        "influential": _influential(model, X),
        "train_seconds": seconds,
        "notes": told,
        "out": str(out),
        "run_dir": str(folder),
    }
    sections = [
        summary.columns_section(record["columns"]),
        *(summary.score_sections(trial.title, record) if scores else ()),
    ]
    if record["influential"]:
        sections.append(summary.influence_section(record["influential"]))
    figures = {key: scores[key] for key in ("accuracy", "r2", "rmse") if scores.get(key) is not None}
    log_summary(folder, figures, sections)
    show(record, sections, as_json)
    note(f"\nSaved {out}, trained on all {len(examples.rows):,} rows. TensorBoard's log is in {folder}")


def _score_and_refit(
    learner: Learner,
    examples: "Examples",
    trial: "Trial",
    whole: tuple["TableModel", Any] | None,
    seed: int,
    board: Any,
) -> tuple[dict[str, Any], "TableModel", Any]:
    """The trial's scores; and the model of all the rows, with their matrix.

    Args:
        whole: all the rows, prepared, to fit them at the same time as the trial's.
    """
    from torchgd.cli.overlap import fitting_meanwhile
    from torchgd.data.examples import take

    def fit_all(callbacks: list[Any], label: str = "") -> tuple["TableModel", Any]:
        model, X = whole or examples.prepare(examples.rows)
        X = take(X, examples.rows)
        return replace(model, estimator=learner.fit(X, examples.y[examples.rows], seed, callbacks, label)), X

    held_out = len(trial.train[1]) < len(examples.rows)
    afterwards = nullcontext(partial(fit_all, [], "on all rows"))
    with fitting_meanwhile(fit_all) if whole else afterwards as refit:
        estimator = learner.fit(*trial.train, seed, [board], str(learner.model))
        scores = trial.score(estimator)
        model, X = refit() if held_out else (replace(trial.model, estimator=estimator), trial.train[0])
    return scores, model, X


def _influential(model: "TableModel", X: Any) -> list[dict[str, Any]]:
    """Empty for a model without a weight for each feature."""
    from torchgd.data.encoding import feature_name, usual_steps
    from torchgd.report.scores import influential

    estimator = model.estimator
    if hasattr(estimator, "feature_log_prob_"):
        weights = estimator.feature_log_prob_ - estimator.feature_log_prob_.mean(0)
    elif (weights := getattr(estimator, "coef_", None)) is None:
        return []
    features, classes = model.features, model.target.classes
    return influential(weights, usual_steps(features, X), classes, partial(feature_name, features))


def _checked_destination(out: Path) -> Path:
    """Fail before the training and not after it, and never replace anything but a model."""
    from torchgd import storage
    from torchgd.data.model_file import KIND

    if out.exists() and not (out.is_file() and (out.stat().st_size == 0 or storage.holds(out, KIND))):
        raise ValueError(f"--out {out} exists and is not a torchgd model, so it is left alone. Choose another name")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(f"the model cannot be saved as {out}: {out.parent} is not a folder that can be written to")
    return out


def _free_name(file: Path) -> Path:
    stem = file.resolve().name.partition(".")[0] or "model"
    names = (Path(f"{stem}{f'-{count}' * (count > 1)}.safetensors") for count in itertools.count(1))
    return next(name for name in names if not name.exists())
