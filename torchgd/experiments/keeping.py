"""A model from an MNIST run as the `PictureModel` that `--out` saves."""

from dataclasses import asdict

import numpy as np

from torchgd.data.pictures import Framing
from torchgd.experiments.mnist import Images, Result
from torchgd.nn import LinearModel
from torchgd.solvers.linear_spec import LINEAR_MODELS, weight_attributes
from torchgd.tables.features.target import Target
from torchgd.tables.model.pictures import PictureModel
from torchgd.tables.model.predictor import Predictor, describe_estimator, described

DIGIT_SHARE = 20 / 28  # of an MNIST image's side. Fashion-MNIST's articles span all of it


def picture_model(result: Result, data: Images) -> PictureModel:
    """A linear model's weights are kept as an estimator's, so that predicting needs no torch."""
    if isinstance(result.model, LinearModel):
        weights, bias = (parameter.detach().cpu().double().numpy() for parameter in result.model.parameters())
        fitted = weight_attributes((weights, bias)) | {"classes_": np.arange(len(bias))}
        content = described(LINEAR_MODELS[result.recipe.model].estimator, {}, fitted)
    else:
        content = describe_estimator(result.model)
    predictor, strokes = Predictor(content), data.name != "fashion-mnist"
    box = max(1, round(min(data.image_shape) * (DIGIT_SHARE if strokes else 1)))
    return PictureModel(
        features=[],
        target=Target(column="label", classes=list(data.classes)),
        width=None,
        predictor=predictor,
        calibration=predictor.own_calibration(),
        training={"dataset": data.name, **asdict(result.recipe)},
        framing=Framing(*data.image_shape, box, strokes),
    )
