"""A trained model's figures as tables, for the terminal and for TensorBoard."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import isfinite
from typing import Any, NamedTuple

from torchgd.report.terminal import print_table

SHOWN = 30  # classes in a table, and columns of one kind
MANY_CLASSES = 10  # from here on, top-3 accuracy is worth a column
# Each measure's heading and format, in the order in which they are shown.
MEASURES = {
    "accuracy": ("accuracy", ".2%"),
    "top_3_accuracy": ("top-3", ".2%"),
    "average_precision": ("average precision", ".4f"),
    "roc_auc": ("ROC AUC", ".4f"),
    "log_loss": ("log loss", ".4f"),
    "balanced_accuracy": ("balanced accuracy", ".2%"),
    "r2": ("R²", ".4f"),
    "rmse": ("RMSE", ".6g"),
    "mae": ("MAE", ".6g"),
}
CLASS_COLUMNS = {
    "class": "{class}",
    "precision": "{precision:.1%}",
    "recall": "{recall:.1%}",
    "F1": "{f1:.1%}",
    "rows": "{rows:,}",
}


class Section(NamedTuple):
    """The arguments of `print_table`."""

    title: str
    columns: Mapping[str, str]
    rows: Sequence[Mapping[str, Any]]


def show(result: Mapping[str, Any] | list[Any], sections: Iterable[Section], as_json: bool) -> None:
    """Print a command's result."""
    if as_json:
        print(json.dumps(_finite(result), indent=2))
        return
    for section in sections:
        if section.rows:
            print()
            print_table(*section)


def _finite(value: Any) -> Any:
    """JSON has no infinity, as for a hard margin's C, and no NaN. They become null."""
    if isinstance(value, Mapping):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def columns_section(columns: Sequence[Mapping[str, str]]) -> Section:
    """What each column was taken for, with those that are alike on one line."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        kind = "left out" if column["kind"] == "ignore" else column["kind"]
        groups.setdefault(f"{kind} ({column['reason']})" if column.get("reason") else kind, []).append(column["name"])
    rows = [
        {"kind": kind, "names": ", ".join(names[:SHOWN]) + (f" and {len(names[SHOWN:]):,} more" * (len(names) > SHOWN))}
        for kind, names in groups.items()
    ]
    title = "Columns (change with --number, --category, --text or --ignore)"
    return Section(title, {"taken for": "{kind}", "columns": "{names}"}, rows)


def ranking_section(title: str, scores: Sequence[Mapping[str, Any]], **more: str) -> Section:
    """Each "model"'s score, and below them the baseline's.

    Args:
        more: further columns, by heading, which the baseline leaves blank.
    """
    first, baseline = scores[0], scores[0]["baseline"]
    names = [name for name in MEASURES if first.get(name) is not None]
    if len(first.get("classes", ())) < MANY_CLASSES and "top_3_accuracy" in names:
        names.remove("top_3_accuracy")
    if "balanced_accuracy" in names and ("roc_auc" in names or not first["rare_class"]):
        names.remove("balanced_accuracy")
    if first.get("rare_class"):  # a model that never finds that class still has a high accuracy
        names.sort(key=lambda name: name in ("accuracy", "top_3_accuracy"))

    def row(model: str, figures: Mapping[str, Any], others: Mapping[str, str]) -> dict[str, str]:
        cells = {name: format(figures[name], MEASURES[name][1]) if name in figures else "" for name in names}
        return {"model": model, **cells, **others}

    rows = [row(own["model"], own, {key: cell.format_map(own) for key, cell in more.items()}) for own in scores]
    guess = baseline["guess"] if "accuracy" in baseline else "the mean"
    rows.append(row(f"always {guess}", baseline, dict.fromkeys(more, "")))
    columns = {MEASURES[name][0]: f"{{{name}:s}}" for name in names} | {key: f"{{{key}:s}}" for key in more}
    return Section(title, {"model": "{model}", **columns}, rows)


def score_sections(title: str, record: Mapping[str, Any]) -> Iterator[Section]:
    yield ranking_section(title, [record])
    if record.get("rare_class") and (thresholds := record.get("thresholds")):
        by = "probability" if "probability" in thresholds[0] else "score"
        columns = {f"{by} at least": f"{{{by}:.3g}}", "rows flagged": "{flagged:.1%}"}
        columns |= {name: CLASS_COLUMNS[name] for name in ("precision", "recall")}
        yield Section(f"Finding the rare class {record['positive_class']}, by threshold", columns, thresholds)
    if classes := [row for row in record.get("classes", ()) if row["rows"]]:
        if len(classes) <= SHOWN:
            yield Section("By class", CLASS_COLUMNS, classes)
        else:
            weakest = sorted(classes, key=lambda row: row["f1"])[:10]
            yield Section(f"The weakest of {len(classes):,} classes (--json has all)", CLASS_COLUMNS, weakest)


def influence_section(features: Sequence[Mapping[str, Any]]) -> Section:
    title = "Most influential features"
    if features[0]["class"] is None:
        heading = "effect of a usual step from the average row"
        return Section(title, {"feature": "{feature}", heading: "{effect:+.6g}"}, features)
    rows = [
        {"class": label, "features": ", ".join(row["feature"] for row in group)}
        for label, group in groupby(features, key=lambda row: row["class"])
    ]
    if len(rows) > SHOWN:
        title, rows = f"{title}, for the first 10 classes", rows[:10]
    return Section(title, {"class": "{class}", "what speaks for it": "{features}"}, rows)


def training_sections(title: str, record: Mapping[str, Any]) -> list[Section]:
    sections = [columns_section(record["columns"]), *(score_sections(title, record) if record["test_rows"] else ())]
    return sections + ([influence_section(record["influential"])] if record["influential"] else [])


def model_sections(record: Mapping[str, Any]) -> Iterator[Section]:
    """Of what `inspect` finds."""
    facts = {name: record[name] for name in ("estimator", "task", "target")}
    if record["classes"]:
        facts |= {"classes": ", ".join(record["classes"]), "probabilities": "yes" if record["probabilities"] else "no"}
    facts |= {name: value for name, value in record["settings"].items() if value is not None}
    if not record["weights"]:
        facts["weights"] = "none for each feature: the model is not linear"
    yield Section(
        "Model", {"setting": "{name}", "value": "{value}"}, [{"name": k, "value": v} for k, v in facts.items()]
    )
    yield columns_section(record["columns"])._replace(title="Columns")
    outputs = record["average_row"]
    for place, average in enumerate(outputs):
        of = f"the score of {average['class']}" if record["classes"] else record["target"]
        columns = {"feature": "{feature}", "weight": "{weight:+.6g}", "meaning": "{meaning}"}
        title = f"Effects on {of}, which is {average['score']:.6g} for the average row"
        yield Section(title, columns, record["weights"][place :: len(outputs)])
