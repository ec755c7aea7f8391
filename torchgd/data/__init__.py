"""Data sets and the files they come in."""

from torchgd.data.idx import read_idx
from torchgd.data.mnist import ImageSet, load_mnist

__all__ = ["ImageSet", "load_mnist", "read_idx"]
