"""Make the most of ten minutes on a GPU: the CUDA tests first, then a search over tile sizes, then the benchmarks.

Each stage's output is shown, and written to its own file as it comes. Nothing is installed, and no data is needed.
"""

import argparse
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

ROOT = Path(__file__).resolve().parent.parent
WORKERS = ["--numprocesses", str(min(12, os.cpu_count() or 1))] if find_spec("xdist") else []
STAGES = {
    "tests": ["-m", "pytest", "-q", "--tb=short", "-m", "cuda", "tests", *WORKERS],
    "tuning": ["scripts/bench/tune_cuda.py"],
    "epochs": ["scripts/bench/fit_cuda.py"],
    "steps": ["scripts/bench/step_cuda.py"],
    "devices": ["scripts/bench/device_cuda.py"],
    "compiled-steps": ["scripts/bench/step_cuda.py", "--compiled"],
}


def run_stage(name: str, folder: Path, seconds: float) -> int:
    """Returns the stage's exit status. It is stopped after this many seconds."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if name == "tests":
        variables["OMP_NUM_THREADS"] = "2"  # for each worker
    command = [sys.executable, *STAGES[name]]
    with (
        (folder / f"{name}.md").open("w", buffering=1, encoding="utf-8") as file,
        subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as stage,
    ):
        timer = threading.Timer(seconds, stage.kill)
        timer.start()
        try:
            for line in stage.stdout or ():
                print(line, end="", flush=True)
                file.write(line)
        finally:
            timer.cancel()
    return stage.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only this one; repeatable")
    parser.add_argument("--minutes", type=float, default=10, help="the limit for all the stages (default: 10)")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "cuda", help="the folder for the results")
    options = parser.parse_args()
    deadline = monotonic() + 60 * options.minutes
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("This check needs a CUDA device, and torch finds none.")
    options.out.mkdir(parents=True, exist_ok=True)

    failed = []
    for name in options.stage or STAGES:
        print(f"\n## {name}\n", flush=True)
        start = monotonic()
        status = run_stage(name, options.out, max(0, deadline - start))
        print(f"\n{name} took {monotonic() - start:.0f} s.", flush=True)
        if status and monotonic() >= deadline:
            sys.exit(f"Time ran out during the stage '{name}'. The results so far are in {options.out}.")
        if status and name == "tests":
            sys.exit("The CUDA tests failed, so nothing was timed.")
        if status:
            failed.append(name)
    if failed:
        sys.exit(f"These stages failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
