"""Time and peak memory of the whole MNIST command, beside a process that only imports torch.

    python scripts/bench/command.py --data-dir DIR

Options that this script does not know go to train_mnist.py. It needs Linux or macOS.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import print_header, print_row

TRAIN = Path(__file__).resolve().parents[1] / "train_mnist.py"
MIB = 2**20


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    output: bytes


def measure(*arguments: str | Path) -> Cost:
    """Run Python to its exit. This process stays small, since a child's peak memory starts from its parent's."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(errors.read().decode())
        return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB, output.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    options, rest = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as logdir:
        command = [str(TRAIN), "--device", "cpu", "--logdir", logdir, "--json", *rest]
        records = json.loads(measure(*command).output)  # also warms the compile cache and the disk's
        # In turns, so that a change in the machine's load falls on both.
        turns = [(measure("-c", "import torch"), measure(*command)) for _ in range(options.repeats)]

    sides = list(zip(*turns, strict=True))
    seconds = [statistics.median(cost.seconds for cost in costs) for costs in sides]
    peaks = [max(cost.peak_mib for cost in costs) for costs in sides]
    best = max(record["test_accuracy"] for record in records)
    print(f"{records[0]['dataset']}, {len(records)} run(s): the best test accuracy is {best:.2%}\n")
    print_header("Measure", "import torch", "Command", "Ratio")
    for name, (base, own), style in (
        (f"Seconds, median of {options.repeats}", seconds, ".2f"),
        ("Peak MiB", peaks, ",.0f"),
    ):
        print_row(name, format(base, style), format(own, style), f"{own / base:.2f}×")


if __name__ == "__main__":
    main()
