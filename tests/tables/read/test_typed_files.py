"""Parquet, workbooks and frames, as other programs write them."""

import datetime
import gzip
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from openpyxl.chart import BarChart

import torchgd
from torchgd.data import read_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exact_fit(data, **options):
    return torchgd.train(data, "y", alpha=0, holdout=0, **options)


@pytest.mark.parametrize("written", ["{}.5", "{},5", "{}.5 kg"])
@pytest.mark.parametrize("where", ["frame", "workbook"])
def test_amounts_stored_as_text_are_read_as_in_a_csv_file(written, where):
    data = pd.DataFrame({"x": [written.format(row) for row in range(30)], "y": np.arange(30)})
    if where == "workbook":
        data.to_excel(data := "a.xlsx", index=False)
    assert exact_fit(data).predict({"x": written.format(40)}) == pytest.approx([40])


def test_whole_numbers_stored_as_text_stay_categories():
    model = exact_fit({"zip": [str(10115 + 7 * (row % 30)) for row in range(90)], "y": np.arange(90) % 30})
    assert model.features[0].kind == "category"


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32()), pa.list_(pa.float64(), 2), pa.large_list(pa.float64())])
def test_equally_long_lists_of_floats_are_numbers(list_type):
    lists = np.random.default_rng(0).integers(9, size=(20, 2)) / 4
    cells = pa.table({"v": pa.array(lists.tolist(), list_type), "x": np.arange(20) % 3, "y": lists @ [4, 8]})
    pyarrow.parquet.write_table(cells, "a.parquet")
    model = exact_fit("a.parquet")
    assert model.inputs == ["v[0]", "v[1]", "x"]
    assert model.predict(pd.read_parquet("a.parquet")) == pytest.approx(lists @ [4, 8], abs=1e-6)
    assert model.predict({"v": [0.5, 0.25], "x": 0}) == pytest.approx([4])
    assert exact_fit("a.parquet", ignore=["v"]).inputs == ["x"]
    with pytest.raises(ValueError, match="the lists in 'v' have 3 numbers"):
        model.predict({"v": [0.5, 0.25, 1.0], "x": 0})


def test_lists_of_numbers_in_a_csv_file_stop():
    pd.DataFrame({"v": [[row / 10, 0.2] for row in range(20)], "y": range(20)}).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="column 'v' holds lists of numbers"):
        exact_fit("a.csv")


@pytest.mark.parametrize("keys", [[1, 1, 2], ["A b", "A b", None]])
def test_a_folder_that_polars_partitioned_may_hold_other_files(keys):
    polars = pytest.importorskip("polars")
    polars.DataFrame({"k": keys, "y": [1, 2, 3]}).write_parquet("rows", partition_by="k")
    Path("rows/README.md").write_text("About these rows")
    table = read_table("rows")
    assert (table.columns["k"].to_pylist(), table.columns["y"].to_pylist()) == (keys, [1, 2, 3])
    assert table.notes == ["rows: skipped 1 file(s) that are not Parquet, as README.md"]


def test_sparks_last_timestamp_is_missing():
    days = [datetime.datetime(2024, 1, day) for day in (1, 2, 3)] + [datetime.datetime(9999, 12, 31)]
    cells = pa.table({"end": days, "y": [1, 2, 3, 50]})
    pyarrow.parquet.write_table(cells, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert exact_fit("a.parquet").predict({"end": ["2024-01-05", None]}) == pytest.approx([5, 50])


def save_rates(change=lambda book: None):
    book = openpyxl.Workbook()
    for row in (["rate", "y"], [0.1, 20], [0.25, 50], [0.4, 80]):
        book.active.append(row)
    for row in (2, 3, 4):
        book.active.cell(row, 1).number_format = "0%"
    change(book)
    book.save("a.xlsx")


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("xl/styles.xml", rb"<fill>.*?</fill>", b"<fill/>"),
        ("xl/worksheets/sheet1.xml", rb'<dimension ref="[^"]*"', b'<dimension ref="A1"'),
        ("xl/worksheets/sheet1.xml", rb' r="[A-Z]*\d+"', b""),
    ],
)
def test_percentages_are_found_however_a_program_wrote_the_workbook(member, old, new):
    save_rates()
    with zipfile.ZipFile("a.xlsx") as plain, zipfile.ZipFile("b.xlsx", "w") as odd:
        assert re.search(old, plain.read(member))
        for name in plain.namelist():
            odd.writestr(name, re.sub(old, new, plain.read(name)) if name == member else plain.read(name))
    assert exact_fit("b.xlsx").predict({"rate": "30%"}) == pytest.approx([60])


def test_a_chart_sheet_is_passed_over():
    save_rates(lambda book: book.create_chartsheet("Chart", 0).add_chart(BarChart()))
    assert (len(read_table("a.xlsx")), read_table("a.xlsx").notes) == (3, [])


def test_a_stray_cell_far_from_the_table_is_refused_before_it_takes_memory():
    save_rates(lambda book: book.active.cell(1_048_576, 78, "x"))
    with pytest.raises(ValueError, match="reaches row 1,048,576 and column 78"):
        read_table("a.xlsx")


def test_a_damaged_archive_is_named():
    packed = bytearray(gzip.compress("".join(f"{row},{row % 7}\n" for row in range(999)).encode()))
    packed[10:20] = b"\xff" * 10
    Path("a.csv.gz").write_bytes(packed)
    with pytest.raises(ValueError, match=r"a\.csv\.gz is damaged"):
        torchgd.train("a.csv.gz", "2")
