"""The options of the commands that work on a user's own files."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchgd.tables.train.options import columns as columns
from torchgd.tables.train.options import reading as reading

File = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="CSV, TSV or LIBSVM (compressed too), Parquet, a workbook, or a folder with a folder of texts per class.",
    ),
]
TargetColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="The column to predict. Without a header: 1, 2, ...")
]


def grouped(**groups: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the options of each group's function, and pass it what that function makes of them.

    Typer reads options from a signature, so without this each command would have to repeat them.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}
        parameters = [value for name, value in inspect.signature(command).parameters.items() if name not in groups]
        parameters += [parameter for group in members.values() for parameter in group.values()]

        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def run(**values: object) -> None:
            made = {}
            for name, group in groups.items():
                arguments = {option: values.pop(option) for option in members[name]}
                made[name] = group(**arguments)
            command(**values, **made)

        vars(run)["__signature__"] = inspect.Signature([value.replace(kind=value.KEYWORD_ONLY) for value in parameters])
        return run

    return decorate
