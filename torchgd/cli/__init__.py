"""The command line. A command imports torch only once it runs, so that --help is quick."""

import atexit
import gc
import io
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from typing import TYPE_CHECKING

import typer
from typer.core import TyperGroup

from torchgd.cli import explain_and_race, export, mnist, train, use_model
from torchgd.runtime.limits import spare_address_space
from torchgd.tables.messages import OptionError

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

BY_READER: dict[str, dict[str, Callable[..., None]]] = {  # as --help lists the commands
    "If you train in PyTorch": {
        "mnist": mnist.mnist,
        "compare-optimizers": mnist.compare_optimizers,
        "gradcheck": mnist.gradcheck,
    },
    "If you are learning how descent works": {
        "explain": explain_and_race.explain,
        "race": explain_and_race.race,
    },
    "If you have a file": {
        "train": train.train,
        "compare": train.compare,
        "predict": use_model.predict,
        "evaluate": use_model.evaluate,
        "inspect": use_model.inspect,
        "export": export.export,
    },
}
COMMANDS = {name: command for commands in BY_READER.values() for name, command in commands.items()}
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}


class _GroupedByReader(TyperGroup):
    """Typer groups commands only in its Rich help, which is slow to import."""

    def format_commands(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        width = max(map(len, COMMANDS))
        for reader, names in BY_READER.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(limit=sys.maxsize)) for name in names]
            with formatter.section(reader):
                formatter.write_dl(rows)


class _WithoutPandas:
    """Arrow imports pandas wherever it is installed, which takes longer than a small command. No command needs it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Only importing it fails. torch's optimizers look it up, and expect no error from that."""
        return ModuleSpec(name, self) if name == "pandas" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        raise ModuleNotFoundError("the command line does not use pandas", name=spec.name)

    exec_module = create_module


class _WithLazyNumpyTools:
    """SciPy imports all of NumPy's names, and these two take a tenth of a small command's time. They load if used."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name not in ("numpy.f2py", "numpy.testing"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return str(error) or type(error).__name__


def main(args: Sequence[str] | None = None, *, command: str | None = None) -> None:
    """Run the command line, and exit with its status.

    Args:
        args: the arguments; by default the process's.
        command: offer this command alone, as a script does.
    """
    if args is None:
        # The process is ours. Importing torch and Numba makes a mass of objects that are never garbage, and the
        # collector would spend over a second looking through them as they load and again at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        spare_address_space()
        sys.meta_path[:0] = [_WithoutPandas(), _WithLazyNumpyTools()]
        if isinstance(sys.stdout, io.TextIOWrapper):  # a label that the locale lacks must not end the command
            sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        help="Gradient descent on PyTorch, written from the formulas and compiled.",
        epilog="If you use scikit-learn, you need no command: import from torchgd.estimators.",
        cls=_GroupedByReader,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings=SETTINGS,
    )
    for name in [command] if command else COMMANDS:
        app.command(name, context_settings=SETTINGS)(COMMANDS[name])
    try:
        app(args)
    # RuntimeError covers divergence, and a device that has run out of memory.
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError) as error:
        from torchgd.report.terminal import note

        note(f"Error: {_cause(error)}", "red", every_rank=True)
        raise SystemExit(2 if isinstance(error, OptionError) else 1) from error
