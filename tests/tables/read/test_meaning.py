"""A file means what it says: it is read rightly, or the error names the option that settles it."""

import datetime
import gzip
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import torchgd
from torchgd.data import Reading, read_table
from torchgd.tables.features import learning
from torchgd.tables.features.encoders import build_features
from torchgd.tables.features.target import Target
from torchgd.tables.model.table_model import TableModel
from torchgd.tables.read.frames import table_of
from torchgd.tables.read.schema import Role
from torchgd.tables.train.examples import Examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, name="new.csv"):
    """In the text, " / " ends a line."""
    Path(name).write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
    return name


def workbook(*rows, formats=(), name="new.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    book.save(name)
    return name


def exact_fit(data, **options):
    """A regression with no penalty, as it is loaded from its file."""
    data = write(data, "train.csv") if isinstance(data, str) and " / " in data else data
    torchgd.train(data, "y", alpha=0, holdout=0, out="model", **options)
    return torchgd.load("model")


def predicts(model, data, *expected, **options):
    np.testing.assert_allclose(model.predict(data, **options), expected, rtol=1e-6, atol=1e-6)


def examples_of(data, **options):
    table = read_table(data, Reading(names=["y"])) if isinstance(data, str) else table_of(data)
    return Examples.of(table, None if table.matrix is not None else "y", **options)


def cells(name, **options):
    table = read_table(name, Reading(**options))
    return {column: table.text(column).to_pylist() for column in table.columns}


def encoded(features, data):
    model = TableModel(features, Target("y", None), None)
    (table,) = model.read_parts([table_of(data)])
    return model.matrix(table)


AREAS = "area\ty / 1.250.000\t2500000 / 2.000.000\t4000000 / 750.000\t1500000"


def test_the_training_files_decimal_mark_settles_a_later_cell():
    model = exact_fit(AREAS)
    predicts(model, write("area / 250.000"), 500_000)
    predicts(model, write("area / 250.000 / 1.000.000"), 500_000, 2_000_000)
    predicts(model, {"area": "250.000"}, 500_000)
    predicts(model, workbook(["area"], [250.125], ["250.125"]), 500.25, 500_250)


def test_a_later_file_may_prove_another_mark_and_may_not_mix_them():
    model = exact_fit(AREAS)
    with pytest.warns(UserWarning, match="line 3, column 'area': written differently.*decimal='point'"):
        predicts(model, write("area / 250.125 / 2.5"), 500.25, 5)
    with pytest.raises(ValueError, match=r"line 3, column 'area': '2.5' is not written like '1.000.000' \(line 2\)"):
        model.predict(write("area / 1.000.000 / 2.5"))


def test_only_the_models_own_columns_prove_that_the_mark_has_changed():
    model = exact_fit("a;b;y / 1,5;0,5;2 / 2.000;1,5;2001,5 / 3;0,25;3,25 / 7;1;8")
    predicts(model, write("a,b / 1.250,0.5"), 1.75)
    predicts(model, write("a;b;version / 1.250;1;0.5"), 1251)


def test_a_mark_that_training_never_saw_is_not_assumed():
    model = exact_fit("a,y / 1,2 / 2,4 / 5,10")
    with pytest.raises(ValueError, match="decimal='point' or decimal='comma'"):
        model.predict(write("a;id / 1.250;7"))
    predicts(model, "new.csv", 2500, decimal="comma")


def test_percentages_are_the_same_in_text_and_in_workbooks():
    shown = workbook(["rate"], [0.25], formats={"A2": "0%"})
    model = exact_fit("rate,y / 10%,20 / 20%,40 / 40%,80")
    for data in (shown, workbook(["rate"], [25], name="plain.xlsx"), {"rate": "25%"}, {"rate": 25}):
        predicts(model, data, 50)
    with pytest.raises(ValueError, match=r"'0\.25' has no %"):
        model.predict({"rate": 0.25})
    rows = ["rate", "y"], [0.1, 20], [0.2, 40], [0.4, 80]
    model = exact_fit(workbook(*rows, formats=dict.fromkeys(["A2", "A3", "A4"], "0.0%"), name="train.xlsx"))
    for data in (shown, write("rate / 25%"), {"rate": 0.25}):
        predicts(model, data, 50)


def test_thousands_are_multiplied_out_and_an_unclear_size_stops():
    predicts(exact_fit("x,y / 5,500 / 9,900 / 20,2k / 30,3k / 50,5k"), {"x": 7}, 700)
    predicts(exact_fit("x,y / $500,1 / $2K,4 / $1.5M,3000"), {"x": ["$3k", "250"]}, 6, 0.5)
    with pytest.raises(ValueError, match="line 2, column 'x': '500' has no M"):
        exact_fit("x,y / 500,1 / " + " / ".join(f"{size}M,{size}" for size in range(1, 30)))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("3.1 3.10 main", ["3.1", "3.10", "main"]),
        ("3.1 3.10", ["3.1", "3.10"]),
        ("01 02 12", ["01", "02", "12"]),
        ("1 01", ["01", "1"]),
        ("0 1 1.0", [0, 1]),
        ("0.5 2", [0.5, 2.0]),
        ("True False", [False, True]),
        ("yes no NA", ["no", "yes"]),
    ],
)
def test_codes_stay_codes_and_labels_have_their_own_type(labels, classes):
    found = examples_of(write("x,y / " + " / ".join(f"5,{label}" for label in labels.split() * 2))).target.labels
    assert [(label, type(label)) for label in found.tolist()] == [(label, type(label)) for label in classes]


def test_categories_that_differ_in_notation_stay_apart_and_a_merge_is_named():
    model = exact_fit("code,y / 250.1,1 / 250.10,2 / Flu,3 / Flu,3 / flu,3", category=["code"])
    predicts(model, {"code": ["250.10", "250.1"]}, 2, 1)
    with pytest.warns(UserWarning, match="row 0, column 'code': 'FLU' is read as 'Flu'"):
        predicts(model, {"code": "FLU"}, 3)


def test_na_among_codes_is_never_dropped_unasked():
    name = write("x,y / " + " / ".join(f"1,{region}" for region in ["EU", "NA", "APAC"] * 2))
    with pytest.raises(ValueError, match=r"line 3, column 'y': 'NA' may be a class.*--spelling exact"):
        examples_of(name)
    assert examples_of(name, spelling="exact").target.classes == ["APAC", "EU", "NA"]
    dropped = examples_of(name, spelling="merge")
    assert (dropped.target.classes, "'NA' means missing" in dropped.table.notes[0]) == (["APAC", "EU"], True)
    assert examples_of({"x": [1] * 6, "y": ["Europe", "NA", None] * 2}).target.classes == ["Europe", "NA"]
    predicts(exact_fit("x,y / EU,1 / NA,2 / ,3 / US,4"), {"x": ["NA", None]}, 2, 3)


def test_libsvm_labels_are_classes_if_they_are_few_whole_numbers():
    def classes(labels):
        return examples_of(write(" / ".join(f"{label} 1:1 2:1" for label in labels))).target.classes

    assert classes([1, 2, 3] * 2) == ["1", "2", "3"]
    assert classes([1, 2, 3.5] * 2) is classes([*range(101)] * 2) is None


def test_a_databases_null_is_missing():
    ready = examples_of(write(r"x,y / 1,a / \N,b / \N,a / 2,b"))
    assert (ready.roles["x"].kind, ready.table.notes) == ("number", [])


@pytest.mark.parametrize(
    "dates",
    [
        "01/31/2024;02/01/2024;02/03/2024",
        "31/01/2024;01/02/2024;03/02/2024",
        "1/31/24;2/1/24;2/3/24",
        "2024-01-31 00:00:00 UTC;2024-02-01T01:00+01:00;Feb 3, 2024 12:00 AM",
    ],
)
def test_what_the_whole_column_settles_about_dates_is_saved(dates):
    first, second, third = dates.split(";")
    model = exact_fit(f"day;y / {first};0 / {second};1 / {third};3")
    for day in (second, "2024-02-01", np.datetime64("2024-02-01"), pd.Timestamp("2024-02-01 09:00", tz="Asia/Tokyo")):
        predicts(model, {"day": day}, 1)


def test_dates_that_could_be_two_days_stop_with_the_option():
    text = "day,y / 01/01/2024,0 / 02/01/2024,1 / 04/01/2024,3"
    with pytest.raises(ValueError, match=r"line 3, column 'day': '02/01/2024'.*dates='dmy' or dates='mdy'"):
        exact_fit(text)
    predicts(exact_fit(text, dates="dmy"), {"day": "03/01/2024"}, 2)
    with pytest.raises(ValueError, match=r"line 3.*'01/13/2024' is not written like '13/01/2024'"):
        exact_fit("day,y / 13/01/2024,0 / 01/13/2024,1 / 04/01/2024,3")


def test_the_time_of_day_counts():
    model = exact_fit("at,y / 2024-01-31 08:00,20 / 2024-01-31 12:00,24 / 2024-01-31 18:00,30")
    predicts(model, {"at": ["2024-01-31 10:00", "31 Jan 2024 2:30 pm"]}, 22, 26.5)


def test_placeholders_among_dates_are_missing():
    days = [f"2024-01-{day:02},{day}" for day in range(1, 21)] + ["0000-00-00,50", "-,50", "9999-12-31,50"] * 3
    predicts(exact_fit(" / ".join(["day,y", *days])), {"day": ["January 30th, 2024", "Feb 2024", None]}, 30, 32, 50)


def test_durations_are_seconds_whatever_their_resolution():
    model = exact_fit({"wait": np.array([1, 2, 4], "m8[s]").astype("m8[ns]"), "y": [1, 2, 4]})
    for wait in (np.array([60], "m8[s]"), datetime.timedelta(minutes=1), 60):
        predicts(model, {"wait": wait}, 60)


def test_a_feature_of_version_1_passes_over_the_time_and_needs_no_unit():
    plain = {"mean": 0, "scale": 1, "flags_missing": False}
    described = [{"kind": "date", "column": "at", "unit": ""}, {"kind": "number", "column": "x", "unit": "%"}]
    features = build_features([feature | plain for feature in described])
    for at in ("1970-01-03 01:00+09:00", pd.Timestamp("1970-01-03 01:00", tz="Asia/Tokyo")):
        assert encoded(features, {"at": at, "x": 0.5}).tolist() == [[2, 0.5]]


@pytest.mark.parametrize("stream", [False, True])
def test_curly_and_straight_marks_are_alike(stream):
    rows = ["Macy's;I can't pay \"now\" - why;no", "Macy’s;it’s “fine” – thanks;yes", "Aldi;can’t--won't;no"]
    name = write(" / ".join(["shop;text;y", *rows * 4]))
    torchgd.train(name, "y", text=["text"], stream=stream, cache="cache" if stream else None, out="model")
    model = torchgd.load("model")
    assert model.features[0].width == 2
    texts = ["it's \"fine\" - I can't--no", "it’s “fine” – I can’t—no", "it´s „fine“ - I canʼt--no"]
    scores = model.decision_function({"shop": ["Macy's", "Macy’s", "Macy´s"], "text": texts})
    assert scores[0] == scores[1] == scores[2]


def test_features_that_were_stored_without_the_setting_keep_curly_marks_apart():
    text = {"kind": "text", "column": "x", "analyzer": "characters", "terms": ["'s", "’s"], "idf": np.ones(2, "f")}
    features = build_features([{"kind": "category", "column": "x", "values": ["it's"]}, text])
    assert encoded(features, {"x": ["it's", "it’s"]}).toarray().tolist() == [[1, 1, 0], [0, 0, 1]]


def test_joined_exports_need_the_same_columns():
    assert cells(write("a,b,y / 1,7,1 / \ufeffA,B,Y / 8,4,4"))["a"] == ["1", "8"]
    for header in ("b,a,y", "c,b,y"):
        with pytest.raises(ValueError, match="line 4: a second header"):
            read_table(write(f"a,b,y / 1,7,1 / 2,5,2 / {header} / 8,4,4"))
    assert len(read_table(write("spam,kind,y / spam,spam,spam / ham,spam,ham"), Reading(header=True))) == 2


def test_many_categories_are_kept_and_a_cut_is_named(monkeypatch):
    ready = examples_of({"shop": [f"s{row // 2}" for row in range(24_000)], "y": ["a", "b"] * 12_000})
    assert ready.prepare(ready.rows)[1].shape[1] == 12_000
    monkeypatch.setattr(learning, "MAX_VALUES", 100)
    assert ready.prepare(ready.rows)[1].shape[1] == 100
    assert "'shop' keeps only its 100 commonest categories" in ready.table.notes[0]


def test_every_record_gets_a_prediction():
    texts = torchgd.train({"text": ["hello to you", "bye for now"] * 3, "y": ["in", "out"] * 3}, "y", text=["text"])
    assert texts.predict(write('text / hello / "" / bye / ""'))[::2].tolist() == ["in", "out"]
    assert len(texts.predict("new.csv")) == 4
    assert texts.predict(write("hello text 12 / bye in 7"), header=False).tolist() == ["in", "out"]
    model = exact_fit("a,b,y / 1,0,1 / 2,1,3 / 3,5,8")
    with pytest.warns(UserWarning, match=r"line 3 \(and 1 more\): an empty row, whose cells all count as missing"):
        predicts(model, write("a,b / 1,1 / , /  / 2,1 / , / "), 2, 4, 3, 4)
    predicts(model, write("n,a,b / p,1,1 / q,2,1 / r,3,1 / Total,6,3 / ,,"), 2, 3, 4, 9, 4)
    predicts(model, write("a,b / -,- / 1,1 / 2,1 / 3,1"), 4, 2, 3, 4)


def test_a_workbooks_errors_are_named():
    table = read_table(workbook(["a", "y"], [1, 1], ["#DIV/0!", 2], [3, 3], ["#REF!", 4]))
    assert table.notes == ["new.xlsx, row 3, column 'a' (and 1 more): the error #DIV/0! is taken as missing"]
    np.testing.assert_array_equal(table.numbers("a", Role("number")).values, [1, np.nan, 3, np.nan])


def test_a_record_needs_the_same_keys_alone_and_in_a_list():
    model, whole = exact_fit("a,b,y / 1,0,1 / 2,1,3 / 3,5,8"), {"a": 1, "b": 1}
    for data in ({"a": 1}, [whole, {"a": 1}]):
        with pytest.raises(ValueError, match="has no column 'b'"):
            model.predict(data)
    predicts(model, [whole, {"A": 2, "b": None, "unused": 0}], 2, 4)
    with pytest.warns(UserWarning, match="row 1: the record has no key 'b'"):
        exact_fit([whole | {"y": 1}, {"a": 2, "y": 2}, {"a": 3, "b": 2, "y": 4}])


def test_only_what_a_clock_shows_is_a_time():
    wrong = ["25:61", "24:01", "10:60", "10:00:75", "13:00 am", "10:00+25:00"]
    times = [*wrong, "24:00", "23:59:60", "12:00 pm"]
    days, strays = table_of({"at": [f"1970-01-01 {time}" for time in times]}).dates("at", Role("date"))
    assert (strays.tolist(), days[len(wrong) :].tolist()) == (list(range(len(wrong))), [1, 1, 0.5])


def test_a_batch_may_have_only_placeholders_for_a_number():
    text = " / ".join(["a,b,y", *(f"{2 * row} kg,{row % 3},{row}" for row in range(20)), "-,0,50"])
    model = exact_fit(text)
    with pytest.warns(UserWarning, match="'-' is not a number"):
        predicts(model, write("a,b / -,0 / -,1"), 50, 50)
    for column in (["5 lb", "6 lb"], ["red", "green", "blue", "grey"]):
        with pytest.raises(ValueError, match="nor is any other cell"):
            model.predict({"a": column, "b": [0] * len(column)})
    with pytest.raises(ValueError, match="nor is any other cell"):
        exact_fit("a,b,y / -,0,1 / -,1,2 / -,2,3", number=["a"])


@pytest.mark.parametrize("label", ["Subtotal,", "North,SUB-TOTAL:", "North Total,", "Total North,", "Итого,"])
def test_labelled_rows_that_do_not_add_up_are_named(label):
    table = read_table(
        write(f"area,shop,y / North,a,1 / North,b,2 / {label},7 / South,Totally,4 / {label},9 / East,c,5")
    )
    assert len(table) == 6
    assert [note.partition(", but")[0] for note in table.notes] == [
        "new.csv, line 4 (and 1 more): labelled like a total"
    ]


@pytest.mark.parametrize(
    "text",
    ["town,y / 'Bern, BE',1 / 'Chur, GR',2 / Zug,3", "'town','y' / 'Bern',1 / 'Zug',2", "'a','y' / '1','2' / '3','4'"],
)
def test_single_quotation_marks_are_named(text):
    with pytest.raises(ValueError, match="single quotation marks"):
        exact_fit(text)


def test_a_workbook_named_as_text_is_named():
    with pytest.raises(ValueError, match=r"not text but an \.xlsx"):
        read_table(workbook(["a", "y"], [1, 2], name="book.csv"))


@pytest.mark.parametrize("kind", ["frame", "parquet", "csv", "csv twice", "excel"])
def test_a_frames_index_is_left_out(kind):
    frame = pd.DataFrame({"x": np.arange(90) % 7, "y": ["a"] * 45 + ["b"] * 45}).query("x != 3")
    name = {"frame": frame.rename_axis("place"), "parquet": "a.parquet", "excel": "a.xlsx"}.get(kind, "a.csv")
    if kind != "frame":
        getattr(frame, f"to_{kind.split()[0]}")(name)
    if kind == "csv twice":
        pd.read_csv(name).to_csv(name)
    assert [column for column, role in examples_of(name).roles.items() if role.kind != "ignore"] == ["x"]


def test_typed_columns_are_not_guessed_at():
    columns = {
        "zip": ["01234", "10115"] * 15,
        "level": ["1", "2", "3"] * 10,
        "shop": pd.Categorical([7, 8, 9] * 10),
        "day": [f"2024-01-{day + 1:02}" for day in range(30)],
        "note": [f"a few words on {row}" for row in range(30)],
        "y": pd.Categorical([1, 2, 3] * 10),
    }
    frame = pd.DataFrame(columns)
    frame.to_parquet("a.parquet")
    assert examples_of(frame.assign(level=pd.cut(range(30), 3))).roles["level"].kind == "category"
    for data in (frame, "a.parquet"):
        ready = examples_of(data)
        assert [role.kind for role in ready.roles.values()] == ["category"] * 3 + ["date", "text"]
        assert ready.target.labels.tolist() == [1, 2, 3]


def test_parquet_folders_and_other_names():
    table = pa.table({"x": [1, 2, 3], "y": ["a", "a", "b"]})
    pyarrow.parquet.write_table(table, "df.parquet.gzip", compression="gzip")
    pyarrow.parquet.write_to_dataset(table, "spark", partition_cols=["y"])
    Path("spark/_SUCCESS").touch()
    for name in ("df.parquet.gzip", "spark"):
        assert cells(name) == {"x": ["1", "2", "3"], "y": ["a", "a", "b"]}


def test_merged_cells_and_hidden_sheets():
    book = openpyxl.Workbook()
    shown = book.create_sheet("Shown")
    for sheet, town in ((book.active, "Old"), (shown, "Bern")):
        for row in (["town", "y"], [town, 1], [None, 2]):
            sheet.append(row)
    shown.merge_cells("A2:A3")
    book.active.sheet_state = "hidden"
    book.active = 1
    book.save("a.xlsx")
    assert cells("a.xlsx", names=["y"]) == {"town": ["Bern", "Bern"], "y": ["1", "2"]}
    assert cells("a.xlsx", sheet="Sheet")["town"] == ["Old", None]


PLAIN = {"a": ["1", "3"], "y": ["2", "4"]}
ORDINARY = {
    "row names": ('"a","y" / "r1",1,2 / "r2",3,4', {"1": ["r1", "r2"], **PLAIN}),
    "lined up": ('1   2\t"ford pinto" / 3   4\t"vw"', {"1": ["1", "3"], "2": ["2", "4"], "3": ["ford pinto", "vw"]}),
    "lined-up words": ("a    y / red  yes / blue no", {"a": ["red", "blue"], "y": ["yes", "no"]}),
    "quoted, with spaces": ('"a" "y" / "r1" "1" 2 / "r2" "3" 4', {"1": ["r1", "r2"], **PLAIN}),
    "comments": ("# notes, on, this / # more, notes / a,y / 1,2 / 3,4", PLAIN),
    "savetxt": ("# made up / # a y / 1 2 / 3 4", PLAIN),
    "savetxt with commas": ("# a,y / 1,2 / 3,4", PLAIN),
    "no comment": ("a,y / #f00,2 / #0f0,4", {"a": ["#f00", "#0f0"], "y": ["2", "4"]}),
    "spark": (r'a,y / "a \"great\" stay, truly",2 / b,4', {"a": ['a "great" stay, truly', "b"], "y": ["2", "4"]}),
    "a backslash": (r'a,y / "C:\",2 / "b",4', {"a": ["C:\\", "b"], "y": ["2", "4"]}),
    "laps": ("y\tlap / fast\t4:05 / slow\t5:10", {"y": ["fast", "slow"], "lap": ["4:05", "5:10"]}),
    "times": ("2024-01-31 9:30,2 / 2024-02-01 9:45,4", {"1": ["2024-01-31 9:30", "2024-02-01 9:45"], "2": ["2", "4"]}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_are_read(name):
    text, expected = ORDINARY[name]
    assert cells(write(text)) == cells(write(text), names=list(expected)[-1:]) == expected


def test_libsvm_indices_may_come_in_any_order():
    assert read_table(write("1 7:1 2:4")).matrix.toarray()[0, [2, 7]].tolist() == [4, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("% iris / @RELATION iris / @attribute y real / @data / 1", "is ARFF"),
        ("1:0.5 2:1 / -1:2 2:3", "label:weight"),
        ("1:0.5 3:1 / 2:2 3:3", "label:weight"),
    ],
)
def test_other_formats_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        examples_of(write(text))


def test_a_folder_with_one_file_for_each_class_is_named():
    Path("texts").mkdir()
    for label in ("good", "bad"):
        write("one / two", f"texts/{label}.txt")
    with pytest.raises(ValueError, match="one file for each class"):
        torchgd.train("texts")


def test_a_huge_line_is_refused_before_it_is_unpacked():
    Path("a.csv.gz").write_bytes(gzip.compress(b"a,y\n") + gzip.compress(b"x" * 2**20) * 4096)
    with pytest.raises(ValueError, match="line 2, has a row longer than the limit of 16 MiB"):
        read_table("a.csv.gz")


def test_a_column_that_differs_only_by_rounding_is_constant():
    model = exact_fit("a,c,y / 1,0.3,2.1 / 2,0.30000000000000004,3.9 / 3,0.3,6.1 / 4,0.30000000000000004,7.9")
    assert model.predict({"a": 3, "c": 0.31})[0] == pytest.approx(6, abs=0.1)


def test_data_in_memory_may_have_any_shape():
    polars = pytest.importorskip("polars")
    model = exact_fit("size,town,y / 1,a,1 / 2,a,2 / 1,b,11 / 4,b,14")
    columns, records = {"size": [3, 5], "town": ["a", "b"]}, [{"size": 3, "town": "a"}, {"town": "b", "size": "5"}]
    frame = pd.DataFrame(columns)
    with warnings.catch_warnings(action="error"):
        for data in (columns, records, frame, frame.set_index("town"), pa.table(columns), polars.DataFrame(columns)):
            predicts(model, data, 3, 15)
        for data in (records[0], records[:1], frame.iloc[0], {"Size": np.float32(3), "TOWN": "a"}):
            predicts(model, data, 3)
        assert len(model.predict([])) == len(model.predict(frame[:0])) == 0
    with pytest.warns(UserWarning, match="row 0, column 'size': 'abc' is not a number"):
        model.predict({"size": "abc", "town": "a"})
    with pytest.raises(ValueError, match="a single value under every name, or columns of the same length"):
        model.predict({"size": [1, 2], "town": "ab"})
