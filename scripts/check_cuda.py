"""Run the CUDA tests and then the GPU benchmarks: python scripts/check_cuda.py [--no-compile]

It needs a card, this repository, torch, torchvision, Triton, Numba, scikit-learn, pytest and Hypothesis.
It installs nothing.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUITES = [
    "tests/backends/test_step_conformance.py",
    "tests/backends/test_epoch_conformance.py",
    "tests/backends/test_extending.py",
    "tests/backends/test_triton.py",
    "tests/optim/test_known_faults.py",
    "tests/estimators/test_kernel_svm.py",
]


def succeeds(*arguments: str) -> bool:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode == 0


def main() -> None:
    if not succeeds("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"):
        sys.exit("This check needs a CUDA device, and torch finds none.")
    if not succeeds("-m", "pytest", "-q", "-m", "cuda", *SUITES):
        sys.exit("The CUDA tests failed, so nothing was timed.")
    benchmarks = [["scripts/bench/fit_cuda.py"], ["scripts/bench/step_cuda.py", *sys.argv[1:]]]
    failed = [command[0] for command in benchmarks if not succeeds(*command)]
    if failed:
        sys.exit(f"The CUDA tests passed, but {' and '.join(failed)} failed.")


if __name__ == "__main__":
    main()
