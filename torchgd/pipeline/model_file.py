"""What a model file holds. docs/model-format.md is the specification, and files of version 1 must load for ever."""

import inspect
import os
from dataclasses import asdict, fields
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from torchgd import nn, storage
from torchgd.history import History

KIND = "model"
# The only classes that a file can name, and their modules.
ESTIMATORS = {
    "AdalineClassifier": "torchgd.estimators",
    "KernelSVMClassifier": "torchgd.estimators",
    "LinearRegressor": "torchgd.estimators",
    "LinearSVMClassifier": "torchgd.estimators",
    "LinearSVMClassifierCV": "torchgd.estimators",
    "GaussianNB": "sklearn.naive_bayes",
    "MultinomialNB": "sklearn.naive_bayes",
}
LOCAL = ("device", "logdir")  # parameters that mean something on one machine only
# A linear model predicts without these. They grow with the training rows, which the command line does not keep.
BY_ROW = ("support_", "dual_coef_", "outliers_")
MODULES = ("Adaline", "KernelSVM", "LinearSVM", "SoftmaxRegression")


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model to one safetensors file, whole or not at all.

    Args:
        model: a fitted estimator from `torchgd.estimators`, a module from `torchgd.nn`, or a model of the command line.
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
    if name in MODULES and type(model) is getattr(nn, name):
        return {"type": "module", "class": name, "arguments": _arguments(model), "state": model.state_dict()}
    if name in ESTIMATORS and type(model) is getattr(import_module(ESTIMATORS[name]), name):
        return _describe_estimator(model)
    from torchgd.data.features.encoders import describe_features
    from torchgd.pipeline.model import TableModel

    if not isinstance(model, TableModel):
        raise TypeError(f"torchgd.save takes torchgd's own estimators, modules and models, and not a {name}")
    estimator = _describe(model.estimator)
    for name in BY_ROW if "coef_" in estimator["attributes"] else ():
        estimator["attributes"].pop(name, None)
    return {
        "type": "table",
        "features": describe_features(model.features),
        "target": asdict(model.target),
        "width": model.width,
        "estimator": estimator,
    }


def _build(content: dict[str, Any]) -> Any:
    if content["type"] == "module" and content["class"] in MODULES:
        state = content["state"]
        data = [state["centres"]] if "centres" in state else []
        module = getattr(nn, content["class"])(*data, **content["arguments"], dtype=state["weight"].dtype)
        module.load_state_dict(state)
        return module
    if content["type"] == "estimator" and content["class"] in ESTIMATORS:
        return _build_estimator(content)
    if content["type"] == "table":
        return _build_table_model(content)
    raise ValueError(f"this torchgd knows no model of the kind {content.get('class', content['type'])!r}")


def _arguments(module: Any) -> dict[str, Any]:
    if isinstance(module, nn.KernelSVM):
        kernel = module.kernel
        settings = {"kernel": kernel.name, "gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
        return {"out_features": module.out_features, **settings, "C": module.C}
    arguments: dict[str, Any] = {"in_features": module.in_features, "out_features": module.out_features}
    if isinstance(module, nn.LinearSVM):
        arguments["loss"] = module.objective.value.__name__
    return arguments


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_data(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str | np.generic | np.ndarray)


def _describe_estimator(estimator: Any) -> dict[str, Any]:
    fitted = {name: value for name, value in vars(estimator).items() if _is_fitted_name(name)}
    if "n_features_in_" not in fitted:
        raise ValueError(f"this {type(estimator).__name__} is not fitted, so there is nothing to save")
    history = fitted.pop("history_", None)
    matrices = {name: fitted.pop(name).tocsr() for name in list(fitted) if sparse.issparse(fitted[name])}
    # Callbacks, splitters and generators are code. They load as their defaults.
    parameters = {
        name: value for name, value in estimator.get_params().items() if _is_data(value) and name not in LOCAL
    }
    return {
        "type": "estimator",
        "class": type(estimator).__name__,
        "parameters": parameters,
        "attributes": fitted,
        "sparse": {
            name: {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": list(matrix.shape)}
            for name, matrix in matrices.items()
        },
        "history": history and asdict(history),
    }


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _build_estimator(content: dict[str, Any]) -> Any:
    kind = getattr(import_module(ESTIMATORS[content["class"]]), content["class"])
    accepted = inspect.signature(kind).parameters
    estimator = kind(**{name: value for name, value in content["parameters"].items() if name in accepted})
    attributes = dict(content["attributes"])
    for name, parts in content["sparse"].items():
        attributes[name] = sparse.csr_matrix((parts["data"], parts["indices"], parts["indptr"]), tuple(parts["shape"]))
        attributes[name].check_format(full_check=True)  # compiled code trusts the indices
    if history := content["history"]:
        known = [field.name for field in fields(History) if field.name in history]
        attributes["history_"] = History(**{name: history[name] for name in known})
    vars(estimator).update({name: value for name, value in attributes.items() if _is_fitted_name(name)})
    return estimator


def _build_table_model(content: dict[str, Any]) -> Any:
    from torchgd.data.features.encoders import build_features, width_of
    from torchgd.data.features.target import Target
    from torchgd.pipeline.model import TableModel

    features = build_features(content["features"])
    model = TableModel(features, Target(**content["target"]), content["width"], _build(content["estimator"]))
    if width_of(features) != model.estimator.n_features_in_:
        raise ValueError("its features do not fit its weights")
    return model
