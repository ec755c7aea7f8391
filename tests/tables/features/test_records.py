"""A record alone gets the prediction, and the warnings, that it gets in its file."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest

import torchgd
from torchgd.tables.features.encoding import encode_record

RECORD = {"size": 3, "day": "2024-02-01", "town": "Zürich", "grade": 0.5, "member": True}
TOKYO = datetime.timezone(datetime.timedelta(hours=9))
QUICK = {
    "size": [None, np.nan, np.int64(30), np.float32(0.1), "30", "2.5", -2.5, True],
    "day": [
        *("2024-02-01 18:30:15.5", "2024-02-01T23:00Z", "2024-02-01T01:00+09:00", " 03/02/2024 6:30 pm", "Feb 2024"),
        *(None, datetime.date(1969, 2, 1), datetime.datetime(2024, 2, 1, 3, tzinfo=TOKYO)),
        *(pd.Timestamp("2024-02-01 09:00"), np.datetime64("2024-02-01T12:00:00.000000000")),
    ],
    "town": ["Paris", " ZÜRICH ", "Zu\u0308rich", "", "n/a", None, np.nan, 7],
    "grade": [float(np.float32(0.1)), np.float32(0.1), 0.1, 2, 2.0, "2.0", 9.5],
    "member": [False, np.True_, "TRUE"],
}
OTHERS = {"size": ["1.250", "?", "many", np.inf], "day": ["9999-12-31", "soon", "02/13/2024", pd.NaT], "town": [pd.NA]}


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(90 * 24, size=60), "h")
    columns = {
        "size": np.where(np.arange(60) % 9, random.normal(size=60), np.nan),
        "day": days.strftime("%d/%m/%Y %H:%M"),
        "town": random.choice(["Zürich", "Bern", None], 60),
        "grade": random.choice(np.array([0.1, 0.5, 2], np.float32), 60),
        "member": random.random(60) < 0.5,
    }
    return pd.DataFrame(columns | {"y": random.normal(size=60)})


@pytest.fixture(scope="module")
def model(frame):
    return torchgd.train(frame, "y", category="grade", alpha=0.01)


def answer(model, data):
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("ignore", ResourceWarning)  # the garbage collector's, about what other tests left
        return model.predict(data)[0], [str(warning.message) for warning in caught]


@pytest.mark.parametrize("column", RECORD)
def test_a_record_is_read_as_a_table_of_one_row_is(model, column):
    for cell in QUICK[column] + OTHERS.get(column, []):
        record = RECORD | {column: cell}
        value, notes = answer(model, {name: [own] for name, own in record.items()})
        assert answer(model, record) == (pytest.approx(value, rel=1e-9), notes), cell
    for cell in QUICK[column]:  # or else the two would be the same code
        assert encode_record(model.features, RECORD | {column: cell}, float), cell


@pytest.mark.filterwarnings("error")
def test_each_record_gets_the_prediction_of_its_line(model, frame, tmp_path):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    expected, records = model.predict(tmp_path / "rows.csv"), frame.to_dict("records")
    assert [model.predict(record)[0] for record in records] == pytest.approx(expected)
    assert model.predict(records) == pytest.approx(expected)
