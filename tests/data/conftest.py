import gzip
import struct

import numpy as np
import pytest

from torchgd.data import mnist


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache in place of the user's."""
    monkeypatch.setattr(mnist, "user_cache_path", lambda name: tmp_path / "cache" / name)
    return tmp_path / "cache" / "torchgd"


@pytest.fixture
def no_shared_data(monkeypatch):
    monkeypatch.delenv("TORCHGD_DATA", raising=False)


@pytest.fixture
def arrays():
    """A tiny data set, by file name."""
    rng = np.random.default_rng(0)
    values = (rng.integers(256, size=(12, 4, 3)), np.arange(12) % 10, rng.integers(256, size=(5, 4, 3)), np.arange(5))
    return {name: array.astype(np.uint8) for name, array in zip(mnist.FILES, values, strict=True)}


@pytest.fixture
def write_set(arrays):
    """Writes `arrays`, as it then stands, into a folder."""

    def write(folder, spell=str, pack=True):
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            content = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            file = folder / (spell(name) + (".gz" if pack else ""))
            file.write_bytes(gzip.compress(content) if pack else content)
        return folder

    return write
