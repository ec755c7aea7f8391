import gzip
import struct

import numpy as np
import pytest

from torchgd.data import read_idx

VALID = b"\0\0\x08\x02" + struct.pack(">2I", 2, 3) + bytes([0, 1, 2, 253, 254, 255])


@pytest.mark.parametrize("name", ["file", "file.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_reads_plain_and_gzipped_files_whatever_their_suffix(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(VALID))
    values = read_idx(tmp_path / name)
    assert values.dtype == np.uint8
    assert values.tolist() == [[0, 1, 2], [253, 254, 255]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (VALID[:-1], r"truncated: .* \(2, 3\), 6 values, but 5 follow"),
        (VALID + b"\n", "damaged: .* but 7 follow"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "truncated"),
        (gzip.compress(VALID)[:-8] + bytes(8), "truncated or damaged"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an IDX file .*DOCTYPE"),
        (b"\0\0\x0d\x01" + struct.pack(">If", 1, 0.5), "not an IDX file of unsigned bytes"),
    ],
    ids=["empty", "empty gzip", "short", "long", "huge shape", "bad checksum", "web page", "floats"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=message) as raised:
        read_idx(tmp_path / "bad")
    assert str(tmp_path / "bad") in str(raised.value)


@pytest.mark.parametrize("whole", [VALID, gzip.compress(VALID)], ids=["plain", "gzip"])
def test_a_file_cut_anywhere_is_refused(tmp_path, whole):
    for length in range(len(whole)):
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"empty|truncated|not an IDX file"):
            read_idx(tmp_path / "cut")
