"""Run the tests that touch each dependency on its declared minimum: python scripts/check_minimums.py [pytest options]

The minimums go into a folder of their own, ahead of this environment's packages; torch stays as it is installed. If the
system's own Python has this one's minor version it runs the tests, since Debian 12's 3.11.2 has faults that later
releases lack.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
SYSTEM_PYTHON = Path("/usr/bin", f"python{sysconfig.get_python_version()}")
AS_INSTALLED = {"torch", "torchvision"}
FOR_THE_TESTS = ["pandas"]  # in a version that suits the oldest NumPy
# Each test, file or folder, and the dependencies that it is here for.
TESTS = {
    "tests/data": "platformdirs",
    "tests/tables": "pyarrow python-calamine webencodings regex safetensors lazy-loader",
    "tests/runtime/test_storage.py": "safetensors",
    "tests/training/test_checkpoints.py::test_a_stored_checkpoint_resumes": "safetensors",
    "tests/report": "tensorboard google-crc32c pillow rich",
    "tests/plot": "matplotlib",
    "tests/cli/test_scripts.py": "typer",
    "tests/cli/test_own_files.py": "typer rich pyarrow",
    "tests/cli/test_pictures.py": "pillow",
    "tests/cli/test_stream.py": "filelock pyarrow",
    "tests/estimators/test_interface.py": "scikit-learn scipy numpy threadpoolctl numba",
    "tests/estimators/test_scikit_learn_names.py": "scikit-learn",
    "tests/estimators/test_scikit_learn_paths.py": "scikit-learn",
    "tests/runtime/test_jit.py": "numba",
    "tests/test_dependencies.py": "tensorboard typer",
}


def minimums() -> list[str]:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    wanted = [each for each in map(Requirement, declared) if each.name not in AS_INSTALLED]
    if untested := {each.name for each in wanted} - set(" ".join(TESTS.values()).split()):
        sys.exit(f"Name a test in {Path(__file__).name} for {', '.join(sorted(untested))}.")
    return [f"{requirement.name}=={lowest_version(requirement)}" for requirement in wanted]


def lowest_version(requirement: Requirement) -> str:
    return next(bound.version for bound in requirement.specifier if bound.operator == ">=")


def installed(pins: list[str]) -> Path:
    """The folder that holds these versions. It is kept for as long as they stay the same."""
    home = ROOT / "build" / "minimums"
    folder = home / hashlib.sha256(" ".join(pins).encode()).hexdigest()[:12]
    if not folder.exists():
        shutil.rmtree(home, ignore_errors=True)
        options = ["--quiet", "--disable-pip-version-check", "--only-binary=:all:", "--no-warn-conflicts"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", home / "new", *pins], check=True)
        (home / "new").rename(folder)
    return folder


def main() -> None:
    if sys.version_info[:2] != (3, 11):
        sys.exit("The minimums are those of the oldest supported Python. Run this with Python 3.11.")
    pins = minimums()
    folder = installed(pins + FOR_THE_TESTS)
    python = SYSTEM_PYTHON if SYSTEM_PYTHON.exists() else Path(sys.executable)
    path = os.pathsep.join(map(str, [ROOT, folder, sysconfig.get_path("purelib")]))
    variables = os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(folder / "compiled")}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer packages behind the minimums offer plugins too
    variables.pop("TORCHGD_DATA", None)  # the large data sets would only take longer
    print(subprocess.check_output([python, "--version"], text=True).strip(), "with", *pins, flush=True)
    tests = [] if any(word.startswith("tests") for word in sys.argv[1:]) else list(TESTS)
    command = [str(python), "-m", "pytest", "-q", "-p", "xdist.plugin", *tests, *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=ROOT, env=variables).returncode)


if __name__ == "__main__":
    main()
