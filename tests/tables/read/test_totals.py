"""A report's labelled totals are left out of training and scores. No record is, and every row gets a prediction."""

import random

import numpy as np
import openpyxl
import pytest

import torchgd
from torchgd.data import read_table
from torchgd.tables.read import files
from torchgd.tables.read.reading import open_file

HEADER = ["region", "shop", "units", "sales"]
LABELS = {
    "labelled": lambda name: [f"Total {name}", ""],
    "empty": lambda name: ["", ""],
    "region alone": lambda name: [name, ""],
    "like a record": lambda name: [name, "all"],
}


def report(label, sizes=((3, 2), (4,), (2, 5))):
    """Regions within countries, each with its total, and then that of all. Also whether each row is a record."""
    draw, rows = random.Random(0), []

    def add_total(name, start):
        records = [row for row, is_record in rows[start:] if is_record]
        rows.append(([*label(name), *(round(sum(row[at] for row in records), 2) for at in (2, 3))], False))

    for country in sizes:
        first = len(rows)
        for region, size in enumerate(country):
            for _ in range(size):
                rows.append(
                    ([f"r{region}", draw.choice("abc"), draw.randrange(5, 90), draw.randrange(10**5) / 100], True)
                )
            add_total(f"r{region}", len(rows) - size)
        add_total("country", first)
    add_total("world", 0)
    return [row for row, _ in rows], [is_record for _, is_record in rows]


@pytest.fixture
def write(tmp_path):
    def write(rows, header=HEADER, separator=",", show=str):
        lines = (
            separator.join(cell if isinstance(cell, str) else show(cell) for cell in row) for row in [header, *rows]
        )
        (tmp_path / "report.csv").write_text("\n".join(lines) + "\n")
        return tmp_path / "report.csv"

    return write


def kept(path, rows):
    return np.isin(2 + np.arange(len(rows)), read_table(path).places).tolist()


@pytest.mark.parametrize("label", ["empty", "region alone", "like a record"])
def test_a_row_without_such_a_label_is_data_whatever_it_adds_up(write, label):
    rows, _ = report(LABELS[label])
    assert all(kept(write(rows), rows))


def test_totals_are_left_out_alike_whole_and_in_parts(write, monkeypatch):
    rows, are_records = report(LABELS["labelled"])
    whole = read_table(path := write(rows))
    assert kept(path, rows) == are_records
    assert whole.notes == [f"{path}, line 5 (and 8 more): a total, skipped; --keep-totals keeps it"]
    monkeypatch.setattr(files, "PART_BYTES", 60)
    monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    parts = list(open_file(path))
    assert len(parts) > 4
    assert (np.concatenate([part.places for part in parts]).tolist(), parts[0].notes) == (
        whole.places.tolist(),
        whole.notes,
    )


def test_a_report_as_it_is_really_saved(write, tmp_path):
    rows, are_records = report(LABELS["labelled"], sizes=((1, 3), (1,), (4, 2)))
    german = str.maketrans(",.", ".,")
    assert kept(write(rows, separator=";", show=lambda cell: f"{cell:,}".translate(german)), rows) == are_records
    assert kept(write(rows, show=lambda cell: f'"${cell:,.0f}"'), rows) == are_records  # sums are then off by rounding
    means = [[*row, row[3] / row[2], 2024] for row in rows]
    assert kept(write(means, [*HEADER, "price", "year"]), rows) == are_records
    book = openpyxl.Workbook()
    for row in [HEADER, *rows]:
        book.active.append(row)
    book.save(tmp_path / "report.xlsx")
    assert kept(tmp_path / "report.xlsx", rows) == are_records


def test_a_record_that_is_labelled_like_the_totals_stays(write):
    rows, are_records = report(LABELS["labelled"])
    rows[1][:2] = "Total Wine", "Total Wine"
    assert kept(write(rows), rows) == are_records


@pytest.mark.parametrize(
    "rows",
    [
        [["n", "a", 1, 10], ["n", "b", 2, 20], ["n", "", 3, 30], ["s", "a", 4, 40]],
        [["n", "a", 100, 300], ["n", "b", 200, 500], ["", "", 300, 800], ["s", "a", 400, 100]],
        [["n", "a", 1, 19.99], ["n", "b", 1, 19.99], ["n", "", 2, 39.98], ["s", "a", 5, 99.95]],
        [["n", "a" * (miles != 3), miles * 1.609344, miles * 0.868976] for miles in range(1, 9)],
        [["n", shop, 0, 0] for shop in ["a", "b", "", "a", "b", "Total Gym"] * 9],
        [["n", shop, 31 * row + 7, 1234.56 + row] for row in range(30) for shop in ("a", "")],
        [["n", "a", power, 2**power] for power in range(40)],
    ],
    ids=["small", "round", "one price", "converted", "zeros", "groups of one", "doubling"],
)
def test_records_that_happen_to_add_up_stay(write, rows):
    assert all(kept(write(rows), rows))


def test_random_tables_of_small_numbers_lose_no_row(write):
    draw = random.Random(0)
    for _ in range(40):
        low, shops = draw.choice([-2, 0, 1]), draw.choice([["a", "b", ""], ["a", "b", "Total Gym"], ["a"]])
        rows = [["n", draw.choice(shops), draw.randint(low, 3), draw.randint(low, 3)] for _ in range(60)]
        assert all(kept(write(rows), rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_totals_are_neither_learned_nor_scored_but_get_a_prediction(write, tmp_path, stream):
    rows, are_records = report(LABELS["labelled"])
    records = [row for row, is_record in zip(rows, are_records, strict=True) if is_record]
    options = {"ignore": ["region", "shop"], "alpha": 0, "stream": stream, "cache": tmp_path if stream else None}
    clean = torchgd.train(path := write(records), "sales", test=path, **options)
    model = torchgd.train(path := write(rows), "sales", test=path, **options)
    assert model.report["mae"] == pytest.approx(clean.report["mae"])
    np.testing.assert_allclose(model.predict(path), clean.predict({"units": [row[2] for row in rows]}))


@pytest.mark.parametrize(
    ("last", "dropped"),
    [(["Total", "Total"], 2), (["Total", "Grand total"], 2), (["total"] * 3, 0), (["Sum", "x", "Sum", "Total"], 1)],
)
def test_the_last_two_rows_may_be_totals_whatever_their_numbers(write, last, dropped):
    rows = [[name, 5 + row % 2] for row, name in enumerate([*"abcd", *last])]
    assert kept(write(rows, ["name", "mean"]), rows) == [True] * (len(rows) - dropped) + [False] * dropped


@pytest.mark.parametrize("stream", [False, True])
def test_records_that_are_taken_for_totals_can_be_kept(write, tmp_path, stream):
    rows = [*report(LABELS["labelled"])[0], ["Total", "", 1, 2]]
    options = {"stream": True, "cache": tmp_path} if stream else {}
    with pytest.warns(UserWarning, match="skipped; keep_totals=True keeps it"):
        torchgd.train(path := write(rows), "sales", **options)
    model = torchgd.train(path, "sales", keep_totals=True, holdout=0, ignore=["region", "shop"], **options)
    assert model.report["train_rows"] == len(model.predict(path, keep_totals=True)) == len(rows)


def test_a_payment_that_settles_the_invoices_above_it_is_not_dropped(write):
    draw, rows = random.Random(0), []
    for _ in range(6):
        amounts = [draw.randrange(10**5) / 100 for _ in range(3)]
        rows += [*(["invoice", draw.choice("abc"), own] for own in amounts), ["payment", "", round(sum(amounts), 2)]]
    header = ["kind", "item", "amount"]
    model = torchgd.train(write(rows, header), "amount")
    assert model.report["train_rows"] == len(rows)
    named = [["Total", *row[1:]] if row[0] == "payment" else row for row in rows]
    assert kept(write(named, header), rows) == [True, True, True, False] * 6


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_last_record_named_total_gets_its_prediction(write):
    brands = [[brand, 40 + litres, litres] for litres in range(3) for brand in ("Total", "Shell", "Esso")]
    model = torchgd.train(write(brands, ["brand", "litres", "y"]), "y", alpha=0, holdout=0)
    assert model.report["train_rows"] == len(brands)
    new = [["Shell", 41.0], ["Esso", 40.5], ["Shell", 42.0], ["Esso", 41.5], ["Total", 40.3]]
    assert model.predict(write(new, ["brand", "litres"])) == pytest.approx([1, 0.5, 2, 1.5, 0.3], abs=1e-4)
