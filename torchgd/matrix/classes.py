"""What the sizes of the classes say about how to score a classifier."""

import numpy as np
from numpy.typing import NDArray

RARE = 0.2  # of an even share of the rows: 10% for one of two classes
MINORITY = 0.4  # a first class with a smaller share than this is the one that is looked for


def has_rare_class(sizes: NDArray[np.number]) -> bool:
    """Whether accuracy would hide the errors on some class."""
    sizes = sizes[sizes > 0]
    return bool(sizes.min() < RARE * sizes.mean()) if len(sizes) else False


def positive_class(sizes: NDArray[np.number]) -> int:
    """Of two classes, the one that precision and recall are about."""
    return 1 if sizes[0] >= MINORITY * sizes.sum() else 0
