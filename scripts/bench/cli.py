"""Time and peak memory of `torchgd train` on a large CSV file, as a whole process, beside pandas and scikit-learn.

    python scripts/bench/cli.py [--rows 1000000] [--peer LinearSVC ...] [--folder DIR]

The file is made up: 12 columns of numbers on different scales, two with empty cells, 4 of categories, and two classes
that a noisy linear rule decides. It needs Linux or macOS.
"""

import argparse
import json
import statistics
import tempfile
from multiprocessing import Process
from pathlib import Path

from command import measure
from timing import print_header, print_row

PEER = Path(__file__).with_name("cli_peer.py")
NUMBERS, CATEGORIES = 12, (3, 5, 8, 12)
CHUNK = 250_000


def write_table(path: Path, rows: int) -> None:
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    weights, scales = random.normal(size=NUMBERS), 10.0 ** random.integers(0, 4, NUMBERS)
    effects = [random.normal(size=count) for count in CATEGORIES]
    for start in range(0, rows, CHUNK):
        size = min(CHUNK, rows - start)
        values = random.normal(size=(size, NUMBERS))
        score = values @ weights + random.logistic(size=size)
        values[:, :2][random.random((size, 2)) < 0.02] = np.nan
        frame = pd.DataFrame(((values + 3) * scales).round(2)).add_prefix("amount_")
        for index, effect in enumerate(effects):
            codes = random.integers(len(effect), size=size)
            frame[f"group_{index}"] = np.array([f"kind_{code}" for code in range(len(effect))])[codes]
            score += effect[codes]
        frame["outcome"] = np.where(score > 0, "yes", "no")
        frame.to_csv(path, mode="a" if start else "w", header=not start, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--peer", nargs="*", default=["LinearSVC", "LogisticRegression"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use them again")
    options = parser.parse_args()

    seconds = statistics.median(measure("-m", "torchgd", "--help").seconds for _ in range(5))
    print(f"torchgd --help: {seconds:.2f} s\n")
    print_header("Rows", "Program", "Accuracy", "Seconds", "Peak MiB", "Time over ours")
    with tempfile.TemporaryDirectory() as scratch:
        for rows in options.rows:
            file = Path(options.folder or scratch) / f"table-{rows}.csv"
            if not file.exists():
                writer = Process(target=write_table, args=(file, rows))  # so that this process stays small
                writer.start()
                writer.join()
            train = ["train", str(file), "--target", "outcome", "--out", f"{scratch}/model", "--logdir", scratch]
            programs = {"torchgd train": ["-m", "torchgd", *train, "--json"]}
            programs |= {name: [str(PEER), str(file), "outcome", name, f"{scratch}/peer"] for name in options.peer}
            # In turns, so that a change in the machine's load falls on all. The median leaves out a first compile.
            turns = [[measure(*program) for program in programs.values()] for _ in range(options.repeats)]
            times = [statistics.median(cost.seconds for cost in costs) for costs in zip(*turns, strict=True)]
            for name, time, cost in zip(programs, times, turns[-1], strict=True):
                accuracy, peak = json.loads(cost.output)["accuracy"], f"{cost.peak_mib:,.0f}"
                print_row(f"{rows:,}", name, f"{accuracy:.2%}", f"{time:.1f}", peak, f"{time / times[0]:.1f}×")


if __name__ == "__main__":
    main()
