"""The user's options for reading a file, and what is then decided about it: how it is written, and what it holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchgd.tables.messages import option
from torchgd.tables.read.dates import ORDERS
from torchgd.tables.read.numbers import MARKS, UnitRule

SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "point": ".", "comma": ","}
LABEL, TEXT, FILE = "label", "text", "file"  # the columns of a folder of texts. A LIBSVM file has the first
# For each kind of column that can be written in several ways, the option that names each way.
CONVENTIONS = {
    "number": {mark: option("decimal", name) for mark, name in MARKS.items()},
    "date": {order: option("dates", order) for order in ORDERS},
}

Format = Literal["delimited", "libsvm", "folder", "workbook", "arrow"]  # the last is Parquet, or data in memory


@dataclass(frozen=True)
class Reading:
    """How to read a file. What is None is found from the file.

    Attributes:
        encoding: of a text file without a byte-order mark.
        separator: between a CSV file's fields: a character, "tab" or "space".
        decimal: "." or ",", or "point" or "comma".
        header: whether a row names the columns.
        quotes: whether quotation marks enclose a CSV file's fields.
        sheet: a workbook's.
        names: columns that the caller will ask for. The row that holds them is the header.
        labels: None, unless one column is all that the caller needs. Then the file is split at a separator only if
            that brings out one of `names`, one of these classes or a column of numbers.
        dates: "dmy", "mdy" or "ymd", for dates such as 01/02/03.
        every_record: keep totals, and records whose cells are all empty, so that they get a prediction too.
        keep_totals: take every row for data, also one that is labelled as a total.
        float32: keep a LIBSVM file's values so, as suits classes. None does if its first rows have at most two labels.
    """

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    sheet: str | None = None
    names: Sequence[str] = ()
    labels: Sequence[str] | None = None
    dates: str | None = None
    every_record: bool = False
    keep_totals: bool = False
    float32: bool | None = False

    def __post_init__(self) -> None:
        for name in ("separator", "decimal"):
            value = getattr(self, name)
            object.__setattr__(self, name, SPELLED_OUT.get(value, value))
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\n\r\0'):
            raise ValueError(option("separator") + f" takes one ASCII character, tab or space, and not {mark!r}")
        if self.decimal not in (None, *MARKS):
            raise ValueError(option("decimal") + " takes point or comma")
        if self.dates not in (None, *ORDERS):
            raise ValueError(option("dates") + " takes dmy, mdy or ymd")

    def convention(self, kind: str) -> str | None:
        """The one that the user named for numbers or for dates."""
        return self.dates if kind == "date" else self.decimal


DEFAULTS = Reading()


class Role(NamedTuple):
    """What a column holds.

    Attributes:
        kind: "number", "category", "date", "text" or "ignore".
        reason: why it is taken for that, if that is not plain.
        unit, unit_rule: what may stand beside a number.
        convention: a number's decimal mark, or the order of a date's fields. None if no cell has depended on it.
        is_short: whether a text has so few words that runs of characters help.
    """

    kind: str
    reason: str = ""
    unit: str = ""
    unit_rule: UnitRule = "optional"
    convention: str | None = None
    is_short: bool = False


@dataclass(frozen=True)
class Schema:
    """All that is decided about a file. It is the same for each of its batches.

    Opening the file gives everything but the last two attributes, which `torchgd.tables.sniff` adds.

    Attributes:
        source: the file's name, for messages.
        has_header: whether the file named its columns. If not, they are "1", "2", ...
        separator: a CSV file's.
        index: the columns that hold a data frame's row labels.
        categorical: the columns that a typed file stores as categories.
        vectors: the length of each column of lists, which has become the columns "name[0]", "name[1]", ...
        roles: what each column in use holds.
        is_training: whether a model learns from the file. Values that only its held-out rows have are then no news.
    """

    source: str
    format: Format
    reading: Reading = DEFAULTS
    has_header: bool = True
    separator: str | None = None
    index: Collection[str] = ()
    categorical: Collection[str] = ()
    vectors: Mapping[str, int] = field(default_factory=dict)
    roles: Mapping[str, Role] = field(default_factory=dict)
    is_training: bool = False

    @property
    def is_typed(self) -> bool:
        """Whether the format tells numbers from text."""
        return self.format in ("workbook", "arrow")

    @property
    def place_word(self) -> str:
        return "row" if self.is_typed else "line"
