"""Logging a fit to TensorBoard, in a folder of its own."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import ceil, isfinite, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from torchgd.history import Callback, Run
from torchgd.report.events import SUMMARY, EventLog, file_sizes, rewound
from torchgd.report.terminal import Section, print_tables, printable

if TYPE_CHECKING:
    from torchgd.nn.inputs import Data

SAMPLE_ROWS = 2048  # a pass over all rows would cost as much as a fused epoch
SNAPSHOTS = 10  # of the weights in a run, as many as TensorBoard keeps of an image by default
STEP_POINTS = 200  # on the curve of the loss by step
LONGEST_NAME = 50  # of a class in a picture
MOST_UNITS = 50  # of a hidden layer, in the picture of its weights
MOST_CLASSES = 1000  # in a confusion matrix


def _is_snapshot(run: Run) -> bool:
    return run.history.epochs % max(1, ceil(run.epochs / SNAPSHOTS)) == 0


class TensorBoard(Callback):
    """Logs curves, histograms, pictures and hyperparameters. Every fit gets a new folder in `logdir`.

    A resumed fit goes on in its old folder. Among several ranks, only rank 0 logs. If the log cannot be written, a
    note says so and the fit goes on.

    Args:
        logdir: the folder to give to `tensorboard --logdir`.
        name: how the run's folder begins; by default the model's and the optimizer's class.
        test: (X, y) to chart as the fit runs. Unlike `fit`'s validation data, no stopping rule can see it.
        image_shape: the height and width that a row of X unfolds to, to draw each class's weights, or those of an
            MLP's first hidden units.
        classes: the name of each class, for the pictures.
        dataset, seed: for the table of hyperparameters, whose other columns are read from the fit. So is the seed,
            unless it is given.
        hparams: further columns for that table, or values to show in place of those read from the fit.

    Attributes:
        folder: the latest fit's folder; None before a fit, or if it could not be made.
    """

    def __init__(
        self,
        logdir: str | Path = "runs",
        name: str | None = None,
        *,
        test: tuple[Data, Data] | None = None,
        image_shape: tuple[int, int] | None = None,
        classes: Sequence[str] | None = None,
        dataset: str = "",
        seed: int | None = None,
        hparams: Mapping[str, object] | None = None,
    ) -> None:
        self.logdir = Path(logdir).expanduser()
        self.name = name
        self.test = test
        self.image_shape = image_shape
        self.classes = classes
        self.dataset = dataset
        self.seed = seed
        self.hparams = dict(hparams or {})
        self.folder: Path | None = None

    def on_start(self, run: Run) -> None:
        self._open(run, None)

    def state(self) -> dict[str, object] | None:
        if self.folder is None:
            return None
        return {"folder": self.folder.name, "sizes": file_sizes(self.folder)}

    def on_resume(self, run: Run, state: Any) -> None:
        """Go on in the same folder, without what was logged after the checkpoint: it is about to be logged again."""
        folder = None
        with suppress(OSError):  # the log starts afresh, and says so if it cannot be written either
            if not run.rank:
                folder = rewound(self.logdir / Path(state["folder"]).name, state["sizes"], self.name or "resumed")
        self._open(run, folder)

    def _open(self, run: Run, resumed: Path | None) -> None:
        self._measures = run.measures
        self.folder = None
        self._names, key = self._checked_names(self._measures.shape)
        if run.rank:
            return
        self._sample = self._measures.sample(SAMPLE_ROWS)
        self._test = None if self.test is None else self._measures.checked(*self.test)
        self._snapshot_epoch = run.history.epochs if resumed and _is_snapshot(run) else 0
        self._logged_steps = run.history.steps
        # A solver that resumes has no weights to show before its next iteration.
        self._last_epoch_without_weights = run.history.epochs if run.optimizer is None else 0

        hparams = self._hyperparameters(run)
        self._log = EventLog(self.logdir, self.name or f"{hparams['model']}-{hparams['optimizer']}", resumed)
        self.folder = self._log.folder
        if not resumed:
            self._log.hyperparameters(hparams)
            if key:
                self._log.text("classes", key)
        self._log.flush()

    def on_epoch(self, run: Run) -> None:
        if self.folder is None:
            return
        self._log.scalars(self._scalars(run), run.history.epochs)
        self._log_steps(run, points=ceil(STEP_POINTS / run.epochs))
        if _is_snapshot(run):
            self._log_weights(run)
        self._log.flush()

    def on_end(self, run: Run) -> None:
        history = run.history
        if self.folder and history.stop_reason == "diverged":
            self._log_divergence(run)
        elif self.folder and history.epochs > self._last_epoch_without_weights:
            if history.epochs != self._snapshot_epoch or history.best_epoch:
                self._log_weights(run)
            self._log_confusion(run)
            self._log.flush()
        for name in ("_measures", "_sample", "_test"):  # an estimator keeps its callbacks, and must not keep its data
            vars(self).pop(name, None)

    def _log_steps(self, run: Run, points: int) -> None:
        """The latest epoch's losses as at most so many points, up to the first loss that is not finite."""
        self._logged_steps = run.history.steps + run.undone_steps
        step = self._logged_steps - len(run.step_losses)
        finite = run.step_losses[np.logical_and.accumulate(np.isfinite(run.step_losses))]
        if not len(finite):  # a solver takes no steps on batches
            return
        for losses in np.array_split(finite, min(points, len(finite))):
            step += len(losses)
            self._log.scalars({"loss/train_by_step": losses.mean()}, step)

    def _log_divergence(self, run: Run) -> None:
        """The epoch in which a fit diverges is not shown to `on_epoch`, and it may be the only one."""
        if run.history.steps + run.undone_steps > self._logged_steps:
            if not run.undone_steps:
                self._log.scalars({"loss/train": run.history.loss[-1]}, run.history.epochs)
            self._log_steps(run, STEP_POINTS)
            self._log.flush()

    def _scalars(self, run: Run) -> dict[str, float]:
        history = run.history
        measures = self._measures
        recorded = {
            "loss/train": history.loss,
            "loss/validation": history.validation_loss,
            "accuracy/validation": history.validation_accuracy,
            "optimizer/learning_rate": history.lr,
            "time/train_seconds": history.seconds,
        }
        scalars: dict[str, float | None] = {tag: values[-1] for tag, values in recorded.items() if values}
        scalars["optimizer/gradient_norm"] = measures.gradient_norm(self._sample)
        scalars["accuracy/train_sample"] = measures.evaluate(self._sample)[1]
        if self._test is not None:
            scalars["loss/test"], scalars["accuracy/test"] = measures.evaluate(self._test)
        return {tag: value for tag, value in scalars.items() if value is not None}

    def _log_weights(self, run: Run) -> None:
        self._snapshot_epoch = run.history.epochs
        arrays = self._measures.parameters()
        for name, values in arrays.items():
            if values.size and isfinite(np.ptp(values)):
                self._log.histogram(f"parameters/{name}", values, run.history.epochs)
        if self.image_shape is not None:
            from torchgd.report.images import weights_image

            if "weight" in arrays:
                weights = arrays["weight"]
                names = self._names[-len(weights) :]  # one output speaks for the second class
            else:
                weights = next(iter(arrays.values()))[:MOST_UNITS]  # an MLP's first layer
                names = [f"unit {number}" for number in range(len(weights))]
            weights = weights.reshape(-1, *self.image_shape)
            self._log.image("images/weights", weights_image(weights, names), run.history.epochs)

    def _log_confusion(self, run: Run) -> None:
        parts = {"test": self._test, "validation": self._measures.validation, "train_sample": self._sample}
        name, part = next((name, part) for name, part in parts.items() if part is not None)
        classes = len(self._names)
        if classes <= MOST_CLASSES and (classified := self._measures.classified(part)):
            from torchgd.report.images import confusion_image

            true, predicted = classified
            counts = np.bincount(true * classes + predicted, minlength=classes**2).reshape(classes, classes)
            self._log.image(f"images/confusion_{name}", confusion_image(counts, self._names), run.history.epochs)

    def _checked_names(self, shape: tuple[int, int] | None) -> tuple[list[str], str]:
        """The class names to draw, and a key to them. Settings that do not fit the model fail here, not later."""
        if self.image_shape and not (shape and shape[1] == prod(self.image_shape)):
            raise ValueError(
                f"image_shape={self.image_shape} needs a linear model or an MLP, with one input for each pixel"
            )
        if shape is None:
            return [], ""
        outputs, _ = shape
        plain = ("-1", "+1") if outputs == 1 else range(outputs)
        names = [str(name) for name in (plain if self.classes is None else self.classes)]
        if len(names) != len(plain):
            raise ValueError(f"classes has {len(names)} names, but the model has {len(plain)} classes")
        if all(name.isascii() and name.isprintable() and len(name) <= LONGEST_NAME for name in names):
            return names, ""
        # The pictures' font has little beyond ASCII, so they get numbers, and a text says what each stands for.
        key = "".join(f"    {index}  {printable(name)}\n".replace("\n", " ") + "\n" for index, name in enumerate(names))
        return [str(index) for index in range(len(names))], key

    def _hyperparameters(self, run: Run) -> dict[str, str | float]:
        """The same keys, of the same types, for every run: TensorBoard makes one table of all runs."""
        group = {}
        optimizer = run.history.engine  # all that is known of a solver without an optimizer
        if run.optimizer is not None:
            group = run.optimizer.param_groups[0]
            kind = type(run.optimizer)
            optimizer = f"torch.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__
        own = {str(key): value if isinstance(value, int | float) else str(value) for key, value in self.hparams.items()}
        seed = run.seed if self.seed is None else self.seed
        return {
            "dataset": self.dataset,
            "model": self._measures.model_name,
            "optimizer": optimizer,
            "engine": run.history.engine,
            "device": self._measures.device,
            **{key: float(group.get(key, 0)) for key in ("lr", "momentum", "weight_decay")},
            "batch_size": run.batch_size,
            "epochs": run.epochs,
            "train_rows": run.rows or 0,
            "seed": "" if seed is None else str(seed),
            **own,
        }

    def log_summary(
        self,
        scores: Mapping[str, float],
        sections: Iterable[Section],
        precision_recall: tuple[NDArray[np.bool_], NDArray[np.floating]] | None = None,
    ) -> None:
        """Add a model's held-out scores and its tables to the latest fit's run, or to a new one if there was no fit.

        Args:
            precision_recall: for a curve, whether each held-out row is positive, and its probability or score.
        """
        if hasattr(self, "_log") and self._log.failed:
            return
        log = EventLog(self.logdir, self.name or "summary", self.folder, SUMMARY)
        self.folder = log.folder
        text = io.StringIO()
        print_tables(sections, Console(file=text, width=120, color_system=None, force_jupyter=False))
        log.scalars({f"{name}/held_out": value for name, value in scores.items()}, 0)
        # Indented, it is a block of code, in which Markdown and HTML stay text.
        log.text("summary", textwrap.indent(text.getvalue(), "    "))
        if precision_recall:
            log.precision_recall("precision_recall/held_out", *precision_recall)
        log.flush()
