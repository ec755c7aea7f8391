"""A progress bar for a fit."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, track

from torchgd.history import Callback, Run
from torchgd.report.terminal import printable, speaks


class ProgressBar(Callback):
    """Shows the epochs done, the loss and the training time on standard error.

    Where standard error is not a terminal, it writes one line as the fit ends.
    """

    def __init__(self, label: str = "training") -> None:
        self.label = label

    def on_start(self, run: Run) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            disable=run.rank > 0,
            redirect_stdout=False,  # or what other callbacks print would move to standard error
        )
        self._task = self._progress.add_task(
            printable(self.label), total=run.epochs, completed=run.history.epochs, status=""
        )
        self._progress.start()

    def on_epoch(self, run: Run) -> None:
        history = run.history
        status = f"loss {history.loss[-1]:<7.4g} {history.seconds[-1]:.2f} s" if history.epochs else ""
        if history.stop_reason not in (None, "epochs"):
            status += f" ({history.stop_reason})"
        self._progress.update(self._task, completed=history.epochs, status=status)

    def on_end(self, run: Run) -> None:
        if run.history.stop_reason == "converged":  # a solver's limit is no measure of what was left to do
            self._progress.update(self._task, total=run.history.epochs)
        self.on_epoch(run)  # the reason for stopping is known only now
        self._progress.stop()


def tracked(items: Sequence[Any], label: str) -> Iterable[Any]:
    """The items, with a bar on standard error as they are taken."""
    return track(items, label, console=Console(stderr=True), disable=not speaks())
