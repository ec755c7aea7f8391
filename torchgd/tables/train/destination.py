"""Where a trained model goes. Faults are found before the training, and nothing but a model is ever replaced."""

import itertools
import os
import tempfile
from pathlib import Path

from torchgd.runtime import storage
from torchgd.tables.messages import option
from torchgd.tables.model.model_file import KIND, save
from torchgd.tables.model.table_model import TableModel


def free_name(file_name: str) -> Path:
    """A name for the model of this file that nothing has yet."""
    stem = file_name.partition(".")[0] or "model"
    numbered = (f"{stem}-{count}" for count in itertools.count(2))
    names = (Path(f"{name}.safetensors") for name in itertools.chain([stem], numbered))
    return next(name for name in names if not name.exists())


def check_destination(out: Path) -> None:
    if out.exists() and not (out.is_file() and (out.stat().st_size == 0 or storage.holds(out, KIND))):
        raise ValueError(
            option("out", str(out)) + " exists and is not a torchgd model, so it is left alone. Choose another name"
        )
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise ValueError(f"the model cannot be saved as {out}: {out.parent} is not a folder that can be written to")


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
