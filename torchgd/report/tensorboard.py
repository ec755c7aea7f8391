"""Logging a fit to TensorBoard, in a folder of its own."""

import io
import itertools
import os
import re
import shutil
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import ceil, inf, isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from rich.console import Console
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from torchgd.history import Callback, Run
from torchgd.nn import LinearModel
from torchgd.report.images import confusion_image, weights_image
from torchgd.report.measures import confusion_matrix, gradient_norm
from torchgd.report.summary import Section
from torchgd.report.terminal import print_table, printable
from torchgd.training.evaluation import accuracy_on, loss_on
from torchgd.training.rows import Rows, checked_rows

SAMPLE_ROWS = 2048  # a pass over all rows would cost as much as a fused epoch
SNAPSHOTS = 10  # of the weights in a run, as many as TensorBoard keeps of an image by default
STEP_POINTS = 200  # on the curve of the loss by step
BINS = 48
HEADER_BYTES = 128  # an event file no longer than this has no points yet
LONGEST_NAME = 50  # of a class in a picture
MOST_CLASSES = 1000  # in a confusion matrix


def _events(folder: Path) -> list[Path]:
    return list(folder.glob("events.out.tfevents.*"))


def _is_snapshot(run: Run) -> bool:
    return run.history.epochs % max(1, ceil(run.epochs / SNAPSHOTS)) == 0


class TensorBoard(Callback):
    """Logs curves, histograms, pictures and hyperparameters. Every fit gets a new folder in `logdir`.

    A resumed fit goes on in its old folder. Among several ranks, only rank 0 logs.

    Args:
        logdir: the folder to give to `tensorboard --logdir`.
        name: how the run's folder begins; by default the model's and the optimizer's class.
        test: (X, y) to chart as the fit runs. Unlike `fit`'s validation data, no stopping rule can see it.
        image_shape: the height and width that a row of X unfolds to, to draw each class's weights.
        classes: the name of each class, for the pictures.
        dataset, seed: for the table of hyperparameters, whose other columns are read from the fit.

    Attributes:
        folder: the latest fit's folder.
    """

    folder: Path

    def __init__(
        self,
        logdir: str | Path = "runs",
        name: str | None = None,
        *,
        test: tuple[Any, Any] | None = None,
        image_shape: tuple[int, int] | None = None,
        classes: Sequence[str] | None = None,
        dataset: str = "",
        seed: int | None = None,
    ) -> None:
        self.logdir, self.name, self.test = Path(logdir).expanduser(), name, test
        self.image_shape, self.classes, self.dataset, self.seed = image_shape, classes, dataset, seed

    def on_start(self, run: Run) -> None:
        self._open(run, None)

    def state(self) -> Any:
        if self._rank:
            return None
        self._writer.flush()
        return {"folder": self.folder.name, "sizes": {file.name: file.stat().st_size for file in _events(self.folder)}}

    def on_resume(self, run: Run, state: Any) -> None:
        """Go on in the same folder, without what was logged after the checkpoint: it is about to be logged again."""
        folder, sizes = self.logdir / Path(state["folder"]).name, state["sizes"]
        later = [file for file in _events(folder) if file.name not in sizes and file.suffix != ".summary"]
        if any(file.stat().st_size > HEADER_BYTES for file in later):
            # The run went on past this checkpoint, which must be an old copy. Its curves stay, and this one branches.
            kept, folder = _events(folder), new_run_folder(self.logdir, self.name or type(run.model).__name__)
            for file in kept:
                if file.name in sizes:
                    shutil.copy(file, folder)
        for file in _events(folder):
            if file.stat().st_size > (size := sizes.get(file.name, inf)):
                os.truncate(file, size)
        self._open(run, folder if _events(folder) else None)

    def _open(self, run: Run, folder: Path | None) -> None:
        (self._names, key), self._rank = self._checked_names(run.model), run.rank
        if run.rank:
            return
        chosen = torch.randperm(len(run.y), generator=torch.Generator().manual_seed(0))[:SAMPLE_ROWS]
        self._parts = {"train_sample": Rows(run.X, run.y)[chosen.to(run.X.device)]}
        if self.test is not None:
            self._parts["test"] = checked_rows(run.model, *self.test)
        self._snapshot_epoch = run.history.epochs if folder and _is_snapshot(run) else 0

        hparams = self._hyperparameters(run)
        self.folder = folder or new_run_folder(self.logdir, self.name or f"{hparams['model']}-{hparams['optimizer']}")
        self._writer = SummaryWriter(self.folder, flush_secs=5)
        if folder:
            return
        # SummaryWriter.add_hparams would put them in a second run, apart from the curves.
        self._writer._get_file_writer().add_summary(hparams_pb(hparams, trial_id=self.folder.name))
        if key:
            self._writer.add_text("classes", key, 0)

    def on_epoch(self, run: Run) -> None:
        if run.rank:
            return
        history = run.history
        for tag, value in self._scalars(run).items():
            self._writer.add_scalar(tag, value, history.epochs)

        step = history.steps - len(run.step_losses)
        points = min(len(run.step_losses), ceil(STEP_POINTS / run.epochs))  # a solver takes no steps on batches
        for losses in np.array_split(run.step_losses, points) if points else ():
            step += len(losses)
            self._writer.add_scalar("loss/train_by_step", losses.mean(), step)

        if _is_snapshot(run):
            self._log_weights(run)

    def on_end(self, run: Run) -> None:
        if run.rank:
            return
        with self._writer:
            history, model = run.history, run.model
            if history.stop_reason == "diverged" or not history.epochs:
                return
            if history.epochs != self._snapshot_epoch or history.best_epoch:
                self._log_weights(run)
            if isinstance(model, LinearModel) and not run.y.is_floating_point() and len(self._names) <= MOST_CLASSES:
                parts = self._parts | ({"validation": Rows(*run.validation)} if run.validation else {})
                part = next(part for part in ("test", "validation", "train_sample") if part in parts)
                counts = confusion_matrix(model, parts[part])
                self._log_image(f"confusion_{part}", confusion_image(counts, self._names), run)

    def _scalars(self, run: Run) -> dict[str, float]:
        history = run.history
        recorded = {
            "loss/train": history.loss,
            "loss/validation": history.validation_loss,
            "accuracy/validation": history.validation_accuracy,
            "optimizer/learning_rate": history.lr,
            "time/train_seconds": history.seconds,
        }
        scalars = {tag: values[-1] for tag, values in recorded.items() if values}
        scalars["optimizer/gradient_norm"] = norm = gradient_norm(run.model, self._parts["train_sample"])
        if "test" in self._parts:
            scalars["loss/test"] = loss_on(run.model, self._parts["test"], run.batch_size, run.reduction)
        # Scores that overflow have no accuracy, and that error would take the place of the fit's own.
        for part, rows in self._parts.items() if isfinite(norm) else ():
            if (accuracy := accuracy_on(run.model, rows, run.batch_size)) is not None:
                scalars[f"accuracy/{part}"] = accuracy
        return scalars

    def _log_weights(self, run: Run) -> None:
        self._snapshot_epoch = run.history.epochs
        arrays = {name: parameter.detach().cpu().double().numpy() for name, parameter in run.model.named_parameters()}
        for name, values in arrays.items():
            # Reaching to zero gives the bins a width even for a single value.
            edges = np.histogram_bin_edges([0, values.min(), values.max()], BINS)
            self._writer.add_histogram(f"parameters/{name}", values, run.history.epochs, bins=edges)
        if self.image_shape is not None:
            weights = arrays["weight"].reshape(-1, *self.image_shape)
            # One output speaks for the second class.
            self._log_image("weights", weights_image(weights, self._names[-len(weights) :]), run)

    def _log_image(self, name: str, image: Image, run: Run) -> None:
        self._writer.add_image(f"images/{name}", np.asarray(image), run.history.epochs, dataformats="HWC")

    def _checked_names(self, model: torch.nn.Module) -> tuple[list[str], str]:
        """The class names to draw, and a key to them. Settings that do not fit the model fail here, not later."""
        if self.image_shape and not (isinstance(model, LinearModel) and model.in_features == prod(self.image_shape)):
            raise ValueError(f"image_shape={self.image_shape} needs a linear model with one input for each pixel")
        if not isinstance(model, LinearModel):
            return [], ""
        plain = ("-1", "+1") if model.out_features == 1 else range(model.out_features)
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
        group, optimizer = {}, run.history.engine  # all that is known of a solver without an optimizer
        if run.optimizer is not None:
            group, kind = run.optimizer.param_groups[0], type(run.optimizer)
            optimizer = ("torch." if kind.__module__.startswith("torch.") else "") + kind.__name__
        return {
            "dataset": self.dataset,
            "model": type(run.model).__name__,
            "optimizer": optimizer,
            "engine": run.history.engine,
            "device": run.X.device.type,
            **{key: float(group.get(key, 0)) for key in ("lr", "momentum", "weight_decay")},
            "batch_size": run.batch_size,
            "epochs": run.epochs,
            "train_rows": run.rows or 0,
            "seed": "" if self.seed is None else str(self.seed),
        }


def log_summary(folder: Path, scores: Mapping[str, float], sections: Iterable[Section]) -> None:
    """Add a model's held-out scores and its tables to a run."""
    text = io.StringIO()
    for section in sections:
        if section.rows:
            print_table(*section, Console(file=text, width=120, color_system=None))
            text.write("\n")
    with SummaryWriter(folder, filename_suffix=".summary") as writer:
        for name, value in scores.items():
            writer.add_scalar(f"{name}/held_out", value, 0)
        # Indented, it is a block of code, in which Markdown and HTML stay text.
        writer.add_text("summary", textwrap.indent(text.getvalue(), "    "), 0)


def new_run_folder(logdir: Path, name: str) -> Path:
    """Create a folder that no other run has, even one starting in another process at this moment."""
    stem = re.sub(r"[^\w.-]+", "_", name)[:60] + time.strftime("-%Y%m%d-%H%M%S")
    logdir.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        folder = logdir / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
