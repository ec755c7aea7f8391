"""Results as Markdown tables, and as charts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeAlias

import headlines
from timing import OURS, Result

Results: TypeAlias = Mapping[str, Result]


class TimedRow(NamedTuple):
    interface: str
    work: str
    results: Results
    is_earlier: bool  # than the latest whole run, which has not reached it


EARLIER = " †"
COLUMNS = ("Ratio", "Through", "Work", "torchgd", "Fastest peer", "Its time")
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def fastest_peer(results: Results) -> str:
    return min((name for name in results if name != OURS), key=lambda name: results[name].seconds)


def ratio(results: Results) -> float:
    """Above 1 where ours is quicker."""
    own = results[OURS].seconds
    return results[fastest_peer(results)].seconds / own if own < inf else 0.0


def _described(result: Result) -> str:
    if result.seconds == inf:
        return "did not get there"
    scale, unit = (1, "s") if result.seconds >= 0.9995 else (1e3, "ms") if result.seconds >= 0.9995e-3 else (1e6, "µs")
    memory = "" if result.peak_mib is None else f"{result.peak_mib:,.0f} MiB"
    return "; ".join(filter(None, [f"{float(f'{result.seconds * scale:.3g}'):g} {unit}", result.note, memory]))


def cells(interface: str, work: str, results: Results, is_earlier: bool = False) -> list[str]:
    times, peer = ratio(results), fastest_peer(results)
    shown = "" if times == inf else f"**{times:.2f}×**" if round(times, 2) < 1 else f"{times:.2f}×"
    if is_earlier:
        shown += EARLIER
    return [shown, interface, work, _described(results[OURS]), peer, _described(results[peer])]


def _lines(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = ["| " + " | ".join(line) + " |" for line in [columns, *rows]]
    return [lines[0], "|" + "---|" * len(columns), *lines[1:], ""]


def _matching(rows: Iterable[TimedRow], pattern: str) -> list[TimedRow]:
    return [row for row in rows if re.search(pattern, row.work)]


def by_job(rows: Sequence[TimedRow]) -> str:
    """A short table for each job."""
    lines = []
    for job, patterns in headlines.JOBS.items():
        chosen = (cells(*row) for pattern in patterns for row in _matching(rows, pattern))
        lines += [f"### {job}", "", *_lines([COLUMNS[0], *COLUMNS[2:]], ([own[0], *own[2:]] for own in chosen))]
    return "\n".join(lines)


def the_rest(rows: Sequence[TimedRow]) -> str:
    """The rows that `by_job` leaves out, the worst ratio first."""
    shown = "|".join(pattern for patterns in headlines.JOBS.values() for pattern in patterns)
    rest = sorted((row for row in rows if not re.search(shown, row.work)), key=lambda row: ratio(row.results))
    losses = sum(round(ratio(row.results), 2) < 1 for row in rows)
    summary = f"Counting both pages, torchgd is behind in {losses} of {len(rows)} rows."
    return "\n".join([summary, "", *_lines(COLUMNS, (cells(*row) for row in rest))])


def draw_ratios(rows: Sequence[TimedRow], path: Path) -> None:
    """A bar for each of the README's rows."""
    from torchgd.plot import files, style

    chosen = {
        label + EARLIER if row.is_earlier else label: row.results
        for label, pattern in headlines.CHART.items()
        for row in _matching(rows, pattern)
    }
    figure, (panel,) = style.new_figure(None)
    figure.set_size_inches(8, 1 + 0.3 * len(chosen))
    bars = panel.barh(list(chosen), [ratio(results) for results in chosen.values()], 0.6, color=style.BLUE)
    labels = [f"{ratio(own):.1f}×  {fastest_peer(own).partition(',')[0]}" for own in chosen.values()]
    panel.bar_label(bars, labels, padding=4, fontsize=9)
    panel.axvline(1, color=style.GREY, linewidth=1, linestyle="--")
    panel.set(xlabel="times as fast as the fastest peer, on two CPU cores", xmargin=0.35)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    files.save(style.finish(figure), path)


def draw(charted: Mapping[str, Results], path: Path) -> None:
    """A panel for each work, and in it a line for each contender."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    from torchgd.plot import files, style

    figure, panels = style.new_figure(*[None] * len(charted))
    for panel, (work, results) in zip(panels, charted.items(), strict=True):
        for (name, result), line, marker in zip(results.items(), style.line_styles(), "os^Dv", strict=False):
            panel.loglog(*zip(*sorted(result.curve), strict=True), **line, marker=marker, markersize=4, label=name)
        panel.set(xlabel="seconds", ylabel="objective above the optimum", title=work.partition(": ")[2])
        panel.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter())
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:g}%"))
        panel.grid(alpha=0.3)
    files.save(style.finish(figure), path)
