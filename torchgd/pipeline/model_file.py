"""What a model file holds. docs/model-format.md is the specification, and files of every version must load for ever."""

import os
from dataclasses import asdict
from typing import Any

import torchgd
from torchgd import storage
from torchgd.pipeline.calibration import Calibration
from torchgd.pipeline.predictor import Predictor, build_estimator, describe_estimator, is_estimator

KIND = "model"
MODULES = ("Adaline", "KernelSVM", "LinearSVM", "SoftmaxRegression")  # the only ones that a file can name


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model to one safetensors file, whole or not at all.

    Args:
        model: a fitted estimator from `torchgd.estimators`, a module from `torchgd.nn`, or a model from `train`.
    """
    storage.write(path, KIND, _describe(model))


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` or `torchgd train` wrote, on the CPU. Loading runs no code from the file.

    Raises:
        ValueError: the file is damaged, is not a model, or is from a newer torchgd.
    """
    content = storage.read(path, KIND)
    with storage.blaming(path):
        return _build(content)


def _describe(model: Any) -> dict[str, Any]:
    name = type(model).__name__
    if name in MODULES and type(model) is getattr(torchgd.nn, name):
        return {"type": "module", "class": name, "arguments": _arguments(model), "state": model.state_dict()}
    if is_estimator(model):
        return describe_estimator(model)
    from torchgd.data.features.encoders import describe_features
    from torchgd.pipeline.model import TableModel

    if not isinstance(model, TableModel):
        raise TypeError(f"torchgd.save takes torchgd's own estimators, modules and models, and not a {name}")
    content = {
        "type": "table",
        "features": describe_features(model.features),
        "target": asdict(model.target),
        "width": model.width,
        "estimator": model.fitted.content,
        "calibration": model.calibration and asdict(model.calibration),
        "means": model.means,
        "training": model.training,
    }
    framing = getattr(model, "framing", None)
    return content | {"type": "pictures", "framing": framing._asdict()} if framing else content


def _build(content: dict[str, Any]) -> Any:
    if content["type"] == "module" and content["class"] in MODULES:
        state = content["state"]
        data = [state["centres"]] if "centres" in state else []
        module = getattr(torchgd.nn, content["class"])(*data, **content["arguments"], dtype=state["weight"].dtype)
        module.load_state_dict(state)
        return module
    if content["type"] == "estimator":
        return build_estimator(content)
    if content["type"] in ("table", "pictures"):
        return _build_table_model(content)
    raise ValueError(f"this torchgd knows no model of the kind {content.get('class', content['type'])!r}")


def _arguments(module: Any) -> dict[str, Any]:
    if isinstance(module, torchgd.nn.KernelSVM):
        kernel = module.kernel
        settings = {"kernel": kernel.name, "gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
        return {"out_features": module.out_features, **settings, "C": module.C}
    arguments: dict[str, Any] = {"in_features": module.in_features, "out_features": module.out_features}
    if isinstance(module, torchgd.nn.LinearSVM):
        arguments["loss"] = module.objective.name
    return arguments


def _build_table_model(content: dict[str, Any]) -> Any:
    from torchgd.data.features.encoders import build_features, width_of
    from torchgd.data.features.target import Target
    from torchgd.pipeline.model import TableModel

    features, predictor = build_features(content["features"]), Predictor(content["estimator"])
    parts = features, Target(**content["target"]), content["width"], predictor
    if content["type"] == "pictures":
        from torchgd.data.pictures import Framing
        from torchgd.pipeline.pictures import PictureModel

        framing = Framing(**content["framing"])
        model, inputs = PictureModel(*parts, framing=framing), framing.height * framing.width
    else:
        model, inputs = TableModel(*parts), width_of(features)  # type: ignore[assignment]
    if inputs != predictor.attributes["n_features_in_"]:
        raise ValueError("its features do not fit its weights")
    # Version 1 has none of these.
    saved = content.get("calibration")
    model.calibration = Calibration(**saved) if saved else predictor.own_calibration()
    model.means, model.training = content.get("means"), content.get("training", {})
    return model
