"""Writing TensorBoard's event files. A log that cannot be written costs a note, never the work that it describes."""

from __future__ import annotations

import io
import itertools
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import google_crc32c
import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.pr_curve import metadata as pr_curve

from torchgd.report.terminal import note, printable

if TYPE_CHECKING:
    from PIL.Image import Image

BINS = 48  # of a histogram
THRESHOLDS = 201  # on a precision-recall curve, as in TensorBoard's own
HEADER_BYTES = 128  # an event file no longer than this has no points yet
SUMMARY = ".summary"  # ends the name of a file that holds final scores, and no curves
_serial = itertools.count()


def new_run_folder(logdir: Path, name: str) -> Path:
    """Create a folder that no other run has, even one starting in another process at this moment."""
    stem = re.sub(r"[^\w.=-]+", "_", name)[:100] + time.strftime("-%Y%m%d-%H%M%S")
    logdir.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        folder = logdir / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def file_sizes(folder: Path) -> dict[str, int]:
    """How far a run's log has come."""
    return {file.name: file.stat().st_size for file in folder.glob("events.out.tfevents.*")}


def rewound(folder: Path, earlier: Mapping[str, int], name: str) -> Path | None:
    """The run's folder, cut back to its `earlier` sizes; None if nothing is left of it.

    If a later fit has already gone on from there, its curves stay, and the result is a copy called `name`.
    """
    sizes = file_sizes(folder)
    if any(size > HEADER_BYTES and file not in earlier and not file.endswith(SUMMARY) for file, size in sizes.items()):
        original = folder
        folder = new_run_folder(folder.parent, name)
        for file in sizes.keys() & earlier:
            shutil.copy(original / file, folder)
    for file in sizes.keys() & earlier:
        os.truncate(folder / file, min(sizes[file], earlier[file]))
    return folder if file_sizes(folder) else None


def _with_checksum(data: bytes) -> bytes:
    """A field of a TFRecord: the data, then its CRC-32C, rotated and offset as that format asks."""
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _for_plugin(name: str, content: bytes = b"") -> SummaryMetadata:
    return SummaryMetadata(plugin_data={"plugin_name": name, "content": content})


class EventLog:
    """One new event file. Events are gathered in memory, and `flush` appends them.

    Only TensorBoard's message classes are used. Its writers, and its functions that fill the messages, would add 60 ms
    of imports to every command. The writers also compute checksums in Python, and `EventFileWriter` answers a full
    disk with a traceback from its thread.

    Args:
        name: how the name of a new folder in `logdir` begins.
        folder: an existing run's, to add to that instead.

    Attributes:
        folder: the run's; None if it could not be made.
        failed: whether writing has failed. The log then takes no more events.
    """

    def __init__(self, logdir: Path, name: str, folder: Path | None = None, suffix: str = "") -> None:
        self.folder = folder
        self.failed = False
        self._logdir = logdir
        self._name = f"events.out.tfevents.{time.time():010.0f}.{os.getpid()}.{next(_serial):06}{suffix}"
        self._pending = io.BytesIO()
        with self._never_fatal():
            self.folder = folder or new_run_folder(logdir, name)
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    @contextmanager
    def _never_fatal(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failed = True
            note(f"Cannot write TensorBoard's log in {self._logdir}: {error.strerror}. Going on without it.", "yellow")

    def _write(self, event: Event) -> None:
        if not self.failed:
            record = event.SerializeToString()
            self._pending.write(_with_checksum(struct.pack("<Q", len(record))) + _with_checksum(record))

    def _add(self, step: int, *values: Summary.Value) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        pending = self._pending
        self._pending = io.BytesIO()
        if self.folder and not self.failed:
            with self._never_fatal(), (self.folder / self._name).open("ab") as file:
                file.write(pending.getvalue())

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._add(step, *(Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()))

    def text(self, tag: str, markdown: str) -> None:
        tensor = TensorProto(dtype="DT_STRING", string_val=[markdown.encode(errors="backslashreplace")])
        self._add(0, Summary.Value(tag=f"{tag}/text_summary", tensor=tensor, metadata=_for_plugin("text")))

    def hyperparameters(self, values: Mapping[str, str | float]) -> None:
        data = HParamsPluginData()
        session = data.session_start_info
        session.group_name = self.folder.name if self.folder else ""
        session.start_time_secs = time.time()
        for key, value in values.items():
            if isinstance(value, str):
                session.hparams[key].string_value = printable(value)
            elif isinstance(value, bool):
                session.hparams[key].bool_value = value
            else:
                session.hparams[key].number_value = value
        empty = TensorProto(dtype="DT_FLOAT", tensor_shape={"dim": [{"size": 0}]})
        metadata = _for_plugin("hparams", data.SerializeToString())
        self._add(0, Summary.Value(tag="_hparams_/session_start_info", tensor=empty, metadata=metadata))

    def histogram(self, tag: str, values: NDArray[np.float64], step: int) -> None:
        least, most = values.min(), values.max()
        # Reaching to zero gives the bins a width even for a single value.
        counts, edges = np.histogram(values, BINS, (min(least, 0), max(most, 0)))
        sums = {"num": values.size, "sum": values.sum(), "sum_squares": np.square(values).sum()}
        histogram = HistogramProto(min=least, max=most, bucket_limit=edges, bucket=[0, *counts], **sums)
        self._add(step, Summary.Value(tag=tag, histo=histogram))

    def image(self, tag: str, image: Image, step: int, encoded: bytes | None = None) -> None:
        """`encoded` is the image's PNG or GIF file, if it has one already. TensorBoard plays a GIF."""
        if encoded is None:
            png = io.BytesIO()
            image.save(png, "PNG", compress_level=1)
            encoded = png.getvalue()
        picture = Summary.Image(height=image.height, width=image.width, encoded_image_string=encoded)
        self._add(step, Summary.Value(tag=tag, image=picture))

    def precision_recall(self, tag: str, positive: NDArray[np.bool_], scores: NDArray[np.floating]) -> None:
        """TensorBoard's thresholds run from 0 to 1, so scores that are not probabilities become ranks."""
        if scores.min() < 0 or scores.max() > 1:
            scores = np.searchsorted(np.sort(scores), scores) / len(scores)
        bins = (scores * (THRESHOLDS - 1)).astype(np.intp)
        true_positives, false_positives = (
            np.bincount(bins[rows], minlength=THRESHOLDS)[::-1].cumsum()[::-1] for rows in (positive, ~positive)
        )
        precision = true_positives / np.maximum(true_positives + false_positives, 1)
        recall = true_positives / max(true_positives[0], 1)
        true_negatives = false_positives[0] - false_positives
        false_negatives = true_positives[0] - true_positives
        table = np.array([true_positives, false_positives, true_negatives, false_negatives, precision, recall])
        shape = {"dim": [{"size": size} for size in table.shape]}
        tensor = TensorProto(dtype="DT_FLOAT", float_val=table.ravel(), tensor_shape=shape)
        metadata = pr_curve.create_summary_metadata(tag, "", THRESHOLDS)
        self._add(0, Summary.Value(tag=tag, tensor=tensor, metadata=metadata))
