"""A model from an MNIST run as the `PictureModel` that `--out` saves."""

from dataclasses import asdict

import numpy as np

from torchgd.data.pictures import Framing
from torchgd.experiments.mnist import Images, Module, Result, weights_and_biases
from torchgd.matrix.arrays import Weights
from torchgd.solvers.linear_spec import LINEAR_MODELS, weight_attributes
from torchgd.tables.features.target import Target
from torchgd.tables.model.pictures import PictureModel
from torchgd.tables.model.predictor import Predictor, describe_estimator, described

DIGIT_SHARE = 20 / 28  # of an MNIST image's side. Fashion-MNIST's articles span all of it


def _layers(model: Module) -> list[Weights]:
    """Each layer's weight and bias, in NumPy."""
    return [
        (weight.detach().cpu().double().numpy(), bias.detach().cpu().double().numpy())
        for weight, bias in zip(*weights_and_biases(model), strict=True)
    ]


def picture_model(result: Result, data: Images) -> PictureModel:
    """A module's last layer is kept as a linear estimator, so that predicting needs no torch."""
    hidden: list[Weights] = []
    if isinstance(result.model, Module):
        *hidden, last = _layers(result.model)
        kind = "logistic" if hidden else result.recipe.model
        fitted = weight_attributes(last) | {"classes_": np.arange(len(data.classes))}
        content = described(LINEAR_MODELS[kind].estimator, {}, fitted)
    else:
        content = describe_estimator(result.model)
    predictor = Predictor(content)
    strokes = data.name != "fashion-mnist"
    box = max(1, round(min(data.image_shape) * (DIGIT_SHARE if strokes else 1)))
    return PictureModel(
        features=[],
        target=Target(column="label", classes=list(data.classes)),
        width=None,
        predictor=predictor,
        calibration=predictor.own_calibration(),
        training={"dataset": data.name, **asdict(result.recipe)},
        framing=Framing(*data.image_shape, box, strokes),
        hidden=hidden,
    )
