"""A linear model's weights in the user's terms: per unit of a column, or for a category against the average row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Features, Floats, Vector
from torchgd.tables.features.encoders import Category, Date, Feature, Indexed, Number, Text, width_of
from torchgd.tables.features.encoding import feature_name
from torchgd.tables.model.table_model import TableModel

SAMPLE_ROWS = 5000
SHOWN_FOR_A_CLASS = 5  # of the most influential features
SHOWN_FOR_A_NUMBER = 10


def _means(model: TableModel) -> Floats:
    """Of the estimator's inputs in the training rows."""
    if model.means is not None:
        return model.means
    # Version 1 did not keep them. Its numbers have a mean of zero, and its categories are taken as equally common.
    means = np.zeros(width_of(model.features))
    for feature, span in model.spans():
        if isinstance(feature, Category):
            means[span] = 1 / max(1, feature.width)
    return means


def _has_l1_penalty(model: TableModel) -> bool:
    return bool(model.fitted.content["parameters"].get("l1_ratio"))


def _against_the_average(model: TableModel, weights: Vector, means: Floats) -> Vector:
    """A column's categories and the bias can trade any constant, so a category's own weight means nothing.

    An L1 penalty has settled that constant, by leaving categories at zero.
    """
    if _has_l1_penalty(model):
        return weights
    weights = weights.copy()
    for feature, span in model.spans():
        if isinstance(feature, Category):
            weights[:, span] -= (weights[:, span] @ means[span])[:, None]
    return weights


def _deviations(X: Features) -> tuple[Vector, Vector]:
    """Each column's standard deviation, and its mean absolute deviation."""
    if isinstance(X, np.ndarray):
        distances = np.abs(X - X.mean(0, dtype=float))
        return np.sqrt(np.square(distances).mean(0)), distances.mean(0)
    count, width = X.shape
    means = np.bincount(X.indices, X.data, width) / count
    zeros = count - np.bincount(X.indices, minlength=width)
    distances = np.abs(X.data - means[X.indices])
    squares = np.bincount(X.indices, distances**2, width) + zeros * means**2
    absolutes = np.bincount(X.indices, distances, width) + zeros * np.abs(means)
    return np.sqrt(squares / count), absolutes / count


def _steps_and_spreads(model: TableModel, X: Features) -> tuple[Vector, Vector]:
    """For each feature, the step whose effect is shown; and how far it is from its mean in the average row."""
    sample = X[:: max(1, X.shape[0] // SAMPLE_ROWS)]
    steps, spreads = _deviations(sample)
    means = _means(model)
    for feature, span in model.spans():
        if isinstance(feature, Category):
            steps[span] = 1
            spreads[span] = 2 * means[span] * (1 - means[span])
        elif isinstance(feature, Text):
            # By its spread, "the" would outrank every informative word. So all terms get the mean non-zero value.
            values = sparse.csr_matrix(sample[:, span]).data
            if len(values):
                steps[span] = spreads[span] = values.mean()
    return steps, spreads


def influential(model: TableModel, X: Features) -> list[dict[str, Any]]:
    """The features that move the scores most over all the rows. Empty for a model without a weight for each.

    For classes, those that speak most for each one. For a number, those that move it most either way. The "effect" is
    that of a usual step, or for a category that of having it, against the average row.
    """
    linear = model.fitted.weights()
    if linear is None:
        return []
    raw_weights, _ = linear
    weights = _against_the_average(model, raw_weights, _means(model))
    classes = model.target.classes
    if classes and len(weights) == 1:
        weights = np.concatenate([-weights, weights])
    steps, spreads = _steps_and_spreads(model, X)
    found = []
    labels: Sequence[str | None] = classes or (None,)
    count = SHOWN_FOR_A_CLASS if classes else SHOWN_FOR_A_NUMBER
    for label, row in zip(labels, weights, strict=True):
        sizes = row * spreads if classes else np.abs(row * spreads)
        largest = np.argpartition(-sizes, min(count, len(sizes) - 1))[:count]
        for index in sorted(largest[sizes[largest] > 0].tolist(), key=lambda index: -sizes[index]):
            effect = float(row[index] * steps[index])
            found.append({"class": label, "feature": feature_name(model.features, index), "effect": effect})
    return found


def _meaning(feature: Feature, index: int, has_l1_penalty: bool) -> tuple[str, float]:
    """What one of a feature's weights is the effect of, and what to divide it by for that."""
    if isinstance(feature, Number) and index == 0:  # a second weight is that of a missing cell
        unit = "day" if isinstance(feature, Date) else feature.unit
        return f"per {unit or 'unit'}", feature.scale
    if isinstance(feature, Category) and has_l1_penalty:
        return "against a category without a weight", 1.0
    if isinstance(feature, Number | Category):
        return "against the average row", 1.0
    if isinstance(feature, Indexed):
        return "per unit", 1.0
    return "per unit of TF-IDF", 1.0


def inspect_model(model: TableModel) -> dict[str, Any]:
    """What `torchgd inspect --json` prints. Two classes have one set of weights, which speak for the second."""
    classes = model.target.classes
    predictor = model.fitted
    columns = {getattr(each, "column", "LIBSVM"): each.kind.removeprefix("hashed ") for each in model.features}
    record: dict[str, Any] = {
        "estimator": predictor.name,
        "task": "classification" if classes else "regression",
        "target": model.target.column,
        "classes": classes,
        "probabilities": model.calibration is not None,
        "settings": model.training or predictor.content["parameters"],
        "columns": [{"name": name, "kind": kind} for name, kind in columns.items()],
        "average_row": [],
        "weights": [],
    }
    linear = predictor.weights()
    if linear is None:
        return record
    raw_weights, bias = linear
    means = _means(model)
    has_l1_penalty = _has_l1_penalty(model)
    weights = _against_the_average(model, raw_weights, means)
    labels = classes[-len(weights) :] if classes else [None]
    for label, score in zip(labels, bias + raw_weights @ means, strict=True):
        record["average_row"].append({"class": label, "score": float(score)})
    for feature, span in model.spans():
        for index, by_output in enumerate(weights[:, span].T.tolist()):
            meaning, divisor = _meaning(feature, index, has_l1_penalty)
            facts = {"column": getattr(feature, "column", None), "feature": feature.name(index), "meaning": meaning}
            for label, weight in zip(labels, by_output, strict=True):
                record["weights"].append({**facts, "class": label, "weight": weight / divisor})
    if has_l1_penalty:
        record["weights"].sort(key=lambda row: -abs(row["weight"]))
    return record
