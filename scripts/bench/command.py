"""Time and peak memory of the whole MNIST command, beside a process that only starts PyTorch.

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
BASELINE = (
    "import torch; from torch.utils.tensorboard import SummaryWriter; "
    "torch.optim.Adagrad([torch.zeros(10, 784, requires_grad=True)])"
)
TIME_LIMIT = 1.6  # times the baseline's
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
    parser.add_argument("--model", default="svm")
    parser.add_argument("--optimizer", default="adagrad")
    parser.add_argument("--repeats", type=int, default=5)
    options, rest = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as logdir:
        choice = ["--model", options.model, "--optimizer", options.optimizer, "--device", "cpu"]
        command = [str(TRAIN), *choice, "--logdir", logdir, "--json", *rest]
        (record,) = json.loads(measure(*command).output)  # also warms the compile cache and the disk's
        # In turns, so that a change in the machine's load falls on both.
        turns = [(measure("-c", BASELINE), measure(*command)) for _ in range(options.repeats)]

    baseline, ours = zip(*turns, strict=True)
    seconds = [statistics.median(cost.seconds for cost in costs) for costs in (baseline, ours)]
    peaks = [max(cost.peak_mib for cost in costs) for costs in (baseline, ours)]
    data_mib = (record["train_rows"] + record["test_rows"]) * 28 * 28 * 4 / MIB

    print(f"{record['dataset']}, {options.model}, {options.optimizer}: test accuracy {record['test_accuracy']:.2%}\n")
    print_header("Measure", "Baseline", "Command", "Ratio", "Target", "Met")
    for name, (base, own), target, style in (
        (f"Seconds, median of {options.repeats}", seconds, TIME_LIMIT * seconds[0], "{:.2f}"),
        ("Peak MiB", peaks, peaks[0] + 2 * data_mib, "{:,.0f}"),
    ):
        verdict = "yes" if own <= target else "no"
        print_row(name, style.format(base), style.format(own), f"{own / base:.2f}×", style.format(target), verdict)


if __name__ == "__main__":
    main()
