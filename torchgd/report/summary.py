"""A trained model's figures as tables, for the terminal and for TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

SHOWN = 30  # classes in a table, and columns of one kind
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


def columns_section(columns: Sequence[Mapping[str, str]]) -> Section:
    """What each column was taken for, with those that are alike on one line."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        kind = "left out" if column["kind"] == "ignore" else column["kind"]
        groups.setdefault(f"{kind} ({column['reason']})" if column["reason"] else kind, []).append(column["name"])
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
    baseline = scores[0]["baseline"]
    if "accuracy" in baseline:
        guess, cells = f"always {baseline['guess']}", {"accuracy": "{accuracy:.2%}"}
    else:
        guess, cells = "always the mean", {"R²": "{r2:.4f}", "RMSE": "{rmse:.6g}"}
        if baseline["r2"] is None:
            del cells["R²"]
    rows = [
        {key: cell.format_map(row) for key, cell in (cells | more).items()} | {"model": row["model"]} for row in scores
    ]
    rows.append(
        {key: cell.format_map(baseline) for key, cell in cells.items()} | dict.fromkeys(more, "") | {"model": guess}
    )
    return Section(title, {"model": "{model}"} | {key: f"{{{key}:s}}" for key in cells | more}, rows)


def score_sections(title: str, record: Mapping[str, Any]) -> Iterator[Section]:
    yield ranking_section(title, [record])
    if classes := [row for row in record.get("classes", ()) if row["rows"]]:
        if len(classes) <= SHOWN:
            yield Section("By class", CLASS_COLUMNS, classes)
        else:
            weakest = sorted(classes, key=lambda row: row["f1"])[:10]
            yield Section(f"The weakest of {len(classes):,} classes (--json has all)", CLASS_COLUMNS, weakest)


def influence_section(features: Sequence[Mapping[str, Any]]) -> Section:
    title = "Most influential features"
    if features[0]["class"] is None:
        return Section(title, {"feature": "{feature}", "effect of a usual step": "{effect:+.6g}"}, features)
    rows = [
        {"class": label, "features": ", ".join(row["feature"] for row in group)}
        for label, group in groupby(features, key=lambda row: row["class"])
    ]
    if len(rows) > SHOWN:
        title, rows = f"{title}, for the first 10 classes", rows[:10]
    return Section(title, {"class": "{class}", "what speaks for it": "{features}"}, rows)
