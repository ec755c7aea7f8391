"""Install torchgd as a user would, and use it from another folder while the package is read-only.

python scripts/check_install.py [REQUIREMENT] [--dependencies]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def built_wheel(folder: Path) -> Path:
    """From a copy, since setuptools would also pack whatever an earlier build left behind."""
    source = folder / "source"
    shutil.copytree(ROOT / "torchgd", source / "torchgd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in source.glob("torchgd/**/*") if path.is_file()}
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    if missing := (expected | {"torchgd/py.typed"}) - set(zipfile.ZipFile(wheel).namelist()):
        sys.exit(f"The wheel lacks {', '.join(sorted(missing))}.")
    return wheel


def install(requirement: str | Path, environment: Path, dependencies: bool) -> Path:
    """Gives the package's folder."""
    venv.create(environment, symlinks=True)
    only = [] if dependencies else ["--no-deps"]
    subprocess.run([*PIP, "--python", environment / "bin/python", "install", *only, requirement], check=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    if not dependencies:  # Python reads no .pth file in a folder added this way, so an editable torchgd stays unseen
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages / "torchgd"


def as_a_user(home: Path, *command: str | Path) -> str:
    """Run a command with an empty home, and give its output. Root first gives up its right to ignore permissions."""
    if os.geteuid() == 0:
        command = ("setpriv", "--inh-caps=-dac_override", "--bounding-set=-dac_override", *command)
    hidden = ("PYTHONPATH", "TORCHGD_DATA", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    variables = {name: value for name, value in os.environ.items() if name not in hidden} | {"HOME": str(home)}
    return subprocess.run(command, cwd=home, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def confirm(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def use(programs: Path, package: Path, home: Path) -> None:
    python = programs / "python"
    torchgd = programs / "torchgd"
    where = "import os, torchgd; print(*torchgd.__path__, os.access(*torchgd.__path__, os.W_OK))"
    confirm(as_a_user(home, python, "-c", where) == f"{package} False\n", "the installed package loads, read-only")

    (run,) = json.loads(as_a_user(home, torchgd, "mnist", "--model", "svm", "--optimizer", "adagrad", "--json"))
    confirm(run["test_accuracy"] > 0.88, "torchgd mnist learns the sample")

    rows = [f"{size},{'large' if size >= 50 else 'small'}\n" for size in [*range(40), *range(60, 100)] * 2]
    (home / "sizes.csv").write_text("".join(["size,kind\n", *rows]))
    as_a_user(home, torchgd, "train", "sizes.csv", "--target", "kind", "--out", "model")
    predictions = as_a_user(home, torchgd, "predict", "model", "sizes.csv").split()[1:]
    confirm(predictions == [row.split(",")[1].strip() for row in rows], "torchgd train and predict get a file right")

    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    as_a_user(home, python, "-c", example)
    confirm(any(home.rglob("*.nbc")), "the README's example runs, and compiled code is kept in the user's cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("requirement", nargs="?", help="such as git+file://PATH; by default a wheel of this checkout")
    parser.add_argument("--dependencies", action="store_true", help="install them too, and do not borrow this Python's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        package = install(options.requirement or built_wheel(folder), folder / "venv", options.dependencies)
        subprocess.run(["chmod", "-R", "a-w", package], check=True)
        (folder / "home").mkdir()
        use(folder / "venv/bin", package, folder / "home")


if __name__ == "__main__":
    main()
