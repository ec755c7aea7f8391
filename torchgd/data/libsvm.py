"""LIBSVM files: a label and then index:value pairs on each line. scikit-learn parses them."""

import io
import re
from bisect import bisect_left
from typing import Any

import numpy as np
import pyarrow as pa

from torchgd.data.files import first_lines
from torchgd.data.table import SAMPLE_ROWS, Table

LABEL = "label"
MAX_INDEX = 100_000_000
_LINE = re.compile(r"\s*(?:[^\s:;]+\s+)?(?:qid:\d+\s+)?\d+:[^\s:;]+(?:\s+[^\s:]+:\S+)*\s*")


def is_libsvm(text: bytearray) -> bool:
    """Whether most of the first lines have index:value pairs, not counting lines that may be a label alone."""
    lines = [line.partition("#")[0] for line in first_lines(text, SAMPLE_ROWS)]
    matches = [bool(_LINE.fullmatch(line)) for line in lines if not re.fullmatch(r"\s*[\d.eE+-]*\s*", line)]
    # A table's "12:30,5" looks like a pair with a decimal comma, but has no space.
    spaced = any(len(line.split()) > 1 for line in lines) or not any("," in line for line in lines)
    return spaced and 2 * sum(matches) > len(matches)


def read_libsvm(source: str, text: bytearray) -> Table:
    """A table with the one column "label", empty on lines that have none, and the features as its `matrix`."""
    labels, pairs, numbers = [], [], []
    for number, line in enumerate(bytes(text).split(b"\n"), 1):
        if words := line.partition(b"#")[0].split(maxsplit=1):
            # The labels stay text, as in any other table, so the parser gets a stand-in.
            labels.append("" if b":" in words[0] else words.pop(0).decode())
            pairs.append(b" ".join([b"0", *words]))
            numbers.append(number)
    matrix = _parse(pairs)
    if isinstance(matrix, str):
        row, pair, fault = _first_fault(pairs)
        raise ValueError(f"{source}, line {numbers[row]}, at {pair!r}: {fault}")
    table = Table(source, {LABEL: pa.chunked_array([labels], pa.string())}, np.array(numbers), matrix=matrix)
    for row, label in enumerate(labels):
        if "," in label:
            raise ValueError(f"{table.where(row)}: {table.cell(row, LABEL)} is several labels, and a row can have one")
    return table


def _parse(lines: list[bytes]) -> Any:
    """The matrix, or what is wrong with the lines."""
    from sklearn.datasets import load_svmlight_file  # slow to import, and only these files need it

    too_wide = f"the limit for a feature index is {MAX_INDEX:,}. Number the features from 1, without gaps"
    try:
        matrix, _ = load_svmlight_file(io.BytesIO(b"\n".join(lines)), zero_based=True)
    except OverflowError:
        return too_wide
    except ValueError as error:
        return f"expected index:value pairs with rising indices ({error})"
    if not (np.abs(matrix.data) <= np.finfo(np.float32).max).all():
        return "a value must be a finite number below 3.4e38"
    return too_wide if matrix.shape[1] > MAX_INDEX + 1 else matrix


def _first_fault(lines: list[bytes]) -> tuple[int, str, str]:
    """The row, the pair and what is wrong with it. The parser names no place, so this halves the search."""

    def fails(part: list[bytes]) -> bool:
        return isinstance(_parse(part), str)

    start, stop = 0, len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if fails(lines[start:middle]) else (middle, stop)
    words = lines[start].split()
    last = bisect_left(range(len(words)), True, key=lambda last: fails([b" ".join(words[: last + 1])]))
    return start, words[last][:40].decode(errors="replace"), _parse([b" ".join(words[: last + 1])])
