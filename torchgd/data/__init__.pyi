from .idx import read_idx
from .mnist import ImageSet, load_mnist
from .tables import Reading, read_table

__all__ = ["ImageSet", "Reading", "load_mnist", "read_idx", "read_table"]
