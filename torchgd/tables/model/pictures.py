"""The model that the MNIST command saves, which classifies a user's own pictures."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from PIL import Image

from torchgd.data.pictures import Framing, prepare, read_picture
from torchgd.matrix.arrays import Features, Vector, Weights
from torchgd.tables.messages import option
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.frames import table_of
from torchgd.tables.read.schema import FILE
from torchgd.tables.read.table import Table
from torchgd.tables.scores.calibration import Calibration

FILES_AT_ONCE = 1024
Picture: TypeAlias = str | os.PathLike[str] | Image.Image


@dataclass(eq=False, repr=False)
class PictureModel(TableModel):
    """Its methods take a picture or a list of them: each a file's path, a folder of such files, or a Pillow image.

    Attributes:
        hidden: the weights and biases of an MLP's hidden layers, each with a ReLU. The estimator is its last layer.
    """

    framing: Framing = field(kw_only=True)
    hidden: Sequence[Weights] = field(kw_only=True, default=())

    def __repr__(self) -> str:
        name = "MLP" if self.hidden else self.fitted.name
        return f"PictureModel({name}, {self.framing.height} × {self.framing.width} pixels)"

    def describe(self) -> dict[str, Any]:
        content = super().describe() | {"type": "pictures", "framing": self.framing._asdict()}
        if self.hidden:  # under a type of its own, or an earlier release could predict without these layers
            content["type"] = "mlp pictures"
            content["hidden"] = [{"weight": weight, "bias": bias} for weight, bias in self.hidden]
        return content

    @classmethod
    def from_description(cls, content: dict[str, Any]) -> Self:
        """The reverse of `describe`."""
        framing = Framing(**content["framing"])
        hidden = [(layer["weight"], layer["bias"]) for layer in content.get("hidden", ())]
        model = cls.build(content, framing=framing, hidden=hidden)
        width = framing.height * framing.width
        for weight, bias in hidden:
            if weight.shape != (len(bias), width):
                raise ValueError("its layers do not fit one another")
            width = len(bias)
        if width != model.fitted.attributes["n_features_in_"]:
            raise ValueError("its features do not fit its weights")
        return model

    def tables(self, paths: Iterable[Path]) -> list[Table]:
        """The files, some at a time, as tables whose one column names them."""
        files = list(map(str, _without_folders(paths)))
        return [table_of({FILE: files[start : start + FILES_AT_ONCE]}) for start in range(0, len(files), FILES_AT_ONCE)]

    def read_parts(self, tables: Iterable[Table], labelled: bool = False) -> Iterator[Table]:
        return iter(tables)

    def matrix(self, table: Table) -> Features:
        return self._estimator_input(table.columns[FILE].to_pylist())

    def _estimator_input(self, pictures: Sequence[Picture]) -> Features:
        """The pixels, or what the hidden layers make of them."""
        X = np.empty((len(pictures), self.framing.height * self.framing.width), np.float32)
        for row, picture in enumerate(pictures):
            if isinstance(picture, Image.Image):
                name = f"picture {row}"
                image = picture
            else:
                name = str(picture)
                image = read_picture(picture)
            try:
                X[row] = prepare(image, self.framing)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        for weight, bias in self.hidden:
            X = np.maximum(X @ weight.T + bias, 0)
        return X

    def _scores_of(self, data: Picture | Iterable[Picture], reading: dict[str, Any]) -> Vector:
        pictures = [data] if isinstance(data, str | os.PathLike | Image.Image) else list(data)
        if reading or not all(isinstance(picture, str | os.PathLike | Image.Image) for picture in pictures):
            raise TypeError("this model takes only pictures: paths or Pillow images. PIL.Image.fromarray makes one")
        X = self._estimator_input(list(_without_folders(pictures)))
        return self.scores(X) if len(X) else np.empty((0, len(self.classes_)))

    def require_calibration(self, asked: str) -> Calibration:
        if self.calibration is None:
            models = option("model", "logistic") + " or " + option("model", "mlp")
            raise ValueError(asked + " needs a model that was trained with " + models + ". This one has only scores")
        return self.calibration


def _without_folders(pictures: Iterable[Picture]) -> Iterator[Picture]:
    """Each folder is replaced by the pictures in it."""
    for picture in pictures:
        if isinstance(picture, Image.Image) or not Path(picture).is_dir():
            yield picture
            continue
        suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        files = [file for file in Path(picture).iterdir() if file.suffix.lower() in suffixes and file.name[0] != "."]
        if not files:
            raise ValueError(f"the folder {picture} holds no pictures")
        yield from sorted(files)
