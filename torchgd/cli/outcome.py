"""The end of `torchgd train`: where the model goes, and what is said about it."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgd.cli.learner import Learner
    from torchgd.data.features.roles import Role
    from torchgd.pipeline.model import TableModel
    from torchgd.report.tensorboard import TensorBoard


@dataclass
class Outcome:
    """A finished training.

    Attributes:
        model: of all the `rows` that have a target.
        X: those rows' matrix, or a sample of it.
        scores: on the rows that `title` names; empty if none were held out.
    """

    model: "TableModel"
    X: Any
    roles: Mapping[str, "Role"]
    rows_read: int
    rows: int
    scores: dict[str, Any]
    title: str
    seconds: float


def new_board(file: Path, learner: "Learner", classes: list[str] | None, logdir: Path, seed: int) -> "TensorBoard":
    from torchgd.report.tensorboard import TensorBoard

    return TensorBoard(logdir, f"{file.resolve().name}-{learner.model}", classes=classes, dataset=file.name, seed=seed)


def conclude(outcome: Outcome, learner: "Learner", out: Path, board: Any, told: list[str], as_json: bool) -> None:
    """Save the model, and report on it."""
    from torchgd.cli.trial import describe_columns, show
    from torchgd.pipeline.model_file import save
    from torchgd.report import summary
    from torchgd.report.terminal import note

    model, scores = outcome.model, dict(outcome.scores)
    save(model, out)
    if not scores:
        note("No rows are held out, so there is no score", "yellow")

    record = {
        "model": str(learner.model),
        "task": "classification" if model.target.classes else "regression",
        "target": model.target.column,
        "rows_read": outcome.rows_read,
        "train_rows": outcome.rows,
        "test_rows": scores.pop("rows", 0),
        **scores,
        **{
            key: value
            for key in ("C", "alpha")
            if (value := getattr(model.estimator, key, None)) not in (None, float("inf"))
        },
        "columns": describe_columns(outcome.roles),
        "features": outcome.X.shape[1],
        "influential": _influential(model, outcome.X),
        "train_seconds": outcome.seconds,
        "notes": told,
        "out": str(out),
    }
    sections = [
        summary.columns_section(record["columns"]),
        *(summary.score_sections(outcome.title, record) if scores else ()),
    ]
    if record["influential"]:
        sections.append(summary.influence_section(record["influential"]))
    figures = {key: scores[key] for key in ("accuracy", "r2", "rmse") if scores.get(key) is not None}
    board.log_summary(figures, sections)
    record["run_dir"] = board.folder and str(board.folder)
    show(record, sections, as_json)
    logged = f" TensorBoard's log is in {board.folder}" if board.folder else ""
    note(f"\nSaved {out}, trained on all {outcome.rows:,} rows.{logged}")


def _influential(model: "TableModel", X: Any) -> list[dict[str, Any]]:
    """Empty for a model without a weight for each feature."""
    from torchgd.data.features.encoding import feature_name, usual_steps
    from torchgd.report.scores import influential

    estimator = model.estimator
    if hasattr(estimator, "feature_log_prob_"):
        weights = estimator.feature_log_prob_ - estimator.feature_log_prob_.mean(0)
    elif (weights := getattr(estimator, "coef_", None)) is None:
        return []
    features, classes = model.features, model.target.classes
    return influential(weights, usual_steps(features, X), classes, partial(feature_name, features))


def checked_destination(out: Path | None, file: Path) -> Path:
    """Fail before the training and not after it, and never replace anything but a model."""
    from torchgd import storage
    from torchgd.pipeline.model_file import KIND

    out = out or _free_name(file)
    if out.exists() and not (out.is_file() and (out.stat().st_size == 0 or storage.holds(out, KIND))):
        raise ValueError(f"--out {out} exists and is not a torchgd model, so it is left alone. Choose another name")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(f"the model cannot be saved as {out}: {out.parent} is not a folder that can be written to")
    return out


def _free_name(file: Path) -> Path:
    stem = file.resolve().name.partition(".")[0] or "model"
    names = (Path(f"{stem}{f'-{count}' * (count > 1)}.safetensors") for count in itertools.count(1))
    return next(name for name in names if not name.exists())
