"""Records: NamedTuples of 64-bit words, which Python fills in and traced code reads with `Value.read`.

Python gives an array for a field that is to hold its address. The field's type says what traced code gets.
"""

from array import array
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

import numpy as np

Word: TypeAlias = Any  # an integer `Value`: a number, or a bare address
Integers: TypeAlias = Annotated[Any, np.int64]  # a `Pointer` to that type
Doubles: TypeAlias = Annotated[Any, np.float64]
Reals: TypeAlias = Annotated[Any, None]  # a `Pointer` to the type that the kernel is compiled for


def words(record: Iterable[int | np.ndarray]) -> array:
    """The record as it lies in memory. The caller must keep its arrays alive while kernels use them."""
    return array("q", [field.ctypes.data if isinstance(field, np.ndarray) else field for field in record])
