"""What a column is taken for where its cells could mislead."""

import csv

import numpy as np
import pytest

import torchgd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def write(tmp_path):
    def write(**columns):
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / "rows.csv"

    return write


def kinds(model):
    return {column["name"]: column["kind"] for column in model.report["columns"]}


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows).round(2)


@pytest.mark.parametrize(("name", "kind"), [("day", "number"), ("Week_No", "number"), ("id", "ignore")])
def test_a_count_that_predicts_the_target_goes_by_its_name(write, name, kind):
    days = np.arange(1, 31)
    assert kinds(torchgd.train(write(**{name: days}, rain=days % 2, y=3 * days + 40 * (days % 2)), "y"))[name] == kind


@pytest.mark.parametrize("shape", [lambda dose: dose / 20, lambda dose: (dose - 50) ** 2 / 500], ids=["line", "bowl"])
def test_a_count_that_predicts_a_number_stops(write, shape):
    dose = np.random.default_rng(0).permutation(100) + 1
    path = write(dose=dose, x=noise(100), y=shape(dose) + noise(100, 1))
    with pytest.raises(ValueError, match=r"'dose' numbers the rows, and yet predicts 'y'.*number=.*ignore="):
        torchgd.train(path, "y")
    assert kinds(torchgd.train(path, "y", number="dose"))["dose"] == "number"
    assert kinds(torchgd.train(path, "y", time="dose"))["dose"] == "number"


def test_a_dozen_rows_can_show_that_a_count_predicts(write):
    dose = np.arange(1, 13)
    with pytest.raises(ValueError, match="'dose' numbers the rows"):
        torchgd.train(write(dose=dose, x=noise(12), y=dose + 2.5 * noise(12, 1)), "y")


@pytest.mark.parametrize("first", [1, 50_001])
def test_a_ticket_number_stops_only_if_the_file_is_sorted_by_class(write, first):
    tickets, y = first + np.arange(400), np.random.default_rng(0).choice(["a", "b"], 400)
    assert kinds(torchgd.train(write(ticket=tickets, x=noise(400), y=y), "y"))["ticket"] == "ignore"
    y[:300].sort()
    with pytest.raises(ValueError, match="'ticket' numbers the rows"):
        torchgd.train(write(ticket=tickets, x=noise(400), y=y), "y")


@pytest.mark.parametrize("order", ["rising", "falling", "two exports", "copied rows"])
def test_a_ticket_number_with_gaps_stops_too(write, order):
    random = np.random.default_rng(0)
    tickets, y = random.integers(1, 50, 400).cumsum(), random.choice(["a", "b"], 400)
    rows = np.arange(400)
    orders = {"falling": rows[::-1], "two exports": np.roll(rows, 150), "copied rows": np.r_[rows, rows[::4]]}
    rows = orders.get(order, rows)
    columns = {"ticket": tickets[rows], "x": noise(400)[rows]}
    assert kinds(torchgd.train(write(**columns, y=y[rows]), "y"))["ticket"] == "number"
    y[:300].sort()
    with pytest.raises(ValueError, match=r"'ticket' follows the order of the rows.*number=.*ignore="):
        torchgd.train(write(**columns, y=y[rows]), "y")
    assert kinds(torchgd.train(write(timestamp=tickets, x=noise(400), y=y), "y"))["timestamp"] == "number"


def test_a_ticket_number_stops_if_a_very_rare_class_comes_last():
    rows = np.arange(60_000)
    with pytest.raises(ValueError, match="'ticket' follows the order"):
        torchgd.train({"ticket": 3 * rows, "x": noise(len(rows)), "y": rows >= 59_980}, "y")


@pytest.mark.parametrize("strays", [["."] * 20, ["Would you come again (0-1)?"]], ids=["dots", "second header"])
@pytest.mark.parametrize(("values", "classes"), [([0, 1], ["0", "1"]), ([1, 2, 3, 4, 5], None)])
def test_a_stray_among_a_targets_numbers_is_missing(write, strays, values, classes):
    y = strays + values * 20
    path = write(x=noise(len(y)), y=y)
    model = torchgd.train(path, "y", test=path)
    assert model.target.classes == classes
    assert model.report["train_rows"] == model.report["test_rows"] == 20 * len(values)
    assert strays[0] in torchgd.train(path, "y", category="y").target.classes


def test_an_open_ended_number_is_still_a_class(write):
    y = [0, 1, 2] * 30 + ["3+"] * 3
    assert torchgd.train(write(x=noise(93), y=y), "y", model="svm").target.classes == ["0", "1", "2", "3+"]


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        (["AABB", "AaBb", "AAbb", "aabb"] * 10, 4),
        (["AABB"] * 38 + ["AaBb", "AAbb"], 3),
        (["New York", "NEW YORK", "new york", "New york"] * 10, 1),
        (["Spam", "spam"] * 19 + ["sPam", "Spam"], 1),
    ],
)
def test_mixed_case_shows_that_case_has_a_meaning(write, cells, count):
    assert torchgd.train(write(gene=cells, x=noise(40), y=noise(40, 1)), "y").features[0].width == count


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2015)], "category"),
        ([f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2013)], "category"),
        (["1", "2", "3", "1,3", "1,2", "2,3"] * 5 + ["1,2,3"], "category"),
        ([f"2024-{month:02}" for month in range(1, 13)] + ["unknown"], "date"),
        ([f"2024-{month:02}" for month in range(1, 13)] + ["9999-99"], "date"),
        ([f"{size}.5" for size in range(200)] + ["12.5.3"], "number"),
    ],
)
def test_cells_written_like_the_rest_rule_out_a_reading_that_cannot_take_them(write, values, kind):
    rows = 4 * len(values)
    assert kinds(torchgd.train(write(c=values * 4, x=noise(rows), y=noise(rows, 1)), "y"))["c"] == kind


def test_the_row_with_the_targets_name_is_the_header_though_it_has_numbers(write):
    years = {str(year): noise(12, year) for year in range(2017, 2021)}
    model = torchgd.train(path := write(region=["north", "south"] * 6, **years), "2020")
    assert (model.inputs, model.report["train_rows"]) == (["region", "2017", "2018", "2019"], 12)
    assert len(model.predict(path)) == 12
    model = torchgd.train(path := write(**years), "2020")
    assert (model.inputs, len(model.predict(path))) == (["2017", "2018", "2019"], 12)


@pytest.mark.parametrize("strong", ["number", "category"])
def test_a_count_stops_though_a_stronger_column_hides_its_effect(write, strong):
    dose, x = np.random.default_rng(0).permutation(300) + 1, noise(300).round(1)
    cells = x if strong == "number" else [f"shop{value:+}" for value in x + 0]
    y = 1000 * x + noise(300, 1)
    with pytest.raises(ValueError, match=r"'dose' numbers the rows, and yet predicts 'y'"):
        torchgd.train(write(dose=dose, x=cells, y=y + dose / 20), "y")
    for unrelated in (y, 1000 * x):
        assert kinds(torchgd.train(write(dose=dose, x=cells, y=unrelated), "y"))["dose"] == "ignore"


def test_a_count_stops_though_a_text_hides_its_effect(write):
    random = np.random.default_rng(0)
    dose, shop = random.permutation(300) + 1, random.integers(20, size=300)
    texts = [f"bought at shop{own} " + " ".join(f"word{n}" for n in random.integers(2000, size=8)) for own in shop]
    y = 1000 * noise(20)[shop] + noise(300, 1)
    with pytest.raises(ValueError, match=r"'dose' numbers the rows, and yet predicts 'y'"):
        torchgd.train(write(dose=dose, remark=texts, y=y + dose / 20), "y")
    assert kinds(torchgd.train(write(dose=dose, remark=texts, y=y), "y")) == {"dose": "ignore", "remark": "text"}


@pytest.mark.parametrize("strays", [["refused", "absent"], ["refused"] * 2])
@pytest.mark.parametrize(("values", "classes"), [([0, 1, 0, 1, 1], ["0", "1"]), ([1, 2, 3, 4, 5], None)])
def test_two_strays_in_a_short_target_are_missing(write, strays, values, classes):
    path = write(x=noise(27), y=strays + values * 5)
    model = torchgd.train(path, "y", test=path)
    assert (model.target.classes, model.report["train_rows"]) == (classes, 25)
