"""Dates and times, as days since 1970."""

import datetime
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.tables.read.numbers import as_floats

ORDERS = ("dmy", "mdy", "ymd")  # of the day, month and year in a date such as 01/02/03
DAY = 86_400  # seconds
EPOCH = datetime.date(1970, 1, 1)
# Databases write the first or the last year that they can hold for "unknown" or "never".
REAL_DAYS = (datetime.date(2, 1, 1) - EPOCH).days, (datetime.date(9999, 1, 1) - EPOCH).days
_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:size]: number for number, name in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
# Each pattern has three fields, in the order given or else in the column's. A month alone is its first day.
_FORMATS = [
    (re.compile(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?"), "ymd"),
    (re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})"), "dmy"),
    (re.compile(r"(\d\d)\.(\d\d)\.(\d\d)"), "dmy"),
    (re.compile(r"(\d\d?)(?:st|nd|rd|th|\.)?[ /-]?([a-z]{3,9})[ ,/-]*(\d{4}|\d\d)"), "dmy"),
    (re.compile(r"([a-z]{3,9})\.? (\d\d?)(?:st|nd|rd|th)?,? (\d{4})"), "mdy"),
    (re.compile(r"((?:19|20)\d\d)[-/](\d\d)()"), "ymd"),
    (re.compile(r"([a-z]{3,9})[ -]()(\d{4})"), "mdy"),
    (re.compile(r"(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d?)"), None),
]
_DATE_AND_TIME = (
    r"^(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.{5,22}?)"
    r"(?:,?[ T:](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?\pZ?(?P<half>(?i:[ap]m))?"
    r" ?[A-Z]{0,4}(?:(?P<zone_sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?(?: [A-Z]{3,4})?)?)?$"
)


def parse_dates(cells: pa.Array) -> tuple[dict[str, NDArray[np.float64]], NDArray[np.float64]]:
    """The cells' days in each of the `ORDERS`, with NaN for what is no date; and their times, in days from 0:00 UTC.

    >>> days, times = parse_dates(pa.array(["1970-01-03T08:00+02:00", "4 Jan 1970", "01/02/1970", "13/01/70"]))
    >>> days["dmy"].tolist(), days["mdy"].tolist(), times[:2].tolist()
    ([2.0, 3.0, 31.0, 12.0], [2.0, 3.0, 1.0, nan], [0.25, 0.0])
    """
    dates, *clock = pc.extract_regex(cells, _DATE_AND_TIME).flatten()
    dates = pc.utf8_lower(dates.fill_null("")).dictionary_encode()  # many times share a date
    days = np.array([_days(date) for date in dates.dictionary.to_pylist()]).reshape(-1, len(ORDERS))
    return dict(zip(ORDERS, days[dates.indices.to_numpy()].T, strict=True)), _time_of_day(*clock)


def stored_days(cells: pa.ChunkedArray, with_time: bool = True) -> NDArray[np.float64]:
    """Of Arrow's dates or timestamps."""
    if not with_time:
        cells = cells.cast(pa.date32())
    return as_floats(cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / (DAY * 1e6)


def _days(text: str) -> list[float]:
    for pattern, order in _FORMATS:
        if match := pattern.fullmatch(text):
            return [_day(dict(zip(order or tried, match.groups(), strict=True))) for tried in ORDERS]
    return [np.nan] * len(ORDERS)


def _day(fields: dict[str, str]) -> float:
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 2000 if year < 69 else 1900  # as POSIX has it
    with suppress(ValueError):
        if len(fields["y"]) > 1:
            return (datetime.date(year, int(MONTHS.get(fields["m"], fields["m"])), int(fields["d"] or 1)) - EPOCH).days
    return np.nan


def _time_of_day(
    hour: pa.Array, minute: pa.Array, second: pa.Array, half: pa.Array, sign: pa.Array, *zone: pa.Array
) -> NDArray[np.float64]:
    """As a fraction of a day, or NaN for what no clock shows. 24:00 and a leap second are times."""
    hours, minutes, seconds, zone_hours, zone_minutes = (
        as_floats(pc.ascii_lpad(field, 1, "0")) for field in (hour, minute, second, *zone)
    )
    am, pm, west = (as_floats(pc.starts_with(pc.ascii_lower(a), b)) for a, b in ((half, "a"), (half, "p"), (sign, "-")))
    on_clock = (hours < np.where(am > 0, 13, 24)) | ((hours == 24) & (minutes + seconds + am + pm == 0))
    on_clock &= (minutes < 60) & (seconds < 61) & (zone_hours < 24) & (zone_minutes < 60)
    hours = np.where(am + pm > 0, hours % 12 + 12 * pm, hours)
    offset = (1 - 2 * west) * (60 * zone_hours + zone_minutes)
    return np.where(on_clock, (3600 * hours + 60 * (minutes - offset) + seconds) / DAY, np.nan)
