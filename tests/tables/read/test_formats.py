"""A made-up table gives the same features however it is saved, and a row alone the same as in its file."""

import csv
import datetime
import os
import random

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from scipy import sparse

from torchgd.data import Reading, read_table
from torchgd.tables.read.frames import table_of
from torchgd.tables.train.examples import Examples

ROWS = 40
WORDS = ["good", "don't", 'a "great"', "stay,", "naïve;", "猫", "slow", "£5", "two\nlines"]
NUMBER_FORMATS = {  # each with the separators that go with it
    "plain": (lambda value: f"{value}", ",;\t|"),
    "grouped": (lambda value: f"{value:,}", ",\t"),
    "decimal commas": (lambda value: f"{value}".replace(".", ","), ";\t"),
    "grouped, with decimal commas": (lambda value: f"{value:,}".translate(str.maketrans(",.", ".,")), ";\t"),
    "spaces": (lambda value: f"{value:,}".translate(str.maketrans(",.", "\u00a0,")), ";"),
}
DAY_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y"]
TIME_FORMATS = [" %H:%M", " %H:%M:%S", " %I:%M %p", " %H:%M:%S UTC"]


def made_up(draw):
    def column(make, gaps=0.1):
        return [None if row > 2 and draw.random() < gaps else make() for row in range(ROWS)]

    start = datetime.datetime(2023, 1, 1)
    return {
        "price": column(lambda: round(draw.uniform(-50, 5000), 2)),
        "ratio": column(lambda: draw.randrange(100, 999) / 100),
        "count": column(lambda: draw.randrange(900, 90_000)),
        "town": column(lambda: draw.choice(["Zürich", "New York", "Rome, GA"])),
        "zip": column(lambda: draw.choice(["01234", "00501", "10115"]), gaps=0),
        "member": column(lambda: draw.random() < 0.5),
        "day": column(lambda: start.date() + datetime.timedelta(draw.randrange(700))),
        "seen": column(lambda: start + datetime.timedelta(minutes=draw.randrange(10**6))),
        "note": column(lambda: " ".join(draw.choices(WORDS, k=5))),
        "y": column(lambda: draw.choice([0, 1]), gaps=0),
    }


def savers(draw):
    """For each way of saving, a function of the columns and a path without a suffix, which gives the file."""

    def by_hand(number, separators):
        separator, quoting = draw.choice(separators), draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        day, time, gap = draw.choice(DAY_FORMATS), draw.choice(TIME_FORMATS), draw.choice(["", "NA", "null"])
        encoding, newline = draw.choice(["utf-8", "utf-8-sig", "utf-16"]), draw.choice(["\n", "\r\n"])
        formats = {
            int: number,
            float: number,
            datetime.date: lambda value: value.strftime(day),
            datetime.datetime: lambda value: value.strftime(day + time),
        }

        def save(columns, path):
            shown = [
                [gap * (name != "note") if cell is None else formats.get(type(cell), str)(cell) for cell in cells]
                for name, cells in columns.items()
            ]
            with path.open("w", encoding=encoding, newline="") as file:
                writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=newline)
                writer.writerows([columns, *zip(*shown, strict=True)])

        return save

    def by_openpyxl(columns, path):
        book = openpyxl.Workbook()
        for row in [list(columns), *zip(*columns.values(), strict=True)]:
            book.active.append(row)
        book.save(path)

    return {f"{name}.csv": by_hand(*style) for name, style in NUMBER_FORMATS.items()} | {
        "pandas.csv.gz": lambda columns, path: pd.DataFrame(columns).to_csv(path),
        "pandas.csv": lambda columns, path: pd.DataFrame(columns).to_csv(path, sep=";", decimal=",", index=False),
        "pandas.parquet": lambda columns, path: pd.DataFrame(columns).to_parquet(path),
        "pandas.xlsx": lambda columns, path: pd.DataFrame(columns).to_excel(path),
        "openpyxl.xlsx": by_openpyxl,
        "arrow.csv": lambda columns, path: pyarrow.csv.write_csv(pa.table(columns), path),
        "arrow.parquet": lambda columns, path: pyarrow.parquet.write_table(pa.table(columns), path),
    }


def learned(table):
    examples = Examples.of(table, "y")
    model, X = examples.prepare(examples.rows)
    assert model.target.labels.tolist() == [0, 1]
    return model, dense(X)


def dense(X):
    return X.toarray() if sparse.issparse(X) else X


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHGD_SEEDS", 2))))
def test_every_way_of_saving_gives_the_same_features(tmp_path, seed):
    draw = random.Random(seed)
    columns = made_up(draw)
    typed_model, expected = learned(table_of(columns))
    assert {feature.kind for feature in typed_model.features} == {"number", "category", "date", "text"}
    for name, save in savers(draw).items():
        save(columns, path := tmp_path / name)
        model, X = learned(read_table(path, Reading(names=["y"])))
        np.testing.assert_allclose(X, expected, atol=1e-6, err_msg=name)
        np.testing.assert_allclose(dense(typed_model.matrix(typed_model.read(path))), expected, atol=1e-6, err_msg=name)

        row = draw.randrange(ROWS)
        save({column: cells[row : row + 1] for column, cells in columns.items()}, path)
        for alone in (model.read(path), table_of({column: cells[row] for column, cells in columns.items()})):
            np.testing.assert_allclose(
                dense(model.matrix(next(model.read_parts([alone]))))[0], expected[row], atol=1e-6, err_msg=name
            )
