"""A file that is read in parts gives the rows, the notes and the errors of one that is read whole."""

import gc
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_svmlight_file

import torchgd
from torchgd.data import Reading, read_table
from torchgd.tables.features.text import Counts, Pieces
from torchgd.tables.read import delimited, files
from torchgd.tables.read.reading import open_file
from torchgd.tables.shards import disk_shuffle as piles

ROWS = [f"town {row % 7},{row * 1.25},{row}" for row in range(300)]


def text_of(changes=(), rows=ROWS, header="town,size,price"):
    rows = dict(enumerate(rows)) | dict(changes)
    return "\n".join([header, *rows.values()]) + "\n"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 700)
    monkeypatch.setattr(files, "BLOCK_BYTES", 256)


@pytest.fixture
def write(tmp_path):
    def write(content, name="file.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def rows_of(tables):
    return [
        (place, row in table.broken, *(column[row].as_py() for column in table.columns.values()))
        for table in tables
        for row, place in enumerate(table.places)
    ]


TABS = text_of().replace(",", "\t")
FILES = {
    "plain": text_of(),
    "title, units and totals": "Sales\n\n" + text_of({0: ",m2,EUR", 300: "Total,5,6"}) + "\n\n",
    "a total that is not last": text_of(dict.fromkeys(range(40, 46), "Total,5,6")),
    "gaps and headers": text_of({5: "", 100: "town,size,price", 150: ",,", 290: "town,size,price"}),
    "a part with no rows": text_of({100: "\n" * 3000}),
    "ragged": text_of({70: "short", 200: "too,many,fields,here", 250: "padded,1,2,,"}),
    "line breaks in cells": text_of(rows=[f'"a\n""b"",\n{row}",1,2' for row in range(300)]),
    "a cell longer than a part": text_of({9: '"' + "line\n" * 600 + '",1,2'}),
    "padded quotes": text_of(rows=[f'5" nail, "a\nb\nc" , {row}' for row in range(300)]),
    "quotes at the end alone": text_of({280: '"a,b",1,2'}),
    "a late open quote between tabs": TABS.replace("town 1", '"town" ').replace("\t290\n", '\t"290\n'),
    "sound quotes between tabs": TABS.replace("town 1", '"a\nb"'),
    "backslashes": text_of(rows=[f'"a \\"b\\",\n{row}",1,2' for row in range(300)]),
    "spaces": "".join(f"  {row}   {row * 2} 1 \n" for row in range(300)),
    "utf-16 and crlf": text_of().replace("\n", "\r\n").encode("utf-16"),
    "libsvm": "".join(f"{row % 2} {row}:1 500:{row} # note\n\n" for row in range(300)),
}


@pytest.mark.parametrize("name", FILES)
def test_parts_hold_the_whole_files_rows_and_notes(write, name):
    path = write(FILES[name])
    whole, parts = read_table(path), list(open_file(path))
    assert len(parts) > 1
    assert rows_of(parts) == rows_of([whole])
    assert sorted(parts[0].notes) == sorted(whole.notes)


@pytest.mark.parametrize("name", ["plain", "ragged", "line breaks in cells", "gaps and headers"])
def test_a_file_that_is_parsed_on_several_threads_gives_the_same_rows_and_notes(write, monkeypatch, name):
    path = write(FILES[name])
    expected = read_table(path)
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(delimited, "thread_count", lambda: 2)
    found = read_table(path)
    assert (rows_of([found]), found.notes) == (rows_of([expected]), expected.notes)


def test_compressed_and_parquet_files_come_in_parts(write, tmp_path):
    pyarrow.parquet.write_table(pa.table({"a": range(500), "b": [[1]] * 500}), tmp_path / "a.parquet")
    for path in (write(gzip.compress(text_of().encode()), "a.csv.gz"), tmp_path / "a.parquet"):
        whole, parts = read_table(path), list(open_file(path))
        assert len(parts) > 3
        assert (rows_of(parts), parts[0].notes) == (rows_of([whole]), whole.notes)


FAULTS = {
    "open quote": text_of({250: '"open,1,2'}),
    "uneven": text_of(dict.fromkeys(range(210, 240), "a,b")),
    "encoding": text_of({250: "Zürich,1,2"}).encode("cp1252"),
    "pair": "1 1:2 3:4\n" * 250 + "1 1:2 3:x\n" + "1 1:2\n" * 99,
    "labels": "1 1:2 3:4\n" * 250 + "1,2 1:2\n",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_late_fault_has_the_same_message(write, name):
    path = write(FAULTS[name])
    with pytest.raises(ValueError, match=r"line 2\d\d") as whole:
        read_table(path)
    with pytest.raises(ValueError) as parts:
        list(open_file(path))
    assert str(parts.value) == str(whole.value)


def test_a_line_without_end_is_refused(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 1000)
    with pytest.raises(ValueError, match="a row longer than the limit"):
        list(open_file(write("a,b\n" + "x" * 5000)))


def test_a_columns_decimal_mark_holds_across_parts(write):
    model = torchgd.train({"size": [1, 2, 4], "y": [1, 2, 4]}, "y", alpha=0, holdout=0)

    def sizes(cells, **options):
        path = write(text_of(rows=[f"a;{cell}" for cell in cells], header="town;size"))
        parts = model.read_parts(model.open(path, Reading(**options)))
        return np.concatenate([part.numbers("size").values for part in parts])

    assert sizes(["1.250"] * 500 + ["1.000,5"])[0] == 1250  # it reads on while a cell is in doubt
    with pytest.raises(ValueError, match=r"line 502, column 'size': '2.5' is not written like the rest.*--decimal"):
        sizes(["1.000,5"] * 500 + ["2.5"])
    late = ["7"] * 250 + ["1.000,5"] + ["7"] * 250 + ["1.250"]
    with pytest.raises(ValueError, match=r"line 503, column 'size': '1.250' can be read in several ways.*--decimal"):
        sizes(late)
    assert sizes(late, decimal=",")[-1] == 1250


DIGITS = st.text("0123456789", max_size=25)
WRITTEN = st.tuples(
    st.sampled_from(["", "+", "-"]), DIGITS, st.sampled_from(["0.", ".0"]), DIGITS, st.sampled_from(["", "E+5", "e-07"])
)
VALUES = st.floats(-1e38, 1e38).map(repr) | WRITTEN.map("".join)


@given(st.lists(st.dictionaries(st.integers(0, 10**6), VALUES, min_size=1, max_size=4), min_size=1, max_size=4))
def test_libsvm_values_are_scikit_learns(tmp_path_factory, rows):
    text = "".join("1 qid:3\t" + "  ".join(f"{key}:{row[key]}" for key in sorted(row)) + "\n" for row in rows).encode()
    (path := tmp_path_factory.mktemp("libsvm") / "file").write_bytes(text)
    ours, theirs = read_table(path).matrix, load_svmlight_file(io.BytesIO(text), zero_based=True)[0]
    assert (ours.indices.tolist(), ours.indptr.tolist()) == (theirs.indices.tolist(), theirs.indptr.tolist())
    np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-15, atol=1e-290)


@pytest.mark.parametrize("pair", ["3", "3:", ":1", "-3:1", "3:1e", "3:.", "3:1:1", "3:1,5", "3:--1", "3:1e99"])
def test_a_faulty_libsvm_pair_is_named(write, pair):
    with pytest.raises(ValueError, match=f"line 3, at '{pair}'"):
        read_table(write(f"1 1:1\n1 1:1\n1 2:1 {pair} 9:1\n"))


@pytest.mark.parametrize("name", ["ragged", "libsvm"])
def test_piles_hold_each_row_once_and_are_small_however_wrong_the_guess(write, tmp_path, monkeypatch, name):
    monkeypatch.setattr(piles, "PILE_BYTES", 4000)
    path = write(FILES[name])
    whole, dealt = read_table(path), piles.Piles(iter(open_file(path)), 1, tmp_path, 0)
    assert max(file.stat().st_size for file in tmp_path.glob("*.pile")) <= 6000
    tables = list(dealt.tables(pieces=2))
    assert sorted(rows_of(tables)) == [row for row in rows_of([whole]) if not row[1]]
    assert np.ptp(tables[0].places) > len(whole) / 2
    if name == "libsvm":
        order = np.argsort(np.concatenate([table.places for table in tables]))
        assert not (sparse.vstack([table.matrix for table in tables])[order] != whole.matrix).nnz


def test_counting_terms_leaves_nothing_for_the_collector(write):
    """The command line seldom runs it, so what it alone can free grows with the file."""
    cells = read_table(write(text_of())).text("town")
    Counts(Pieces.of(cells), "words")
    gc.collect(1)
    assert len(Counts(Pieces.of(cells), "words").terms) == 8
    assert gc.collect(1) == 0
