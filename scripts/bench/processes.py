"""Whole commands, from start to exit, beside scripts that do the same. Peak memory is the whole process's."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from multiprocessing import Process
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from cli import write_table
from command import measure
from timing import OURS, SMOKE, Result, Row, sized

TABLE_PEER, PEERS = (Path(__file__).with_name(name) for name in ("cli_peer.py", "process_peers.py"))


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


def mnist(folder: Path, cold: bool) -> dict[str, Result]:
    epochs = "1" if SMOKE else "10"
    choice = ["--model", "svm", "--optimizer", "adagrad", "--device", "cpu", "--epochs", epochs]
    ours = ["-m", "torchgd", "mnist", *choice, "--logdir", str(folder), "--json"]
    return side_by_side({OURS: ours, "a torch script": [PEERS, "mnist", epochs, folder]}, 1, cold)


def train_command(file: Path, target: str, folder: Path) -> list[str | Path]:
    return ["-m", "torchgd", "train", file, "--target", target, "--out", folder / "ours", "--logdir", folder, "--json"]


def table_programs(folder: Path, rows: int) -> dict[str, list[str | Path]]:
    file = folder / f"{rows}.csv"
    if not file.exists():
        writer = Process(target=write_table, args=(file, sized(rows)))  # so that this process stays small
        writer.start()
        writer.join()
    peer: list[str | Path] = [TABLE_PEER, file, "outcome", "LogisticRegression", folder / "peer"]
    return {OURS: train_command(file, "outcome", folder), "pandas and LogisticRegression": peer}


def table(folder: Path, rows: int, turns: int = 1, cold: bool = False) -> dict[str, Result]:
    return side_by_side(table_programs(folder, rows), turns, cold)


def text(folder: Path) -> dict[str, Result]:
    file = Path(os.environ["TORCHGD_DATA"], "text/20newsgroups-train.tsv.gz")
    peer: list[str | Path] = [PEERS, "text", file, folder / "peer"]
    return side_by_side({OURS: train_command(file, "label", folder), "pandas and SGDClassifier": peer}, 1)


def predict(folder: Path, rows: int) -> dict[str, Result]:
    table_programs(folder, rows)
    for program in table_programs(folder, 1000).values():
        measure(*program)
    file = folder / f"{rows}.csv"
    ours: list[str | Path] = ["-m", "torchgd", "predict", folder / "ours", file]
    return side_by_side({OURS: ours, "pandas and scikit-learn": [PEERS, "predict", folder / "peer", file]}, 1)


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        for cold, cache in ((False, ""), (True, ", nothing compiled yet")):
            yield Row("command", f"mnist, the SVM with Adagrad{cache}", partial(mnist, folder, cold))
            work = f"train: a CSV file of 1,000 × 16{cache}"
            yield Row("command", work, partial(table, folder, 1000, 1 if cold else 2, cold))
        yield Row("command", "train: 20 Newsgroups", partial(text, folder))
        for count in (1_000_000, 10_000_000):
            work = f"train: a CSV file of {count:,} × 16"
            yield Row("command", work, partial(table, folder, count), slow=count > 1_000_000)
        yield Row("command", "predict: a CSV file of 1,000,000 × 16", partial(predict, folder, 1_000_000))
