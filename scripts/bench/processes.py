"""Whole commands, from start to exit, beside scripts that do the same. Peak memory is the whole process's."""

import compileall
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from multiprocessing import Process
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from command import measure
from table_data import write_table, write_wide_table
from timing import OURS, SMOKE, Result, Row, sized

import torchgd

TABLE_PEER, PEERS, SERVE = map(Path(__file__).with_name, ("cli_peer.py", "process_peers.py", "serve_record.py"))


def side_by_side(programs: Mapping[str, Sequence[str | Path]], turns: int, cold: bool = False) -> dict[str, Result]:
    """Ours compiles in an untimed run, or if `cold` has an empty cache."""
    with TemporaryDirectory() as empty, patch.dict(os.environ, {"NUMBA_CACHE_DIR": empty} if cold else {}):
        if not cold and not SMOKE:
            measure(*programs[OURS])
        runs = [[measure(*program) for program in programs.values()] for _ in range(1 if SMOKE else turns)]
    return {
        name: Result(median(cost.seconds for cost in costs), accuracy(costs[-1].output), costs[-1].peak_mib)
        for name, costs in zip(programs, zip(*runs, strict=True), strict=True)
    }


def accuracy(output: bytes) -> str:
    if output.startswith(b"prediction"):
        return ""
    record = json.loads(output)
    return f"{record[0]['test_accuracy'] if isinstance(record, list) else record['accuracy']:.2%}"


def mnist(folder: Path, cold: bool, model: str = "svm") -> dict[str, Result]:
    epochs = "1" if SMOKE else "10"
    choice = ["--model", model, "--optimizer", "adagrad", "--device", "cpu", "--epochs", epochs]
    ours = ["-m", "torchgd", "mnist", *choice, "--logdir", str(folder), "--json"]
    return side_by_side({OURS: ours, "a torch script": [PEERS, "mnist", model, epochs, folder]}, 1, cold)


def train_command(file: Path, target: str, folder: Path) -> list[str | Path]:
    return ["-m", "torchgd", "train", file, "--target", target, "--out", folder / "ours", "--logdir", folder, "--json"]


def write_apart(write: Callable[..., None], *arguments: object) -> None:
    """In another process, so that this one stays small."""
    writer = Process(target=write, args=arguments)
    writer.start()
    writer.join()


def training_programs(file: Path, folder: Path) -> dict[str, list[str | Path]]:
    peer: list[str | Path] = [TABLE_PEER, file, "outcome", "LogisticRegression", folder / "peer"]
    return {OURS: train_command(file, "outcome", folder), "pandas and LogisticRegression": peer}


def table_programs(folder: Path, rows: int) -> dict[str, list[str | Path]]:
    file = folder / f"{rows}.csv"
    if not file.exists():
        write_apart(write_table, file, sized(rows))
    return training_programs(file, folder)


def on_test_rows(results: dict[str, Result], folder: Path, test: Path, target: str) -> dict[str, Result]:
    """Each side holds out rows of its own, so the saved models are scored afterwards on one file, untimed."""
    ours: list[str | Path] = ["-m", "torchgd", "evaluate", folder / "ours", test, "--json"]
    outputs = measure(*ours).output, measure(PEERS, "score", folder / "peer", test, target).output
    return {name: results[name]._replace(note=accuracy(own)) for name, own in zip(results, outputs, strict=True)}


def table(folder: Path, rows: int, turns: int = 1, cold: bool = False) -> dict[str, Result]:
    write_apart(write_table, test := folder / "test.csv", 20_000, True)
    return on_test_rows(side_by_side(table_programs(folder, rows), turns, cold), folder, test, "outcome")


def wide_table(folder: Path) -> dict[str, Result]:
    file, test = folder / "wide.csv", folder / "wide-test.csv"
    write_apart(write_wide_table, file, 300, sized(5000))
    write_apart(write_wide_table, test, 300, sized(5000), True)
    return on_test_rows(side_by_side(training_programs(file, folder), 3), folder, test, "outcome")


def text(folder: Path) -> dict[str, Result]:
    file = Path(os.environ["TORCHGD_DATA"], "text/20newsgroups-train.tsv.gz")
    peer: list[str | Path] = [PEERS, "text", file, folder / "peer"]
    results = side_by_side({OURS: train_command(file, "label", folder), "pandas and SGDClassifier": peer}, 1)
    return on_test_rows(results, folder, file.with_name("20newsgroups-test.tsv.gz"), "label")


def predict(folder: Path, rows: int, turns: int) -> dict[str, Result]:
    table_programs(folder, rows)
    for program in table_programs(folder, 1000).values():
        measure(*program)
    file = folder / f"{rows}.csv"
    ours: list[str | Path] = ["-m", "torchgd", "predict", folder / "ours", file]
    return side_by_side({OURS: ours, "pandas and scikit-learn": [PEERS, "predict", folder / "peer", file]}, turns)


def one_record(folder: Path, kind: str = "plain") -> dict[str, Result]:
    """The mean over the first records of Adult's test file, some of which have a "?" for a missing value.

    Args:
        kind: "plain"; "unseen", for a category that training never had; or "date", for one more column. The peer gets
            its dates as numbers already.
    """
    tables = Path(os.environ["TORCHGD_DATA"], "tables")
    header, *lines = (tables / "adult.data").read_text().strip().replace(", ", ",").splitlines()
    tested = [line.split(", ")[:-1] for line in (tables / "adult.test").read_text().splitlines()[1:301]]
    names = header.split(",")
    typed = [[int(cell) if cell.isdigit() else cell for cell in cells] for cells in tested]
    records = [dict(zip(names, cells, strict=False)) for cells in typed]
    if kind == "unseen":
        records = [record | {names[1]: f"Employer {row}"} for row, record in enumerate(records)]

    def files_for(side: str, day: Callable[[int], object]) -> tuple[Path, Path]:
        file, served = folder / f"adult-{side}.csv", folder / f"records-{side}.json"
        if kind == "date":
            dated = (f"{line},{day(row % 999)}" for row, line in enumerate(lines))
            file.write_text("\n".join([f"{header},day", *dated]))
            served.write_text(json.dumps([record | {"day": day(row)} for row, record in enumerate(records)]))
        else:
            file.write_text("\n".join([header, *lines]))
            served.write_text(json.dumps(records))
        return file, served

    our_file, our_records = files_for("ours", lambda days: str(date(2024, 1, 1) + timedelta(days)))
    their_file, their_records = files_for("peer", int)
    measure(*train_command(our_file, "target", folder))
    measure(TABLE_PEER, their_file, "target", "LogisticRegression", folder / "peer")
    costs = {
        OURS: measure(SERVE, "torchgd", folder / "ours", our_records),
        "a scikit-learn pipeline": measure(SERVE, "peer", folder / "peer", their_records),
    }
    return {name: Result(json.loads(cost.output)["seconds"], "", cost.peak_mib) for name, cost in costs.items()}


def rows() -> Iterator[Row]:
    # pip does this as it installs a package, so the peers have had it done. A checkout may not.
    compileall.compile_dir(Path(torchgd.__file__).parent, quiet=1)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for cold, cache in ((False, ""), (True, ", nothing compiled yet")):
            yield Row("command", f"mnist, the SVM with Adagrad{cache}", partial(mnist, folder, cold))
            work = f"train: a CSV file of 1,000 × 16{cache}"
            yield Row("command", work, partial(table, folder, 1000, 1 if cold else 5, cold))
        yield Row("command", "mnist, the MLP with Adagrad", partial(mnist, folder, False, "mlp"))
        yield Row("command", "train: a CSV file of 300 × 5,000", partial(wide_table, folder))
        yield Row("command", "train: 20 Newsgroups", partial(text, folder))
        for count in (1_000_000, 10_000_000):
            work = f"train: a CSV file of {count:,} × 16"
            yield Row("command", work, partial(table, folder, count), slow=count > 1_000_000)
        for count, turns in ((1000, 5), (1_000_000, 1)):
            yield Row("command", f"predict: a CSV file of {count:,} × 16", partial(predict, folder, count, turns))
        yield Row("function", "predict_proba: one record of Adult", partial(one_record, folder))
        for kind, extra in (("date", "a date"), ("unseen", "an unseen category")):
            work = f"predict_proba: one record of Adult, with {extra}"
            yield Row("function", work, partial(one_record, folder, kind))
