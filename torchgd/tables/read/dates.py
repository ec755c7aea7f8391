"""Dates and times, as days since 1970."""

import datetime
import math
import re
from contextlib import suppress
from functools import lru_cache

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
# Arrow matches this against a column, and Python against a single cell.
_DATE_AND_TIME = re.compile(
    r"^(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.{5,22}?)"
    r"(?:,?[ T:](?P<clock>\d\d?:\d\d)(?::(?P<second>(?:[0-5]\d|60)(?:\.\d+)?))?"
    "[ \u00a0\u2009\u202f]?"
    r"(?P<half>(?i:[ap]m))? ?[A-Z]{0,4}(?:(?P<zone>[+-]\d\d?:?(?:\d\d)?)(?: [A-Z]{3,4})?)?)?$",
    re.ASCII,
)


def parse_dates(cells: pa.Array) -> tuple[dict[str, NDArray[np.float64]], NDArray[np.float64]]:
    """The cells' days in each of the `ORDERS`, with NaN for what is no date; and their times, in days from 0:00 UTC.

    >>> days, times = parse_dates(pa.array(["1970-01-03T08:00+02:00", "4 Jan 1970", "01/02/1970", "13/01/70"]))
    >>> days["dmy"].tolist(), days["mdy"].tolist(), times[:2].tolist()
    ([2.0, 3.0, 31.0, 12.0], [2.0, 3.0, 1.0, nan], [0.25, 0.0])
    """
    fields = pc.extract_regex(cells, _DATE_AND_TIME.pattern).flatten()
    date, clock, second, half, zone = (field.cast(pa.string()).fill_null("") for field in fields)
    # Many cells share a date, and many a minute, so each distinct one is worked out once.
    dates = date.dictionary_encode()
    days = np.array(list(map(_days, dates.dictionary.to_pylist()))).reshape(-1, len(ORDERS))
    clocks = pc.binary_join_element_wise(clock, half, zone, "|").dictionary_encode()
    minutes = np.array([_minutes(*own.split("|")) for own in clocks.dictionary.to_pylist()])
    seconds = 60 * minutes[clocks.indices.to_numpy()] + as_floats(pc.ascii_lpad(second, 1, "0"))
    return dict(zip(ORDERS, days[dates.indices.to_numpy()].T, strict=True)), seconds / DAY


def parse_date(cell: str, order: str | None) -> float:
    """One cell's days with its time. NaN if it is no date in that order, or without an order if that matters.

    >>> parse_date("2 Jan 1970 6:00 pm", None), parse_date("01/02/1970", "mdy"), parse_date("01/02/1970", None)
    (1.75, 1.0, nan)
    """
    match = _DATE_AND_TIME.match(cell)
    if not match:
        return np.nan
    date, clock, second, half, zone = match.groups("")
    days = _days(date)
    if order is None and not days[0] == days[1] == days[2]:
        return np.nan
    return days[ORDERS.index(order or "dmy")] + (60 * _minutes(clock, half, zone) + float(second or 0)) / DAY


def may_be_date(cell: str) -> bool:
    return any(not math.isnan(parse_date(cell, order)) for order in ORDERS)


def stored_day(cell: datetime.date) -> float:
    """Of Python's date or time. One without a zone is in UTC."""
    days = cell.toordinal() - EPOCH.toordinal()
    if not isinstance(cell, datetime.datetime):
        return days
    seconds = 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
    if offset := cell.utcoffset():
        seconds -= offset.total_seconds()
    return days + seconds / DAY


def stored_days(cells: pa.ChunkedArray, with_time: bool = True) -> NDArray[np.float64]:
    """Of Arrow's dates or timestamps."""
    if not with_time:
        cells = cells.cast(pa.date32())
    return as_floats(cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / (DAY * 1e6)


@lru_cache(maxsize=2**12)
def _days(date: str) -> tuple[float, ...]:
    """In each of the `ORDERS`."""
    for pattern, order in _FORMATS:
        if match := pattern.fullmatch(date.lower()):
            if order:
                return (_day(dict(zip(order, match.groups(), strict=True))),) * len(ORDERS)
            return tuple(_day(dict(zip(tried, match.groups(), strict=True))) for tried in ORDERS)
    return (np.nan,) * len(ORDERS)


def _day(fields: dict[str, str]) -> float:
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 2000 if year < 69 else 1900  # as POSIX has it
    with suppress(ValueError):
        if len(fields["y"]) > 1:
            return (datetime.date(year, int(MONTHS.get(fields["m"], fields["m"])), int(fields["d"] or 1)) - EPOCH).days
    return np.nan


def _minutes(clock: str, half: str, zone: str) -> float:
    """Since 0:00 UTC, or NaN for what no clock shows. 24:00 is a time.

    >>> _minutes("12:30", "am", ""), _minutes("9:00", "", "+0530"), _minutes("25:61", "", "")
    (30, 210, nan)
    """
    if not clock:
        return 0
    hour, minute = int(clock[:-3]), int(clock[-2:])
    last_hour = {"am": 12, "pm": 23}.get(half.lower(), 23 if minute else 24)
    if hour > last_hour or minute > 59:
        return np.nan
    if half:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    offset = 0
    if zone:
        digits = zone[1:].replace(":", "")
        zone_hour, zone_minute = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
        if zone_hour > 23 or zone_minute > 59:
            return np.nan
        offset = 60 * zone_hour + zone_minute
    return 60 * hour + minute + (offset if zone.startswith("-") else -offset)
