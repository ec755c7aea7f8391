"""Where a fit's rows come from: memory, a memory map, shards, a dataset, or any iterable of chunks."""

from collections.abc import Iterable

from torch.utils.data import Dataset

from torchgd.nn.inputs import Data
from torchgd.training.rows import Prepared, checked_rows
from torchgd.training.sources.base import Chunk, ReadOptions, Source
from torchgd.training.sources.datasets import is_map_style, tensors_in
from torchgd.training.sources.indexed import Indexed
from torchgd.training.sources.iterated import Iterated
from torchgd.training.sources.mapped import MemoryMapped, is_large_map
from torchgd.training.sources.memory import InMemory
from torchgd.training.sources.shards import Sharded, Shards

__all__ = ["Chunk", "InMemory", "Iterated", "ReadOptions", "Shards", "Source", "open_source"]


def open_source(options: ReadOptions, X: Data, y: Data, sample_weight: Data) -> Source:
    if y is None and (tensors := tensors_in(X)):
        X, y = tensors[:2]
        if len(tensors) == 3:
            if sample_weight is not None:
                raise ValueError("The TensorDataset holds weights already, so leave sample_weight out.")
            sample_weight = tensors[2]
    if y is not None and options.batch_size and is_large_map(X):
        return MemoryMapped(options, X, y, sample_weight)
    if y is not None:
        return InMemory(options, checked_rows(options.model, X, y, sample_weight))
    if isinstance(X, Prepared):
        return InMemory(options, X.rows(options.model, sample_weight))
    is_array = (hasattr(X, "shape") and not isinstance(X, Dataset)) or isinstance(X, str | bytes)
    if is_array or not (isinstance(X, Shards | Iterable) or callable(X) or is_map_style(X)):
        raise TypeError(
            f"y is missing. Without it, X must be a Dataset or an iterable of (X, y) chunks, such as a "
            f"DataLoader, not a {type(X).__name__}."
        )
    if sample_weight is not None:
        raise ValueError("With chunks or a dataset, leave sample_weight out, and give each as (X, y, sample_weight).")
    if isinstance(X, Shards):
        return Sharded(options, X)
    return Indexed(options, X) if is_map_style(X) and not callable(X) else Iterated(options, X)
