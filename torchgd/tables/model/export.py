"""`torchgd.export`: a trained table model as an ONNX file, which is served without torchgd."""

import os
from importlib.util import find_spec
from pathlib import Path

from torchgd.runtime.storage import replace_file
from torchgd.tables.model.table_model import TableModel


def export(model: TableModel, path: str | os.PathLike[str]) -> None:
    """Write a model from `train` as ONNX, from its raw columns to the prediction and the probabilities.

    Each column is an input of shape (rows,), under its own name. A number is a float64, and NaN where it is missing.
    So is a date, in days since 1970-01-01. A category is a string, in its stored spelling, and "" where it is missing.

    Raises:
        ValueError: the model has a text column, or is not linear; or another kind of file is at `path`.
    """
    if not isinstance(model, TableModel):
        raise TypeError(
            f"torchgd.export takes a model from train, and not a {type(model).__name__}. For a module, use "
            "torch.onnx.export; for an estimator, give its to_sklearn() to skl2onnx"
        )
    if not find_spec("onnx"):
        raise ModuleNotFoundError('exporting needs the package onnx: pip install onnx, or torchgd\'s extra "onnx"')
    from torchgd.tables.model.onnx_graph import as_onnx, is_onnx

    content = as_onnx(model).SerializeToString()
    path = Path(path)
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_onnx(path))
    if path.exists() and not is_replaceable:
        raise ValueError(f"{path} exists and is not an ONNX file, so it is left alone. Choose another name")
    replace_file(path, content)
