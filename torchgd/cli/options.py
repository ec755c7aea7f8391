"""The options that commands share."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from torchgd.runtime import devices


class DeviceName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class _DeviceChoiceHandler(logging.Handler):
    """Shows why a device was chosen, once for all the fits that make the same choice."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        from torchgd.report.terminal import note

        if record.getMessage() != self.last:
            self.last = record.getMessage()
            note(self.last)


def explain_device_choices() -> None:
    devices.LOG.handlers = [_DeviceChoiceHandler()]
    devices.LOG.propagate = False
    devices.LOG.setLevel(logging.INFO)


def chosen_device(name: str, saving: float = 0.0) -> str:
    explain_device_choices()
    return devices.choose_device(str(name), saving)


DEFAULT_LOGDIR = Path("runs")

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the order of the rows.")]
Device = Annotated[DeviceName, Option(case_sensitive=False, help="auto takes the quicker, and says why.")]
Logdir = Annotated[Path, Option(file_okay=False, help="Each run gets a new TensorBoard folder in here.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON instead of a table.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one yet.")]
