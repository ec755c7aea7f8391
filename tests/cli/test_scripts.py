"""What only a new process shows: the entry points, and what they import."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchgd.cli import COMMANDS

SCRIPTS = Path(__file__).parents[2] / "scripts"
NAMES = ["train_mnist.py", "compare_optimizers.py", "check_gradients.py"]


def python(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TORCHGD_DATA"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=120)


def imported(result):
    return set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


@pytest.mark.parametrize("entry", [["-m", "torchgd"], *([SCRIPTS / name] for name in NAMES)], ids=["module", *NAMES])
def test_help_does_not_import_torch(entry):
    result = python("-X", "importtime", *entry, "--help")
    assert result.returncode == 0
    assert "Usage:" in result.stdout
    assert imported(result) & {"typer", "torch", "numpy", "numba"} == {"typer"}


@pytest.mark.parametrize("name", NAMES)
def test_a_python_without_the_dependencies_is_told_how_to_set_up(name):
    result = python("-S", "-E", SCRIPTS / name)
    assert result.returncode == 1
    assert "make install" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_script_prints_json_alone_and_imports_nothing_it_does_not_need(tmp_path):
    choice = ["--model", "svm", "--optimizer", "adagrad", "--epochs", "1", "--logdir", tmp_path, "--json"]
    result = python("-X", "importtime", SCRIPTS / "train_mnist.py", *choice)
    assert result.returncode == 0, result.stderr[-2000:]
    (record,) = json.loads(result.stdout)
    assert record["test_accuracy"] > 0.8
    assert imported(result) & {"torch", "torchvision", "matplotlib", "sklearn"} == {"torch"}


def test_the_command_loads_numpys_tools_only_if_they_are_used():
    program = """
import atexit, sys
from torchgd.cli import main
def report():
    import numpy, scipy.sparse
    print("numpy.f2py.f2py2e" in sys.modules, callable(numpy.f2py.get_include), numpy.testing.assert_equal(1, 1))
atexit.register(report)
sys.argv = ["torchgd", "--help"]
main()
"""
    assert python("-c", program).stdout.endswith("False True None\n")


def test_torch_may_look_for_pandas_although_the_command_does_not_load_it():
    program = """
import atexit, importlib.util, sys
from torchgd.cli import main
atexit.register(lambda: print("found", importlib.util.find_spec("pandas").name))
sys.argv[1:] = ["--help"]
main()
"""
    assert python("-c", program).stdout.endswith("found pandas\n")


def test_the_help_lists_each_command_under_its_reader(cli):
    sections = [part for part in cli("--help").out.split("\n\n") if part.startswith("If you")]
    listed = [re.findall(r"^  (\S+)", section, re.MULTILINE) for section in sections]
    assert [names[0] for names in listed] == ["mnist", "explain", "train"]
    assert [name for names in listed for name in names] == list(COMMANDS)
