"""The `Measures` of a run whose model is a torch module."""

from typing import Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchgd.nn import MLP, LinearModel
from torchgd.nn.inputs import Data
from torchgd.training.criterion import Criterion
from torchgd.training.modes import evaluation_mode
from torchgd.training.rows import TensorRows, checked_rows

LabelledRows: TypeAlias = tuple[Tensor, Tensor]


class ModuleMeasures:
    """Also the `Subject` of a run of `fit`, since it has the model and the tensors at hand."""

    def __init__(
        self, criterion: Criterion, data: LabelledRows, validation: LabelledRows | None, batch_size: int
    ) -> None:
        self._criterion = criterion
        self._batch_size = batch_size
        self.model = model = criterion.model
        self.data = data
        self.validation = validation
        self.has_validation = validation is not None
        self.model_name = type(model).__name__
        self.device = data[0].device.type
        self.shape: tuple[int, int] | None = None
        if isinstance(model, LinearModel | MLP | nn.Linear):
            self.shape = (model.out_features, model.in_features)

    @classmethod
    def of_arrays(cls, model: nn.Module, data: tuple[Data, Data], validation: tuple[Data, Data] | None) -> Self:
        """For a solver, which holds its rows in NumPy and takes them all at once."""
        held_out = validation and checked_rows(model, *validation).pair
        return cls(Criterion(model), checked_rows(model, *data).pair, held_out, len(data[1]))

    @property
    def measures(self) -> Self:
        return self

    def checked(self, X: Data, y: Data) -> LabelledRows:
        return checked_rows(self.model, X, y).pair

    def sample(self, rows: int) -> LabelledRows:
        return TensorRows(*self.data).sample(rows).pair

    def evaluate(self, part: LabelledRows) -> tuple[float, float | None]:
        return self._criterion.evaluate(TensorRows(*part), self._batch_size)

    @torch.enable_grad()
    def gradient_norm(self, part: LabelledRows) -> float:
        """From the model's own `gradient`, or else autograd, which also follows an MLP's frozen or changed layers."""
        model, criterion = self.model, self._criterion
        with evaluation_mode(model):
            gradient = None if criterion.function or isinstance(model, MLP) else getattr(model, "gradient", None)
            if callable(gradient):
                gradients = gradient(*part)
            else:
                trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
                loss = criterion(TensorRows(*part)) / (1 if criterion.mean else len(part[1]))
                gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return float(torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients]))

    def classified(self, part: LabelledRows) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
        X, y = part
        if not isinstance(self.model, LinearModel | MLP) or y.is_floating_point():
            return None
        # One output has the classes −1 and +1.
        true, predicted = (labels.flatten().long().clamp(min=0) for labels in (y, self.model.predict(X)))
        return true.cpu().numpy(), predicted.cpu().numpy()

    def parameters(self) -> dict[str, NDArray[np.float64]]:
        return {name: parameter.detach().cpu().double().numpy() for name, parameter in self.model.named_parameters()}
