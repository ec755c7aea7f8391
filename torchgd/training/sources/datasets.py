"""torch's own containers of rows: TensorDataset and DataLoader."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from torchgd.nn.inputs import Data
from torchgd.training.rows import checked_rows, joined

BATCH_SIZE = 64


def tensors_in(data: object) -> tuple[Tensor, ...] | None:
    """X, y and any weights of a TensorDataset, or of a part of one such as `random_split` makes."""
    if type(data) is Subset and (tensors := tensors_in(data.dataset)):
        return tuple(tensor[torch.as_tensor(data.indices, dtype=torch.int64)] for tensor in tensors)
    if not isinstance(data, TensorDataset) or type(data).__getitem__ is not TensorDataset.__getitem__:
        return None
    if len(data.tensors) not in (2, 3):
        raise ValueError(
            f"A TensorDataset must hold (X, y) or (X, y, sample_weight), not {len(data.tensors)} tensor(s)."
        )
    return data.tensors


def default_batch_size(data: object) -> int | None:
    """A DataLoader keeps its own batches. Where all are of one size, many can be joined for one compiled call."""
    if not isinstance(data, DataLoader):
        return BATCH_SIZE
    regular = data.collate_fn is default_collate and not isinstance(data.dataset, IterableDataset)
    return data.batch_size if regular else None


def validation_rows(model: nn.Module, data: object) -> tuple[Tensor, Tensor]:
    """Validation data as checked tensors."""
    pairs: list[Data] = list(data) if isinstance(data, DataLoader) else [tensors_in(data) or data]
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("validation must be a pair (X, y), or a TensorDataset or DataLoader of such pairs.")
    try:
        pieces = [checked_rows(model, *pair) for pair in pairs]
    except ValueError as error:
        raise ValueError(f"In the validation data: {error}") from None
    if len({(rows.X.shape[1:], rows.y.shape[1:]) for rows in pieces}) > 1:
        raise ValueError("The validation batches differ in shape. Pad them alike, or evaluate them in a callback.")
    return joined(pieces).pair
