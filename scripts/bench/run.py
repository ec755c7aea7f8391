"""Time everything beside its fastest peer, and write the tables and the charts of docs/benchmarks.md.

    TORCHGD_DATA=FOLDER python scripts/bench/run.py [SUITE ...] [-k REGEX]

Each row is kept as soon as it is timed, and stays in the table until it is timed again.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import table
from timing import SMOKE_VARIABLE, Result, Row, print_row

SUITES = (
    "optimizers",
    "training",
    "networks",
    "sweeps",
    "linear",
    "twins",
    "objective",
    "logistic",
    "paths",
    "drawn",
    "kernel",
    "methods",
    "large",
    "one_thread",
    "processes",
    "stream",
    "scale",
)
LIBRARIES = ("torch", "numba", "jax", "scikit-learn", "scikit-learn-intelex", "cyanure", "skglm", "vowpalwabbit")
DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE, REST, KEPT = "benchmarks.md", "more-benchmarks.md", "benchmarks.json"
CHART, RATIOS = "images/objective.png", "images/speed.png"


def read(folder: Path) -> dict[str, Any]:
    """When the last whole run `started`, its `versions`, and under `rows` each suite's records by their work."""
    path = folder / KEPT
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"started": 0, "versions": {}, "rows": {}}


def write(folder: Path, kept: dict[str, Any]) -> None:
    partial = folder / f"{KEPT}.partial"
    partial.write_text(json.dumps(kept, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
    partial.replace(folder / KEPT)


def chosen(row: Row, is_done: bool, options: argparse.Namespace) -> bool:
    wanted = options.slow or not row.slow
    return wanted and bool(options.k.search(f"{row.interface} {row.work}")) and not (options.resume and is_done)


def run_suite(suite: str, options: argparse.Namespace) -> bool:
    """Says if a row failed. It gets a new process, so that no suite sees another's threads, memory or imports."""
    kept, works, failed = read(options.out), set(), False
    records = kept["rows"].setdefault(suite, {})
    for row in import_module(suite).rows():
        works.add(row.work)
        if not chosen(row, records.get(row.work, {}).get("at", -1) >= kept["started"], options):
            continue
        if options.list:
            print_row(suite, row.interface, f"{row.work} (slow)" if row.slow else row.work)
            continue
        start = time.time()
        try:
            results = row.measure()
        except (Exception, SystemExit):  # one row must not cost the rest of a long run
            print(f"FAILED: {row.work}\n{traceback.format_exc()}", file=sys.stderr)
            failed = True
            continue
        print_row(*table.cells(row.interface, row.work, results), f"took {time.time() - start:.1f} s")
        records[row.work] = {"interface": row.interface, "at": round(start), "results": results}
        kept["versions"] = {name: version(name) for name in LIBRARIES}
        write(options.out, kept)
    if renamed := records.keys() - works:
        kept["rows"][suite] = {work: record for work, record in records.items() if work not in renamed}
        write(options.out, kept)
    return failed


def publish(folder: Path) -> None:
    kept = read(folder)
    rows = [
        table.TimedRow(
            record["interface"],
            work,
            {name: Result(*fields) for name, fields in record["results"].items()},
            is_earlier=record["at"] < kept["started"],
        )
        for records in kept["rows"].values()
        for work, record in records.items()
    ]
    versions = ", ".join(f"{name} {number}" for name, number in kept["versions"].items())
    text = f"Timed with {versions}.\n\n{table.by_job(rows)}"
    for name, tables in ((PAGE, text), (REST, table.the_rest(rows))):
        before, after = table.TABLE.split((DOCS / name).read_text(encoding="utf-8"))
        (folder / name).write_text(before + tables + after, encoding="utf-8")
    table.draw_ratios(rows, folder / RATIOS)
    if charted := {work: results for _, work, results, _ in rows if any(result.curve for result in results.values())}:
        table.draw(charted, folder / CHART)
    print(f"\n{text}\nWritten to {folder / PAGE}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("-k", type=re.compile, default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--slow", action="store_true", help="also the rows whose peers take minutes")
    parser.add_argument("--resume", action="store_true", help="skip the rows timed since the last whole run began")
    parser.add_argument("--list", action="store_true", help="name the rows, and time none")
    parser.add_argument("--table", action="store_true", help="write the page from the kept results, and time nothing")
    parser.add_argument("--smoke", action="store_true", help="try the rows on small inputs, and leave docs/ alone")
    parser.add_argument("--out", type=Path, help="a folder for the results, page and chart, in place of docs/")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}")
    if not (options.list or options.table or os.environ.get("TORCHGD_DATA")):
        parser.error("set TORCHGD_DATA to the folder of public data")
    options.out = options.out or (Path(tempfile.mkdtemp()) if options.smoke else DOCS)
    return options


def main() -> None:
    options, start, failed = parse(), time.time(), []
    if options.inside:
        sys.exit(run_suite(options.inside, options))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the suite's process ends with this one
    (options.out / CHART).parent.mkdir(parents=True, exist_ok=True)
    if options.smoke:
        os.environ[SMOKE_VARIABLE] = "1"
    if not (options.suites or options.k.pattern or options.resume or options.list or options.table):
        write(options.out, read(options.out) | {"started": int(start)})
    for suite in () if options.table else options.suites or SUITES:
        command = [sys.executable, *sys.argv, "--out", options.out, "--inside", suite]
        # The peers would fill the screen with their failures to converge.
        if subprocess.run(command, env=os.environ | {"PYTHONWARNINGS": "ignore"}).returncode:
            failed.append(suite)
    if not options.list:
        publish(options.out)
        print(f"The run took {(time.time() - start) / 60:.1f} minutes.")
    if failed:
        sys.exit(f"Rows failed in {', '.join(failed)}, and keep any earlier results. --resume tries them again.")


if __name__ == "__main__":
    main()
