"""torch's own containers of rows: datasets and DataLoaders."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from torchgd.nn.inputs import Data
from torchgd.training.criterion import overridden
from torchgd.training.rows import checked_rows, joined
from torchgd.training.sources.base import require_floating_weights

BATCH_SIZE = 64


class MapStyle(Protocol):
    """A dataset whose items are asked for by number. Each is (x, y) or (x, y, weight)."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def is_map_style(data: object) -> TypeGuard[MapStyle]:
    """What can be iterated over, such as a list, holds chunks of rows instead."""
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)


def _collate(items: list[object]) -> object:
    if not isinstance(items[0], tuple | list):
        raise TypeError(f"Each item of a dataset must be a pair (x, y), not a {type(items[0]).__name__}.")
    try:
        return default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            "The dataset's items must be tensors, arrays or numbers, of one shape. Pictures need a transform such as "
            f"ToTensor(), and items of different lengths a DataLoader with a collate_fn. ({error})"
        ) from None


def collated(dataset: MapStyle, groups: Iterable[Sequence[int]]) -> Iterator[object]:
    """Each group of items, stacked. The loader has a generator of its own, or it would draw from the global one."""
    indices = map(list, groups)
    loader = DataLoader(cast(Dataset, dataset), batch_sampler=indices, collate_fn=_collate, generator=torch.Generator())
    return iter(loader)


def tensors_in(data: object) -> tuple[Tensor, ...] | None:
    """X, y and any weights of a TensorDataset, or of a part of one such as `random_split` makes."""
    if type(data) is Subset and (tensors := tensors_in(data.dataset)):
        return tuple(tensor[torch.as_tensor(data.indices, dtype=torch.int64)] for tensor in tensors)
    if not isinstance(data, TensorDataset) or overridden(data, TensorDataset, ("__getitem__", "__len__")):
        return None
    if len(data.tensors) not in (2, 3):
        raise ValueError(
            f"A TensorDataset must hold (X, y) or (X, y, sample_weight), not {len(data.tensors)} tensor(s)."
        )
    require_floating_weights(data.tensors, "the TensorDataset")
    return data.tensors


def default_batch_size(data: object) -> int | None:
    """A DataLoader keeps its own batches. Where all are of one size, many can be joined for one compiled call."""
    if not isinstance(data, DataLoader):
        return BATCH_SIZE
    regular = data.collate_fn is default_collate and not isinstance(data.dataset, IterableDataset)
    return data.batch_size if regular else None


def _pairs_in(data: object) -> list[Data]:
    if isinstance(data, DataLoader):
        return list(data)
    if tensors := tensors_in(data):
        return [tensors]
    if is_map_style(data):
        return list(collated(data, [range(len(data))])) if len(data) else []
    return [data]


def validation_rows(model: nn.Module, data: object) -> tuple[Tensor, Tensor]:
    """Validation data as checked tensors."""
    pairs = _pairs_in(data)
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("validation must be a pair (X, y), or a Dataset or DataLoader of such pairs.")
    try:
        pieces = [checked_rows(model, *pair) for pair in pairs]
    except ValueError as error:
        raise ValueError(f"In the validation data: {error}") from None
    if len({(rows.X.shape[1:], rows.y.shape[1:]) for rows in pieces}) > 1:
        raise ValueError("The validation batches differ in shape. Pad them alike, or evaluate them in a callback.")
    return joined(pieces).pair
