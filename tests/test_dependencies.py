"""What old releases of the dependencies get wrong, beside the newest releases of their own dependencies."""

import subprocess
import sys

import pytest

from torchgd.cli import main


def test_the_tensorboard_server_starts():
    command = [sys.executable, "-m", "tensorboard.main", "--help"]
    assert "--logdir" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_missing_argument_is_named(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["train"])
    assert raised.value.code == 2 and "Missing argument" in capsys.readouterr().err
