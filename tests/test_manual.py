"""Every code sample in the README and docs/ runs, and every link leads somewhere.

A page's `python` and `sh` blocks run in order, in one namespace and one new folder, on a part of the MNIST sample. Data
files that its commands name are made up, with the columns that they name. Output and data belong in `text` blocks.

A block that cannot run here says why on its opening fence, and holds only such lines:

    ```sh not-run: installs packages

Its Python must still compile, and its torchgd commands may use only options that exist.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import dump_svmlight_file

from torchgd import plot
from torchgd.cli import main
from torchgd.data import mnist
from torchgd.experiments import explain as lesson
from torchgd.plot import files

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {"train_mnist": "mnist", "compare_optimizers": "compare-optimizers", "check_gradients": "gradcheck"}
COMMAND = re.compile(rf"(?:^torchgd|-m torchgd|scripts/({'|'.join(SCRIPTS)})\.py)(?= |$)")
USES_THE_NETWORK = re.compile(r"\bpip\b|\bmake \w|--download|download=True|https?://")
ROWS = 60

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Sample(NamedTuple):
    language: str
    remark: str
    code: str

    def lines(self):
        return [line for line in self.code.replace("\\\n", " ").splitlines() if shlex.split(line, comments=True)]


def samples(text):
    blocks = re.findall(r"^ *```(\w*) *(.*)\n((?s:.*?))^ *```$", text, re.MULTILINE)
    return [Sample(language, remark, dedent(code)) for language, remark, code in blocks if language != "text"]


def arguments(line):
    """What a line passes to `torchgd`, and the file that it sends the output to. None for any other command."""
    if not (found := COMMAND.search(line)):
        return None
    words = ([SCRIPTS[found[1]]] if found[1] else []) + shlex.split(line[found.end() :], comments=True)
    return (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)


def is_simple(line):
    """Whether it can run in this process, which spares seconds of imports."""
    return line.startswith(("torchgd", "python ")) and arguments(line) and not re.search(r"[|&;<$*]", line)


def torchgd(words, capsys):
    with pytest.raises(SystemExit) as raised:
        main(words)
    output, errors = capsys.readouterr()
    assert raised.value.code == 0, f"torchgd {shlex.join(words)}\n{errors}"
    return output


def make_up_files(code):
    """Every file gets all the columns. The targets are 0 and 1, which serve as classes and as numbers."""
    random, y = np.random.default_rng(0), np.arange(ROWS) % 2

    def named(options):
        return re.findall(rf"--(?:{options}) (\w+)", code)

    columns = {name: y + random.normal(size=ROWS) for name in named("feature|number") or ["a", "b"]}
    numbers = np.column_stack(list(columns.values()))
    columns |= dict.fromkeys(named("target|category"), y) | dict.fromkeys(named("keep|ignore"), range(ROWS))
    columns |= {name: [f"word{row % 7} and word{row % 2}" for row in range(ROWS)] for name in named("text")}
    for name, kind in re.findall(r"([\w-]+\.(csv|tsv|parquet|svm|libsvm)(?:\.gz)?)\b", code):
        if kind == "parquet":
            pd.DataFrame(columns).to_parquet(name)
        elif kind.endswith("svm"):
            dump_svmlight_file(numbers, y, name, zero_based=False)
        else:
            pd.DataFrame(columns).to_csv(name, sep="," if kind == "csv" else "\t", index=False)


def run_shell(sample, capsys):
    if not all(map(is_simple, sample.lines())):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", sample.code], env=os.environ | {"PATH": path}, check=True)
        return
    for words, destination in map(arguments, sample.lines()):
        output = torchgd(words + ["--seconds", "0.02"] * (words[0] == "race"), capsys)
        if destination:
            Path(destination).write_text(output, encoding="utf-8")


def check_without_running(sample, capsys):
    if sample.language == "python":
        compile(sample.code, "sample", "exec")
        return
    for words, _ in filter(None, map(arguments, sample.lines())):
        torchgd([*words, "--help"], capsys)  # an unknown option is refused before the help is shown


@pytest.fixture
def folder(tmp_path, monkeypatch, few_digits):
    monkeypatch.chdir(tmp_path)
    Path("scripts").symlink_to(ROOT / "scripts")
    monkeypatch.delenv("TORCHGD_DATA", raising=False)
    monkeypatch.setattr(mnist, "user_cache_path", lambda name: tmp_path / "cache")
    # For speed, animations are short, and `torchgd explain` builds its figures but leaves rendering to its own tests.
    for animation in (plot.path_animation, plot.line_animation):
        monkeypatch.setitem(animation.__kwdefaults__, "frames", 2)
    monkeypatch.setattr(lesson, "PATH_POINTS", 3)
    monkeypatch.setattr(files, "save", lambda picture, path: Image.new("P", (1, 1)).save(path))
    return tmp_path


@each_page
@pytest.mark.filterwarnings("ignore:Animation was deleted without rendering")
def test_the_samples_run(page, folder, capsys):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "sample"}
    make_up_files("".join(sample.code for sample in samples(text) if sample.language == "sh"))
    for sample in samples(text):
        assert sample.language in ("python", "sh"), sample
        if sample.remark:
            assert re.fullmatch(r"not-run: \w.+", sample.remark), sample
            check_without_running(sample, capsys)
            continue
        if USES_THE_NETWORK.search(re.sub(r"#.*", "", sample.code)):
            pytest.fail(f"Mark this as not-run:\n{sample.code}")
        if sample.language == "python":
            exec(compile(sample.code, page.name, "exec"), namespace)
        else:
            run_shell(sample, capsys)

    if drawn := {path.name for path in folder.iterdir() if path.suffix in (".png", ".gif")}:
        assert drawn == set(re.findall(r"\(images/(.+?)\)", text))
        assert all((page.parent / "images" / name).stat().st_size < 100_000 for name in drawn)


def test_samples_are_found_and_a_wrong_option_is_noticed(capsys):
    text = "```text\n1\n```\n- A list:\n  ```python\n  x = 1\n  ```\n```sh not-run: why\ntorchgd race --fast\n```\n"
    python, shell = samples(text)
    assert python == ("python", "", "x = 1\n")
    with pytest.raises(AssertionError, match="No such option"):
        check_without_running(shell, capsys)


@each_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
