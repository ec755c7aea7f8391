"""Figures about a model that a fit does not record. Taking them leaves the model and its gradients untouched."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.nn import LinearModel
from torchgd.training.evaluation import in_mode
from torchgd.training.rows import Rows


def gradient_norm(model: Any, rows: Rows) -> float:
    """The length of the mean loss's gradient: from the closed form if the model has one, else from autograd."""
    with in_mode(model, training=False):  # so as to draw no dropout masks and move no running statistics
        if hasattr(model, "gradient"):
            gradients = model.gradient(rows.X, rows.y)
        else:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(model.loss(rows.X, rows.y), trained, materialize_grads=True)
    return float(torch.nn.utils.get_total_norm(gradients))


def confusion_matrix(model: LinearModel, rows: Rows) -> NDArray[np.int64]:
    """Counts of rows by true class (down) and predicted class (across). One output has the classes −1 and +1."""
    predicted, y = model.predict(rows.X), rows.y.flatten().long()
    classes = model.out_features
    if classes == 1:
        predicted, y, classes = predicted > 0, y > 0, 2
    return torch.bincount(y * classes + predicted, minlength=classes**2).reshape(classes, classes).cpu().numpy()
