"""Data sets, users' files and their preprocessing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgd.data.idx import read_idx
    from torchgd.data.mnist import ImageSet, load_mnist
    from torchgd.data.readers.layout import Reading
    from torchgd.data.readers.reading import read_table

__all__ = ["ImageSet", "Reading", "load_mnist", "read_idx", "read_table"]

# Names load on first use: MNIST has no need of Arrow, and a fault in a table shows before torch has loaded.
_HOMES = {
    "ImageSet": "mnist",
    "Reading": "readers.layout",
    "load_mnist": "mnist",
    "read_idx": "idx",
    "read_table": "readers.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
