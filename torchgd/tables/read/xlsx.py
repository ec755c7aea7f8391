"""What calamine does not tell about a sheet of an .xlsx file: its extent before it is loaded, and its percentages."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from torchgd.tables.read.files import BLOCK_BYTES

BUILT_IN_PERCENTAGES = ("9", "10")  # the standard's numbers for the formats 0% and 0.00%
# The column and the row of a cell that has content, and not only a style.
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>/]*>\s*<[^/]')


def is_xlsx(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with _opened(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def extent(path: Path, sheet: str) -> tuple[int, int, int]:
    """The last row and the last column with content, from 1, and the number of cells that have some."""
    last_row = 0
    last_column = 0
    filled = 0
    with _opened(path) as archive, archive.open(_member(archive, sheet)) as file:
        rest = b""
        while block := file.read(BLOCK_BYTES):
            tags, end, rest = (rest + block).rpartition(b"row>")
            if cells := FILLED_CELL.findall(tags + end):
                columns, rows = map(set, zip(*cells, strict=True))
                last_row = max(last_row, *map(int, rows))
                last_column = max(last_column, *(_column_number(letters.decode()) for letters in columns))
                filled += len(cells)
    return last_row, last_column, filled


def percent_columns(path: Path, sheet: str, rows: range) -> set[int]:
    """The columns that show a number in these rows as a percentage. Both count from 0."""
    columns: set[int] = set()
    with _opened(path) as archive:
        styles = _percent_styles(archive)
        if not styles:
            return columns
        with archive.open(_member(archive, sheet)) as file:
            row = 0
            for _, element in ElementTree.iterparse(file):
                if element.tag.rpartition("}")[2] != "row":
                    continue
                row = int(element.get("r", row + 1))
                if row > rows.stop:
                    break
                column = 0
                for cell in element if row > rows.start else ():
                    column = _column_number(cell.get("r", "").rstrip("0123456789")) or column + 1
                    is_number = cell.get("t", "n") == "n" and cell.findtext("{*}v")
                    if is_number and int(cell.get("s", 0)) in styles:
                        columns.add(column - 1)
    return columns


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not a workbook: {error}") from error


def _member(archive: zipfile.ZipFile, sheet: str) -> str:
    """The name under which the archive holds a sheet."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    links = {own.get("name"): value for own in sheets for key, value in own.attrib.items() if key.endswith("}id")}
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {own.get("Id"): own.get("Target", "") for own in relations}[links[sheet]]
    return str(PurePosixPath("/xl", target.removeprefix("xl/"))).lstrip("/")


def _percent_styles(archive: zipfile.ZipFile) -> set[int]:
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = dict.fromkeys(BUILT_IN_PERCENTAGES, "%")
    codes |= {own.get("numFmtId", ""): own.get("formatCode", "") for own in styles.iterfind("{*}numFmts/*")}
    # A sign in quotation marks is only shown, and does not multiply by 100.
    percentages = {number for number, code in codes.items() if "%" in re.sub(r'"[^"]*"|\\.', "", code)}
    return {index for index, own in enumerate(styles.iterfind("{*}cellXfs/*")) if own.get("numFmtId") in percentages}


def _column_number(letters: str) -> int:
    """From 1.

    >>> _column_number("A"), _column_number("BZ")
    (1, 78)
    """
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number
