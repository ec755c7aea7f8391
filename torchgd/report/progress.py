"""Progress bars for fits."""

from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from torchgd.history import Callback, Run
from torchgd.report.terminal import printable


class Bars(Progress):
    """A display on standard error for any number of bars. Without a terminal it is written once, at the end."""

    def __init__(self, disable: bool = False) -> None:
        console = Console(stderr=True)
        if console.is_jupyter and not find_spec("ipywidgets"):  # Rich would show nothing; plain text shows the end
            console = Console(stderr=True, force_jupyter=False, force_terminal=False)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            disable=disable,
            redirect_stdout=False,  # or what other callbacks print would move to standard error
        )

    def stop(self) -> None:
        if self.console.is_jupyter:  # there Rich does not draw the final state by itself
            self.refresh()
        if not self.disable:
            super().stop()


class ProgressBar(Callback):
    """Shows the epochs done, the loss and the training time on standard error.

    Where standard error is not a terminal, it writes one line as the fit ends.

    Args:
        bars: a display that is already running, to share with other fits.
    """

    def __init__(self, label: str = "training", bars: Bars | None = None) -> None:
        self.label = label
        self._shared = bars

    def on_start(self, run: Run) -> None:
        self._bars = self._shared or Bars(disable=run.rank > 0)
        self._bar = self._bars.add_task(
            printable(self.label), total=run.epochs, completed=run.history.epochs, status=""
        )
        self._bars.start()

    def on_epoch(self, run: Run) -> None:
        history = run.history
        status = f"loss {history.loss[-1]:<7.4g} {history.seconds[-1]:.2f} s" if history.epochs else ""
        if history.stop_reason not in (None, "epochs"):
            status += f" ({history.stop_reason})"
        self._bars.update(self._bar, completed=history.epochs, status=status)

    def on_end(self, run: Run) -> None:
        if run.history.stop_reason == "converged":  # a solver's limit is no measure of what was left to do
            self._bars.update(self._bar, total=run.history.epochs)
        self.on_epoch(run)  # the reason for stopping is known only now
        if not self._shared:
            self._bars.stop()
        del self._bars  # it holds a lock, and an estimator that keeps this callback must still pickle
