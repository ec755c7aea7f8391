"""A trained model's figures as tables, for the terminal and for TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from torchgd.report.terminal import Section

Record: TypeAlias = Mapping[str, Any]  # what --json prints, or a part of it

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


def columns_section(columns: Sequence[Mapping[str, str]]) -> Section:
    """What each column was taken for, with those that are alike on one line."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        kind = "left out" if column["kind"] == "ignore" else column["kind"]
        if column.get("reason"):
            kind += f" ({column['reason']})"
        groups.setdefault(kind, []).append(column["name"])
    rows = []
    for kind, names in groups.items():
        more = f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else ""
        rows.append({"taken for": kind, "columns": ", ".join(names[:SHOWN]) + more})
    title = "Columns (change with --number, --category, --text or --ignore)"
    return Section(title, rows, left=("taken for", "columns"))


def ranking_section(title: str, scores: Sequence[Record], **more: str) -> Section:
    """Each "model"'s score, and below them the baseline's.

    Args:
        more: further columns, which the baseline leaves blank: for each heading, a format string to fill from a score.
    """
    first = scores[0]
    baseline = first["baseline"]
    names = [name for name in MEASURES if first.get(name) is not None]
    if len(first.get("classes", ())) < MANY_CLASSES and "top_3_accuracy" in names:
        names.remove("top_3_accuracy")
    if "balanced_accuracy" in names and ("roc_auc" in names or not first["rare_class"]):
        names.remove("balanced_accuracy")
    if first.get("rare_class"):  # a model that never finds that class still has a high accuracy
        names.sort(key=lambda name: name in ("accuracy", "top_3_accuracy"))

    def cells(figures: Record) -> dict[str, str]:
        return {MEASURES[name][0]: format(figures[name], MEASURES[name][1]) for name in names if name in figures}

    rows = [
        {"model": own["model"], **cells(own), **{heading: cell.format_map(own) for heading, cell in more.items()}}
        for own in scores
    ]
    guess = baseline["guess"] if "accuracy" in baseline else "the mean"
    return Section(title, [*rows, {"model": f"always {guess}", **cells(baseline)}], left=["model"])


def _precision_and_recall(row: Record) -> dict[str, str]:
    return {name: f"{row[name]:.1%}" for name in ("precision", "recall")}


def score_sections(title: str, record: Record) -> Iterator[Section]:
    yield ranking_section(title, [record])
    if record.get("rare_class") and (thresholds := record.get("thresholds")):
        by = "probability" if "probability" in thresholds[0] else "score"
        rows = [
            {f"{by} at least": f"{row[by]:.3g}", "rows flagged": f"{row['flagged']:.1%}", **_precision_and_recall(row)}
            for row in thresholds
        ]
        yield Section(f"Finding the rare class {record['positive_class']}, by threshold", rows)
    title = "By class"
    classes = [row for row in record.get("classes", ()) if row["rows"]]
    if len(classes) > SHOWN:
        title = f"The weakest of {len(classes):,} classes (--json has all)"
        classes = sorted(classes, key=lambda row: row["f1"])[:10]
    rows = [
        {"class": row["class"], **_precision_and_recall(row), "F1": f"{row['f1']:.1%}", "rows": f"{row['rows']:,}"}
        for row in classes
    ]
    yield Section(title, rows, left=["class"])


def influence_section(features: Sequence[Record]) -> Section:
    title = "Most influential features"
    if features[0]["class"] is None:
        heading = "effect of a usual step from the average row"
        rows = [{"feature": row["feature"], heading: f"{row['effect']:+.6g}"} for row in features]
        return Section(title, rows, left=["feature"])
    rows = [
        {"class": label, "what speaks for it": ", ".join(row["feature"] for row in group)}
        for label, group in groupby(features, key=lambda row: row["class"])
    ]
    if len(rows) > SHOWN:
        title += ", for the first 10 classes"
        rows = rows[:10]
    return Section(title, rows, left=("class", "what speaks for it"))


def training_sections(title: str, record: Record) -> list[Section]:
    sections = [columns_section(record["columns"])]
    if record["test_rows"]:
        sections += score_sections(title, record)
    if record["influential"]:
        sections.append(influence_section(record["influential"]))
    return sections


def model_sections(record: Record) -> Iterator[Section]:
    """Of what `inspect` finds."""
    facts = {name: record[name] for name in ("estimator", "task", "target")}
    if record["classes"]:
        facts |= {"classes": ", ".join(record["classes"]), "probabilities": "yes" if record["probabilities"] else "no"}
    facts |= {name: value for name, value in record["settings"].items() if value is not None}
    if not record["weights"]:
        facts["weights"] = "none for each feature: the model is not linear"
    rows = [{"setting": name, "value": str(value)} for name, value in facts.items()]
    yield Section("Model", rows, left=("setting", "value"))
    yield columns_section(record["columns"])._replace(title="Columns")
    by_class: dict[str | None, list[Record]] = {}
    for row in record["weights"]:
        by_class.setdefault(row["class"], []).append(row)
    for average in record["average_row"]:
        of = f"the score of {average['class']}" if record["classes"] else record["target"]
        title = f"Effects on {of}, which is {average['score']:.6g} for the average row"
        weights = by_class[average["class"]]
        shown = weights
        if record["settings"].get("l1_ratio"):
            shown = [row for row in weights if row["weight"]]
            title += f". The L1 penalty kept {len(shown):,} of {len(weights):,} weights"
        rows = [
            {"feature": row["feature"], "weight": f"{row['weight']:+.6g}", "meaning": row["meaning"]} for row in shown
        ]
        yield Section(title, rows, left=("feature", "meaning"))
