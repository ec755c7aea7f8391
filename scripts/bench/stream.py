"""`torchgd train --stream` as a whole command: beside Vowpal Wabbit, and beside the command that reads all the file.

The files are made up, and take 4 GB of the temporary folder, or 22 GB with the slow rows.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from command import measure
from stream_data import write_sparse
from table_data import write_table
from timing import OURS, Result, Row, sized

TEST_ROWS = 100_000
WABBIT = "-m", "vowpalwabbit", "--quiet"


class Sparse(NamedTuple):
    """A file, and Vowpal Wabbit's options for it: one pass, at the best of the rates tried on validation rows."""

    rows: int
    bits: int
    classes: int
    options: str

    def __str__(self) -> str:
        return f"a LIBSVM file of {self.rows:,} × {2**self.bits:,}, {self.classes} classes"


FILES = (
    Sparse(4_000_000, 18, 2, "--loss_function logistic --binary -l 2 -b 18"),
    Sparse(12_000_000, 18, 2, "--loss_function logistic --binary -l 2 -b 18"),
    Sparse(2_000_000, 14, 10, "--loss_function logistic --oaa 10 -l 1 -b 18"),
)


def _apart(write: Callable[..., None], *arguments: Any) -> None:
    writer = Process(target=write, args=arguments)  # so that this process stays small
    writer.start()
    writer.join()


def _ours(file: Path, *options: str | Path) -> Result:
    folder = file.parent
    cost = measure("-m", "torchgd", "train", file, "--out", folder / "model", "--logdir", folder, "--json", *options)
    return Result(cost.seconds, f"{json.loads(cost.output)['accuracy']:.2%}", cost.peak_mib)


def _wabbit(stem: Path, test: Path, options: str) -> Result:
    """Scoring is left out of its time, though not of ours."""
    model, predictions = stem.with_suffix(".model"), stem.with_suffix(".predictions")
    cost = measure(*WABBIT, "-d", stem.with_suffix(".vw"), "--cache", "--holdout_off", "-f", model, *options.split())
    binary = re.findall("--binary", options)
    measure(*WABBIT, "-d", test.with_suffix(".vw"), "-t", "-i", model, "-p", predictions, *binary)
    labels = [line.split()[0] for line in test.with_suffix(".vw").read_text().splitlines()]
    right = sum(float(a) == float(b) for a, b in zip(labels, predictions.read_text().split(), strict=True))
    return Result(cost.seconds, f"{right / len(labels):.2%}", cost.peak_mib)


def _written(folder: Path, file: Sparse) -> tuple[Path, Path]:
    """The stems of the training and the test file, which are made at the first call."""
    folder = folder / f"{file.rows}-{file.classes}"
    stem, test = folder / "train", folder / "test"
    if not folder.exists():
        folder.mkdir()
        for seed, (path, count) in enumerate([(stem, file.rows), (test, TEST_ROWS)]):
            _apart(write_sparse, path, sized(count), 2**file.bits, file.classes, seed)
        _ours(test.with_suffix(".svm"), "--stream", "--cache", folder / "shards", "--epochs", "2")  # which compiles
    return stem, test


def memory_against_stream(folder: Path, file: Sparse) -> dict[str, Result]:
    stem, test = _written(folder, file)
    run = partial(_ours, stem.with_suffix(".svm"), "--test", test.with_suffix(".svm"), "--model", "svm")
    _ours(test.with_suffix(".svm"))  # which compiles
    with TemporaryDirectory(dir=folder) as shards:
        return {OURS: run(), "torchgd, with --stream": run("--stream", "--cache", shards)}


def against_wabbit(folder: Path, file: Sparse, cached: bool) -> dict[str, Result]:
    stem, test = _written(folder, file)
    shards = stem.with_name("shards")
    options = "--model", "svm", "--stream", "--cache", shards
    streamed = partial(_ours, stem.with_suffix(".svm"), "--test", test.with_suffix(".svm"), *options)
    contenders = {OURS: streamed, "Vowpal Wabbit": partial(_wabbit, stem, test, file.options)}
    if cached and not stem.with_suffix(".vw.cache").exists():
        for run in contenders.values():
            run()
    if not cached:
        shutil.rmtree(shards)
        stem.with_suffix(".vw.cache").unlink(missing_ok=True)
    return {name: run() for name, run in contenders.items()}


def against_memory(folder: Path, rows: int) -> dict[str, Result]:
    """Both are scored on the same rows, made by the same rule."""
    file, test = folder / f"{rows}.csv", folder / "test.csv"
    _apart(write_table, folder / "all.csv", sized(rows) + sized(TEST_ROWS))
    with (folder / "all.csv").open("rb") as source, file.open("wb") as trained, test.open("wb") as scored:
        trained.write(header := next(source))
        scored.writelines([header, *(next(source) for _ in range(sized(TEST_ROWS)))])
        shutil.copyfileobj(source, trained)
    run = partial(_ours, file, "--target", "outcome", "--test", test)
    return {OURS: run("--stream", "--cache", folder), "torchgd, in memory": run()}


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as name:
        for file in FILES:
            for cached, run in ((False, "first run"), (True, "cached")):
                work = partial(against_wabbit, Path(name), file, cached)
                yield Row("command", f"train --stream, {run}: {file}", work, slow=file != FILES[0])
        yield Row("command", f"train in memory: {FILES[0]}", partial(memory_against_stream, Path(name), FILES[0]))
        for count in (1_000_000, 10_000_000):
            work = partial(against_memory, Path(name), count)
            yield Row("command", f"train --stream, first run: a CSV file of {count:,} × 16", work, count > 1_000_000)
