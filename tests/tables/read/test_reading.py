"""Files as people save them give the clean file's table, or an error that names the way out."""

import csv
import datetime
import gzip
import io

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchgd.data import Reading, read_table
from torchgd.tables.read import files
from torchgd.tables.read.schema import Role
from torchgd.tables.sniff.conventions import settle_conventions

CLEAN = "town,size,price\nZürich,12.5,1200\nBern,,950\nBern,7.25,30000\nBasel,-3,41\n"
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, Reading(**options))

    return read


def cells(table, name):
    values, codes = table.levels(name)
    return values.take(codes).to_pylist()


def numbers(table, name, unit=""):
    name = table.find(name)
    roles = settle_conventions([table], {name: Role("number", unit=unit)}, is_training=True)
    return table.numbers(name, roles[name])


def assert_clean(table):
    assert cells(table, "town") == ["Zürich", "Bern", "Bern", "Basel"]
    np.testing.assert_array_equal(numbers(table, "size").values, [12.5, np.nan, 7.25, -3])
    np.testing.assert_array_equal(numbers(table, "price", "$").values, [1200, 950, 30000, 41])
    assert len(table.columns) == 3
    assert not len(table.broken)


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("30000", "30.000"),
    "thousands spaces": GERMAN.replace("1200", "1\u00a0200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("30000", '"30,000"'),
    "currency": CLEAN.replace("1200", '"$1,200"').replace("950", "$950").replace("30000", "$30000"),
    "minus signs": CLEAN.replace("-3", "(3)").replace("7.25", "７.２５"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "title": "Sales, by town\n\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\nBern", "\n\n  \n,,\nBern") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("1200", '"1,200"'),
    "header case": "Town,SIZE,Price \n" + BODY,
    "missing marks": CLEAN.replace(",,", ",?,"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "on the rows alone": "town,size,price\n" + BODY.replace("\n", ",\n"),
    "on the header alone": "town,size,price,\n" + BODY,
    "units": "town,size,price\n,m2,EUR\n" + BODY,
    "totals": CLEAN + "Total,16.75,32191\n",
    "header again": CLEAN.replace("Basel", "town,size,price\nBasel"),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("names", [[], ["price"]], ids=["unaided", "target known"])
def test_a_variant_reads_as_the_clean_file(read, name, names):
    table = read(VARIANTS[name], names=names)
    assert_clean(table)
    if name in ("title", "padded title", "empty rows", "units", "totals", "header again"):
        assert "skipped" in table.notes[0]


@pytest.mark.parametrize(
    ("content", "message", "option"),
    [
        (CLEAN.encode("cp1252"), "line 2: this is not utf-8.*--encoding windows-1252", {"encoding": "windows-1252"}),
        (CLEAN.replace("ü", "u").encode("utf-16le"), "--encoding utf-16le", {"encoding": "utf-16le"}),
        (CLEAN.replace("Basel", '"Basel'), "line 5: a quotation mark.*--no-quotes", {"quotes": False}),
        ("town;price\na;950\nb;1.200\n", "line 3, column 'price': '1.200'.*--decimal", {"decimal": ","}),
        ("town\tprice\na\t1,200\nb\t9\n", "line 2, column 'price': '1,200'.*--decimal", {"decimal": "."}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, message, option):
    with pytest.raises(ValueError, match=message):
        numbers(read(content), "price")
    assert 1200 in numbers(read(content, **option), "price").values


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "a,b\n", "no rows"),
        ("a.csv", CLEAN + "x,1,2,3\ny,1,2,3\n", r"line 6: 4 field\(s\) where the table has 3.*--separator"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged"),
        ("a.parquet", CLEAN, "not a Parquet file"),
        ("a.xlsx", CLEAN, "not a workbook"),
        ("a", "1 1:2\n# note\n1 1:2 2:x 3:1\n1 1:1\n", "line 3, at '2:x'"),
        ("a", "1 1:2\n1 2:1 1:2 2:3\n", "line 2: has the same index twice"),
        ("a", "1 1:2\n1 1:nan\n", "line 2.*finite"),
        ("a", "1 1:2\n-1 3000000000:1\n", "line 2.*limit for a feature index is 100,000,000"),
        ("a", "1 1:2\n-1 2000000000:1\n", "line 2.*limit for a feature index"),
        ("a", "1 1:2\n1,2 1:2\n", "line 2.*several labels"),
    ],
)
def test_a_fault_is_named_with_its_place(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_text_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(ValueError, match="more than the limit"):
        read(gzip.compress(CLEAN.encode() * 100), "a.csv.gz")


def test_rows_keep_their_lines_past_titles_gaps_and_line_breaks(read):
    table = read('Title\n\nname,size\n"two\nlines",1\n\nbroken\nlast,lots\n' + "more,2\n" * 3)
    assert table.places[:3].tolist() == [4, 7, 8]
    assert table.broken.tolist() == [1]
    assert table.where(numbers(table, "size").strays[0], "size").endswith("line 8, column 'size'")


def test_open_quotation_marks_in_tab_separated_text_swallow_no_row(read):
    table = read('ham\t"hello\nspam\twin\nham\tbye"\nham\tok\n', names=["1"])
    assert cells(table, "2") == ['"hello', "win", 'bye"', "ok"]


def test_a_file_may_have_millions_of_quoted_fields(read):
    assert len(read('"a","b"\n' + '"",""""\n' * 1_500_000)) == 1_500_000


def test_one_column_of_decimal_commas_is_not_split(read):
    assert numbers(read("size\n2,5\n1,5\n", names=["size"], labels=[]), "size").values.tolist() == [2.5, 1.5]


def test_numbers_lined_up_with_spaces(read):
    table = read("  1.5   20 a\n 10.25   3 b \n")
    assert [cells(table, name) for name in "123"] == [["1.5", "10.25"], ["20", "3"], ["a", "b"]]


@pytest.mark.parametrize("content", [BODY, "1,2\n3,4\n", "ham\thello\nspam\twin\nham\tbye\n", "Title\n\n" + BODY])
def test_columns_without_a_header_are_numbered(read, content):
    table = read(content)
    assert list(table.columns)[:2] == ["1", "2"]
    assert len(table) == content.removeprefix("Title\n\n").count("\n")


def test_repeated_and_absent_names_stay_apart(read):
    assert list(read(",a,a,A\n1,2,3,4\n5,6,7,8\n").columns) == ["1", "a", "a (3)", "A"]


@given(
    st.lists(st.tuples(st.text("ab ,;\"\n'é", max_size=6), st.integers(0, 99)), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("note", "size"), *rows])
    path = tmp_path_factory.mktemp("csv") / "file.csv"
    path.write_bytes(text.getvalue().encode())
    table = read_table(path, Reading(names=["size"]))
    assert list(zip(cells(table, "note"), numbers(table, "size").values, strict=True)) == [
        (a.strip(), b) for a, b in rows
    ]


def test_gzip_parquet_and_workbooks_read_alike(read, tmp_path):
    assert_clean(read(gzip.compress(CLEAN.encode()), "a.CSV.GZ"))
    columns = {
        "town": ["Zürich", "Bern", "Bern", "Basel"],
        "size": [12.5, None, 7.25, -3],
        "price": [1200, 950, 30000, 41],
    }
    pyarrow.parquet.write_table(pa.table(columns | {"nested": [[1]] * 4}), tmp_path / "a.parquet")
    assert_clean(table := read_table(tmp_path / "a.parquet"))
    assert "'nested'" in table.notes[0]

    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Data")
    for row in [[], ["Sales"], list(columns), *zip(*columns.values(), strict=True)]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    for reading in (Reading(names=["price"]), Reading(sheet="data")):
        assert_clean(table := read_table(tmp_path / "a.xlsx", reading))
        assert table.places.tolist() == [4, 5, 6, 7]


def test_dates_are_read_where_they_can_mean_one_day_only(read):
    written = [
        "2024-03-01",
        "2024/3/1",
        "01.03.2024",
        "1 March 2024",
        '"Mar 1, 2024"',
        "2024-03-01 10:30:00",
        "01/03",
    ]
    values, strays = read("day,n\n" + "".join(f"{day},1\n" for day in written)).dates("day", Role("date"))
    assert set(values[:-1] // 1) == {(datetime.date(2024, 3, 1) - datetime.date(1970, 1, 1)).days}
    assert strays.tolist() == [6]


def test_libsvm_lines_may_have_comments_and_lack_labels_or_features(read):
    table = read("# made up\r\n+1 1:0.5 3:2 # first\r\n\r\n-1\r\n2:1 3:1\r\n", "a")
    assert cells(table, "label") == ["+1", "-1", ""]
    assert table.matrix.toarray().tolist() == [[0, 0.5, 0, 2], [0, 0, 0, 0], [0, 0, 1, 1]]
    assert table.places.tolist() == [2, 4, 5]
