"""The `Measures` of a run whose model is a torch module."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchgd.history import Run
from torchgd.measures import sample_of
from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data
from torchgd.training.criterion import Criterion, in_mode
from torchgd.training.rows import TensorRows, checked_rows


class ModuleMeasures:
    def __init__(self, run: Run) -> None:
        self._run, self._model = run, run.model
        self.model_name, self.device = type(run.model).__name__, run.X.device.type
        self._criterion, linear = Criterion(run.model, run.loss, run.reduction), LinearModel | torch.nn.Linear
        self.shape = (run.model.out_features, run.model.in_features) if isinstance(run.model, linear) else None
        self.validation = TensorRows(*run.validation) if run.validation else None

    def checked(self, X: Data, y: Data) -> TensorRows:
        return checked_rows(self._model, X, y)

    def sample(self, rows: int) -> TensorRows:
        X, y = self._run.X, self._run.y
        chosen = sample_of(len(y), rows)
        return TensorRows(X, y)[chosen if isinstance(chosen, slice) else torch.from_numpy(chosen).to(X.device)]

    def evaluate(self, part: TensorRows) -> tuple[float, float | None]:
        return self._criterion.evaluate(part, self._run.batch_size)

    def gradient_norm(self, part: TensorRows) -> float:
        """From the closed form if the model has one, else from autograd."""
        model: Any = self._model
        with in_mode(model, training=False):  # so as to draw no dropout masks and move no running statistics
            if hasattr(model, "gradient") and self._run.loss is None:
                gradients = model.gradient(part.X, part.y)
            else:
                trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
                loss = self._criterion(part) / (len(part) if self._run.reduction == "sum" else 1)
                gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return float(torch.nn.utils.get_total_norm(gradients))

    def classified(self, part: TensorRows) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        if not isinstance(self._model, LinearModel) or part.y.is_floating_point():
            return None
        # One output has the classes −1 and +1.
        true, predicted = (labels.flatten().long().clamp(min=0) for labels in (part.y, self._model.predict(part.X)))
        return true.cpu().numpy(), predicted.cpu().numpy()

    def parameters(self) -> dict[str, NDArray[np.float64]]:
        return {name: parameter.detach().cpu().double().numpy() for name, parameter in self._model.named_parameters()}
