"""Results as one Markdown table sorted by ratio, and as a chart of time against objective."""

import re
from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import TypeAlias

from timing import OURS, Result

Results: TypeAlias = Mapping[str, Result]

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


def cells(interface: str, work: str, results: Results) -> list[str]:
    times, peer = ratio(results), fastest_peer(results)
    shown = "" if times == inf else f"**{times:.2f}×**" if round(times, 2) < 1 else f"{times:.2f}×"
    return [shown, interface, work, _described(results[OURS]), peer, _described(results[peer])]


def markdown(rows: Iterable[tuple[str, str, Results]]) -> str:
    """The worst ratio comes first."""
    rows = sorted(rows, key=lambda row: ratio(row[2]))
    lines = ["| " + " | ".join(line) + " |" for line in [COLUMNS, *(cells(*row) for row in rows)]]
    losses = sum(round(ratio(results), 2) < 1 for _, _, results in rows)
    summary = f"torchgd is behind in {losses} of these {len(rows)} rows."
    return "\n".join([summary, "", lines[0], "|" + "---|" * len(COLUMNS), *lines[1:], ""])


def draw(charted: Mapping[str, Results], path: Path) -> None:
    """A panel for each work, and in it a line for each contender."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    from torchgd.report.figures import files, style

    figure, panels = style.new_figure(*[None] * len(charted))
    for panel, (work, results) in zip(panels, charted.items(), strict=True):
        for (name, result), line, marker in zip(results.items(), style.line_styles(), "os^Dv", strict=False):
            panel.loglog(*zip(*sorted(result.curve), strict=True), **line, marker=marker, markersize=4, label=name)
        panel.set(xlabel="seconds", ylabel="objective above the optimum", title=work.partition(": ")[2])
        panel.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter())
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:g}%"))
        panel.grid(alpha=0.3)
    style.add_legend(figure)
    files.save(figure, path)
