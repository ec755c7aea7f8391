"""`torchgd export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchgd.cli.use_model import ModelFile


def export(model_file: ModelFile, out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")]) -> None:
    """Write a saved model as ONNX, to serve it from any language."""
    import torchgd
    from torchgd.report.terminal import note
    from torchgd.tables.model.model_file import open_model

    torchgd.export(open_model(model_file, pictures=True), out)
    note(f"Exported to {out}")
