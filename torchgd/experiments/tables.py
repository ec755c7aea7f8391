"""The tables that the MNIST commands print."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from torchgd.experiments.comparison import BUDGETS, GOAL_EPOCHS, GOAL_SLACK
from torchgd.experiments.mnist import Record
from torchgd.experiments.sweep import Result, by_settings
from torchgd.report.terminal import Section

HEADINGS = {"batch_size": "batch", "weight_decay": "decay", "lr": "rate"}
SCORES = {
    "train loss": ("train_loss", ".4f"),
    "train acc.": ("train_accuracy", ".2%"),
    "held out": ("held_out_accuracy", ".2%"),
    "test acc.": ("test_accuracy", ".2%"),
}


def mean_and_spread(values: Sequence[float], style: str) -> str:
    """The mean, and for several values their standard deviation.

    >>> mean_and_spread([0.91, 0.93], ".1%"), mean_and_spread([2], ".1f")
    ('92.0% ± 1.4', '2.0')
    """
    spread = f" ± {stdev(values):{style}}".removesuffix("%") if len(values) > 1 else ""
    return f"{fmean(values):{style}}{spread}"


def _settings(record: Record, shown: Sequence[str]) -> dict[str, str]:
    cells = {HEADINGS.get(name, name): record.get(name) for name in ("model", "optimizer", *shown)}
    return {
        key: "" if value is None else format(value, "g" if isinstance(value, float) else "")
        for key, value in cells.items()
    }


def _section(title: str, rows: Sequence[Mapping[str, str]]) -> Section:
    return Section(title, rows, left=("model", "optimizer", "loss"))


def sweep_table(results: Sequence[Result], varied: Sequence[str]) -> Section:
    """A row for each setting, with the mean and the spread over its seeds."""
    rows, groups = [], by_settings(results)
    for group in groups:
        records = [result.record for result in group]
        row = _settings(records[0], [*(name for name in varied if name not in ("lr", "seed")), "lr"])
        if diverged := sum("diverged" in record for record in records):
            row["train loss"] = "diverged" if diverged == len(records) else f"{diverged} of {len(records)} diverged"
        else:
            for heading, (key, style) in SCORES.items():
                if key in records[0]:
                    values = [record[key] for record in records]
                    # With every spread, the table would not fit a terminal.
                    row[heading] = mean_and_spread(values if key == "test_accuracy" else [fmean(values)], style)
            row["seconds"] = f"{fmean(record['train_seconds'] for record in records):.2f}"
        rows.append(row)

    title = results[0].record["dataset"]
    if linear := next((result.record for result in results if "batch_size" in result.record), None):
        fixed = [name for name in ("epochs", "batch_size") if name not in varied]
        title += "".join(f", {name.replace('_', ' ')}: {linear[name]}" for name in fixed)
    if "seed" in varied:
        title += f"; mean ± standard deviation over {len(groups[0])} seeds"
    return _section(title, rows)


def twin_tables(contests: Sequence[Sequence[Record]], varied: Sequence[str]) -> Iterator[Section]:
    titles = (
        "The optimizers alone: ours and torch.optim's, both on the autograd engine",
        f"The engine's gain: ours on the {contests[0][2]['engine']} engine, torch.optim's on autograd",
    )
    for place, title in enumerate(titles, 1):
        rows = []
        for contest in contests:
            twin, ours = contest[0], contest[place]
            figures = {"largest\nweight\ndiff.": "diverged"}
            if ours["speedup"] is not None:
                figures = {
                    "largest\nweight\ndiff.": f"{ours['max_weight_difference']:.1e}",
                    "test acc.\ntorch": f"{twin['test_accuracy']:.2%}",
                    "test acc.\nours": f"{ours['test_accuracy']:.2%}",
                    "time\ntorch": f"{twin['train_seconds']:.2f}s",
                    "time\nours": f"{ours['train_seconds']:.2f}s",
                    "gain": f"{ours['speedup']:.1f}x",
                }
            rows.append(_settings(ours, varied) | figures)
        yield _section(title, rows)


def objective_table(records: Sequence[Record], varied: Sequence[str]) -> Section:
    rows, varied = [], [name for name in varied if name not in ("epochs", "lr", "seed")]
    for record in (record for record in records if "to_objective" in record):
        found = record["to_objective"]
        row = _settings(record, varied) | {"objective": f"{found['goal']:.4f}"}
        if missed := found["epochs"].count(None):
            some = "" if missed == len(found["seeds"]) else f" ({missed} of {len(found['seeds'])} seeds)"
            row |= {"best rate": "", "epochs": f"over {BUDGETS[-1]}{some}"}
        else:
            row["best rate"] = f"{found['lr'][0]:g}"
            row["epochs"] = mean_and_spread(found["epochs"], ".1f")
            row["seconds"] = mean_and_spread(found["seconds"], ".3f")
        rows.append(row)
    goal = f"within {GOAL_SLACK:.0%} of the best in {GOAL_EPOCHS} epochs"
    return _section(f"To a common objective, {goal}, over {len(found['seeds'])} seeds", rows)
