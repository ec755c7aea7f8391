"""What a model file holds. docs/model-format.md is the specification, and files of every version must load for ever."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchgd
from torchgd.runtime import storage
from torchgd.tables.model.predictor import build_estimator, describe_estimator, is_estimator

if TYPE_CHECKING:
    import torch

KIND = "model"
MODULES = ("Adaline", "KernelSVM", "LinearSVM", "MLP", "SoftmaxRegression")  # the only ones that a file can name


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


def open_model(path: Path, pictures: bool = False) -> "torchgd.TableModel":
    """For a command: a model that `train` wrote, or with `pictures` also one that `mnist` did."""
    model = load(path)
    is_picture_model = hasattr(model, "framing")  # importing its class would load Pillow
    if is_picture_model and not pictures:
        raise ValueError(f"{path} classifies pictures, and has no columns. Use it with torchgd predict {path} PICTURE")
    if not isinstance(model, torchgd.TableModel):
        raise ValueError(
            f"{path} holds a {type(model).__name__} saved from Python, which does not know how to read a file's "
            "columns. Use it through torchgd.load, or make a model with torchgd train"
        )
    return model


def _describe(model: Any) -> dict[str, Any]:
    name = type(model).__name__
    if name in MODULES and type(model) is getattr(torchgd.nn, name):
        return {"type": "module", "class": name, "arguments": _arguments(model), "state": model.state_dict()}
    if is_estimator(model):
        return describe_estimator(model)
    if isinstance(model, torchgd.TableModel):
        return model.describe()
    raise TypeError(f"torchgd.save takes torchgd's own estimators, modules and models, and not a {name}")


def _build(content: dict[str, Any]) -> Any:
    if content["type"] == "module" and content["class"] in MODULES:
        return _build_module(content)
    if content["type"] == "estimator":
        return build_estimator(content)
    if content["type"] == "table":
        return _build_table_model(content)
    if content["type"] in ("pictures", "mlp pictures"):
        from torchgd.tables.model.pictures import PictureModel

        return PictureModel.from_description(content)
    raise ValueError(f"this torchgd knows no model of the kind {content.get('class', content['type'])!r}")


def _build_module(content: dict[str, Any]) -> "torch.nn.Module":
    state = content["state"]
    centres = [state["centres"]] if "centres" in state else []  # a kernel SVM's first argument
    first_weight = state["layers.0.weight" if content["class"] == "MLP" else "weight"]
    module = getattr(torchgd.nn, content["class"])(*centres, **content["arguments"], dtype=first_weight.dtype)
    module.load_state_dict(state)
    return module


def _arguments(module: Any) -> dict[str, Any]:
    """What the module's constructor needs to make it again."""
    if isinstance(module, torchgd.nn.KernelSVM):
        kernel = module.kernel
        settings = {"kernel": kernel.name, "gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
        return {"out_features": module.out_features, **settings, "C": module.C}
    arguments: dict[str, Any] = {"in_features": module.in_features, "out_features": module.out_features}
    if isinstance(module, torchgd.nn.LinearSVM):
        arguments["loss"] = module.objective.name
    if isinstance(module, torchgd.nn.MLP):
        if not module.is_as_made:
            raise ValueError("This MLP's layers have been changed, and a model file cannot describe them")
        arguments |= {"hidden": list(module.hidden), "activation": module.activation}
    return arguments


def _build_table_model(content: dict[str, Any]) -> "torchgd.TableModel":
    model = torchgd.TableModel.build(content)
    inputs = sum(feature.width for feature in model.features)
    if inputs != content["estimator"]["attributes"]["n_features_in_"]:
        raise ValueError("its features do not fit its weights")
    return model
