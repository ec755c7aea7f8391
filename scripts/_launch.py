"""Starts a command for a script, on a Python that may have nothing installed."""

import shlex
import sys
from pathlib import Path


def launch(command: str) -> None:
    try:
        from torchgd.cli import main

        main(command=command)
    except ModuleNotFoundError as error:
        project = shlex.quote(str(Path(__file__).resolve().parents[1]))
        sys.exit(
            f"This Python lacks the module '{error.name}'. Set the project up with\n\n"
            f"    cd {project} && make install && . .venv/bin/activate\n\n"
            "or install it into the environment you are in (Python 3.11 or newer) with\n\n"
            f"    python -m pip install -e {project}"
        )
