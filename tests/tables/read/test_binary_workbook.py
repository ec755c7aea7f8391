"""An .xlsb workbook. No library writes one, so its records are made here, as [MS-XLSB] describes them."""

import struct
import zipfile

import numpy as np
import pandas as pd

import torchgd

ROW, NUMBER, TEXT = 0, 5, 6
BEGIN_SHEET, END_SHEET, BEGIN_BOOK, END_BOOK = 129, 130, 131, 132
BEGIN_SHEETS, END_SHEETS, BEGIN_CELLS, END_CELLS, DIMENSIONS, SHEET = 143, 144, 145, 146, 148, 156


def variable_length(number):
    return bytes([number]) if number < 128 else bytes([128 + number % 128, number // 128])


def record(kind, content=b""):
    return variable_length(kind) + variable_length(len(content)) + content


def wide_text(text):
    return struct.pack("<I", len(text)) + text.encode("utf-16-le")


def sheet(rows):
    dimensions = record(DIMENSIONS, struct.pack("<4I", 0, len(rows) - 1, 0, len(rows[0]) - 1))
    records = [record(BEGIN_SHEET), dimensions, record(BEGIN_CELLS)]
    for number, row in enumerate(rows):
        records.append(record(ROW, struct.pack("<I13x", number)))
        for column, cell in enumerate(row):
            kind, value = (TEXT, wide_text(cell)) if isinstance(cell, str) else (NUMBER, struct.pack("<d", cell))
            records.append(record(kind, struct.pack("<I4x", column) + value))
    return b"".join([*records, record(END_CELLS), record(END_SHEET)])


def write_chart_and_rows(path, rows):
    parts = {"Chart": "chartsheets/sheet1.bin", "Rows": "worksheets/sheet1.bin"}
    sheets = [record(SHEET, struct.pack("<4xI", 1 + at) + 2 * wide_text(name)) for at, name in enumerate(parts)]
    book = [record(BEGIN_BOOK), record(BEGIN_SHEETS), *sheets, record(END_SHEETS), record(END_BOOK)]
    links = "".join(f'<Relationship Id="{name}" Target="{part}"/>' for name, part in parts.items())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.bin", b"".join(book))
        archive.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr("xl/" + parts["Chart"], record(BEGIN_SHEET) + record(END_SHEET))
        archive.writestr("xl/" + parts["Rows"], sheet(rows))


def test_one_that_begins_with_a_chart_gives_the_model_of_its_rows(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"area": random.normal(size=40), "town": random.choice(["Köln", "Bonn"], 40)})
    frame["price"] = 3 * frame.area + (frame.town == "Bonn") + random.normal(size=40)
    write_chart_and_rows(path := tmp_path / "houses.xlsb", [list(frame), *frame.to_numpy().tolist()])
    expected = torchgd.train(frame, "price").predict(frame)
    np.testing.assert_allclose(torchgd.train(path, "price").predict(path), expected)
