"""Where a trained model goes. Faults are found before the training, and nothing but a model is ever replaced."""

import itertools
import os
import tempfile
from pathlib import Path

from torchgd import storage
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.model_file import KIND, save
from torchgd.pipeline.options import Streaming


def free_name(file: Path) -> Path:
    """A name for the model of this file that nothing has yet."""
    stem = file.resolve().name.partition(".")[0] or "model"
    names = (Path(f"{stem}{f'-{count}' * (count > 1)}.safetensors") for count in itertools.count(1))
    return next(name for name in names if not name.exists())


def check_destinations(out: Path | None, streaming: Streaming) -> None:
    if out and out.exists() and not (out.is_file() and (out.stat().st_size == 0 or storage.holds(out, KIND))):
        raise ValueError(f"--out {out} exists and is not a torchgd model, so it is left alone. Choose another name")
    if out and not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(f"the model cannot be saved as {out}: {out.parent} is not a folder that can be written to")
    if out and streaming.resume:
        storage.discard_drafts(out)
    first, second = streaming.checkpoints
    if first and second and second.exists() and not first.exists():
        raise ValueError(f"{second} is left from a run whose {first} is gone. Delete it too, to start afresh")
    for checkpoint in filter(None, streaming.checkpoints):
        if out and checkpoint.resolve() == out.resolve():
            raise ValueError(f"--out and --checkpoint would both write to {out}. Give each its own name")
        if checkpoint.exists() and not streaming.resume:
            raise ValueError(f"{checkpoint} exists. Add --resume to go on from it, or delete it to start afresh")


def save_trained(model: TableModel, out: Path) -> None:
    """If `out` cannot be written after all, as on a disk that has filled, the temporary folder may still take it."""
    try:
        save(model, out)
    except OSError as error:
        try:
            save(model, spare := Path(tempfile.mkdtemp(prefix="torchgd-"), out.name))
        except OSError:
            raise error from None
        raise OSError(f"{out} cannot be written: {error.strerror}. The model is saved as {spare} instead") from error
