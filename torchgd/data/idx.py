"""The IDX format of MNIST: two zero bytes, a type code, the number of dimensions, each size, then the values."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

GZIP = b"\x1f\x8b"
UNSIGNED_BYTES = b"\x00\x00\x08"


def read_idx(path: str | Path) -> NDArray[np.uint8]:
    """Read an IDX file of unsigned bytes, gzipped or not, as a read-only array.

    Raises:
        ValueError: the file is of another kind, or holds more or less than its header says.
    """
    content = Path(path).read_bytes()
    # Browsers unpack a download and keep its suffix, or drop the suffix and keep it packed.
    if content.startswith(GZIP):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if not content:
        raise ValueError(f"{path} is empty")
    if not UNSIGNED_BYTES.startswith(content[:3]):
        raise ValueError(f"{path} is not an IDX file of unsigned bytes: it starts with {content[:16]!r}")

    try:
        (dimensions,) = struct.unpack_from("B", content, 3)
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
    except struct.error as error:
        raise ValueError(f"{path} is truncated: it ends inside its header") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    expected = math.prod(shape)
    if values.size != expected:
        fault = "truncated" if values.size < expected else "damaged"
        raise ValueError(
            f"{path} is {fault}: its header gives the shape {shape}, {expected:,} values, but {values.size:,} follow"
        )
    return values.reshape(shape)
