"""What cross-validation chooses a classifier's penalty by, for the estimators and `torchgd train` alike."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, get_scorer, make_scorer, recall_score

from torchgd.matrix.classes import has_rare_class, positive_class

Scoring: TypeAlias = str | Callable[..., float]


class Measure(NamedTuple):
    name: str
    scoring: Scoring


ACCURACY = Measure("accuracy", "accuracy")
LOG_LOSS = Measure("log loss", "neg_log_loss")
AVERAGE_PRECISION = "average precision"


def default_measure(classes: NDArray[np.generic], sizes: NDArray[np.number], has_probabilities: bool) -> Measure:
    """Accuracy, unless a class is so rare that the model which never predicts it would do about as well as any."""
    if not has_rare_class(sizes):
        return ACCURACY
    if has_probabilities:
        return LOG_LOSS
    if len(sizes) > 2:
        return Measure("balanced accuracy", make_scorer(recall_score, average="macro", zero_division=np.nan))
    positive = classes[positive_class(sizes)]
    scorer = make_scorer(average_precision_score, response_method="decision_function", pos_label=positive)
    return Measure(AVERAGE_PRECISION, scorer)


def scorer_for(scoring: Scoring, classes: NDArray[np.generic] | None) -> Callable[..., float]:
    """A metric of probabilities or scores is told what their columns stand for, as some rows may lack a class."""
    scorer = get_scorer(scoring)
    metric = getattr(scorer, "_score_func", None)
    if classes is None or metric is None or scorer._response_method == "predict":
        return scorer
    if "labels" in inspect.signature(metric).parameters:
        scorer = copy(scorer)
        scorer._kwargs = {"labels": classes} | scorer._kwargs
    return scorer
