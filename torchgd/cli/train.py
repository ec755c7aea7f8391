"""`torchgd train`."""

import itertools
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from torchgd.cli import file_options, options
from torchgd.cli.learner import Kind, Learner

if TYPE_CHECKING:
    from torchgd.cli.trial import Trial
    from torchgd.data.layout import Reading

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
    from torchgd.cli.preloading import preloading
    from torchgd.cli.trial import Trial, describe_columns, open_examples, show
    from torchgd.report import summary
    from torchgd.report.terminal import note

    out = _checked_destination(out) if out else _free_name(file)
    told: list[str] = []
    regression = None if learner.model is None else learner.model == Kind.REGRESSION
    with preloading(file, target) as wait:
        examples = open_examples(file, target, reading, told, regression=regression, **columns)
        learner = learner.for_target(examples.target.classes is None)
        if test or any(role.kind == "text" for role in examples.roles.values()):
            wait()
        trial = Trial.of(examples, test, reading, holdout, seed, told)

    from torchgd.data.model_file import save
    from torchgd.report import ProgressBar
    from torchgd.report.tensorboard import TensorBoard, log_summary, new_run_folder

    start = time.perf_counter()
    if learner.cv:
        learner = learner.with_C(*trial.train, seed)
        note(f"Cross-validation chose C = {learner.C:.4g}")
    name = f"{file.resolve().name}-{learner.model}"
    board = TensorBoard(logdir, name, classes=examples.target.classes, dataset=file.name, seed=seed)
    estimator = learner.fit(*trial.train, seed, [board, ProgressBar(str(learner.model))])
    folder = board.folder if hasattr(board, "folder") else new_run_folder(logdir, name)
    scores, title = trial.score(estimator), trial.title
    if len(trial.train[1]) < len(examples.rows):
        del trial  # its matrices, before the next are made
        trial = Trial.of(examples, None, reading, 0, seed, told)
        estimator = learner.fit(*trial.train, seed, [ProgressBar("on all rows")])
    elif not scores:
        note("No rows are held out, so there is no score", "yellow")
    seconds = time.perf_counter() - start
    save(replace(trial.model, estimator=estimator), out)

    record = {
        "model": str(learner.model),
        "task": "classification" if examples.target.classes else "regression",
        "target": examples.target.column,
        "rows_read": len(examples.table),
        "train_rows": len(examples.rows),
        "test_rows": scores.pop("rows", 0),
        **scores,
        **{
            key: value for key in ("C", "alpha") if (value := getattr(estimator, key, None)) not in (None, float("inf"))
        },
        "columns": describe_columns(examples),
        "features": trial.train[0].shape[1],
        "influential": _influential(trial, estimator),
        "train_seconds": seconds,
        "notes": told,
        "out": str(out),
        "run_dir": str(folder),
    }
    sections = [summary.columns_section(record["columns"]), *(summary.score_sections(title, record) if scores else ())]
    if record["influential"]:
        sections.append(summary.influence_section(record["influential"]))
    figures = {key: scores[key] for key in ("accuracy", "r2", "rmse") if scores.get(key) is not None}
    log_summary(folder, figures, sections)
    show(record, sections, as_json)
    note(f"\nSaved {out}, trained on all {len(examples.rows):,} rows. TensorBoard's log is in {folder}")


def _influential(trial: "Trial", estimator: Any) -> list[dict[str, Any]]:
    """Empty for a model without a weight for each feature."""
    from torchgd.data.encoding import feature_name, usual_steps
    from torchgd.report.scores import influential

    if hasattr(estimator, "feature_log_prob_"):
        weights = estimator.feature_log_prob_ - estimator.feature_log_prob_.mean(0)
    elif (weights := getattr(estimator, "coef_", None)) is None:
        return []
    features, classes = trial.model.features, trial.model.target.classes
    return influential(weights, usual_steps(features, trial.train[0]), classes, partial(feature_name, features))


def _checked_destination(out: Path) -> Path:
    """Fail before the training and not after it, and never replace anything but a model."""
    if out.exists():
        from torchgd import storage
        from torchgd.data.model_file import KIND

        if not (out.is_file() and (out.stat().st_size == 0 or storage.holds(out, KIND))):
            raise ValueError(f"--out {out} exists and is not a torchgd model, so it is left alone. Choose another name")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(f"the model cannot be saved as {out}: {out.parent} is not a folder that can be written to")
    return out


def _free_name(file: Path) -> Path:
    stem = file.resolve().name.partition(".")[0] or "model"
    names = (Path(f"{stem}{f'-{count}' * (count > 1)}.safetensors") for count in itertools.count(1))
    return _checked_destination(next(name for name in names if not name.exists()))
