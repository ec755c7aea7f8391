import json
import os
from typing import NamedTuple

import pytest

from torchgd.cli import main
from torchgd.data import mnist


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def full_mnist():
    """Ask for it before `cli`, which hides the variable."""
    return os.environ.get("TORCHGD_DATA") or pytest.skip("TORCHGD_DATA does not name a folder with MNIST")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder, with no data set on disk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCHGD_DATA", raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(mnist, "user_cache_path", lambda name: tmp_path / "cache")

    def run(words, *more):
        with pytest.raises(SystemExit) as raised:
            main([*words.split(), *map(str, more)])
        return Result(raised.value.code, *capsys.readouterr())

    return run
