"""Compiled loops over every character or entry of a large LIBSVM file."""

from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

from torchgd.runtime.jit.loops import entry, inner

Bytes = NDArray[np.uint8]
_POWERS = np.array([float(f"1e{power}") for power in range(309)])
_NEWLINE, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _COLON, _E = b"\n #+-.0:e"
_Q, _I, _D = b"qid"
_ROOM = 10**17  # below which a whole number takes another digit
_inner = partial(inner, forceinline=True, fastmath=False)
_compiled = partial(entry, fastmath=False)


@_inner
def _at(text: Bytes, at: int) -> int:
    return numba.int64(text[np.uint64(at)])  # unsigned, which saves the test for an index below 0


@_inner
def _ends_word(char: int) -> bool:
    return char <= _HASH and (char in (_SPACE, _HASH) or 9 <= char <= 13)


@_inner
def _is_digit(char: int) -> bool:
    return bool(np.uint64(char - _ZERO) < np.uint64(10))


@_inner
def _is_sign(char: int) -> bool:
    return char in (_PLUS, _MINUS)


@_inner
def _digits(text: Bytes, at: int, number: int) -> tuple[int, int, int]:
    """Where the digits end, the number with them appended, and how many of them it had no room for."""
    start, before, dropped = at, number, 0
    while _is_digit(_at(text, at)):
        number, at = 10 * number + _at(text, at) - _ZERO, at + 1
    if at - start > 9 or before >= 10**9:  # which may have overflowed, and is too rare to look out for at each digit
        number = before
        for place in range(start, at):
            if number < _ROOM:
                number = 10 * number + _at(text, place) - _ZERO
            else:
                dropped += 1
    return at, number, dropped


@_inner
def _number(text: Bytes, at: int) -> tuple[int, float]:
    """Where a decimal number ends, and its value: exact up to 15 digits, and NaN if there is none."""
    sign = _at(text, at)
    start = at + _is_sign(sign)
    at, digits, power = _digits(text, start, 0)
    count = at - start
    if _at(text, at) == _POINT:
        start = at + 1
        at, digits, dropped = _digits(text, start, digits)
        count, power = count + at - start, power + dropped - (at - start)
    if count and _at(text, at) | 32 == _E:
        way = _at(text, at + 1)
        start = at + 1 + _is_sign(way)
        at, exponent, _ = _digits(text, start, 0)
        count, power = at - start, power + (-exponent if way == _MINUS else exponent)
    size = _POWERS[min(abs(power), 308)]
    value = digits * size if power >= 0 else digits / size if power >= -308 else 0.0
    return at, np.nan if not count else -value if sign == _MINUS else value


@_compiled
def scan_libsvm(
    text: Bytes,
    highest: int,
    largest: float,
    values: NDArray[np.float64],
    indices: NDArray[np.int32],
    labels: Bytes,
    rows: NDArray[np.int64],
) -> tuple[int, int]:
    """Parse lines of LIBSVM text, of which the last is ended too.

    Args:
        highest, largest: the limits on an index and on a value's size.
        rows: gets, after a first row of zeros, each row's line and where its entries and its label's bytes end.

    Returns:
        The number of rows, and −1 or where the first faulty pair begins.
    """
    at = count = line = entries = letters = 0
    while at < len(text):
        line, words, pairs = line + 1, 0, 0
        while _at(text, at) != _NEWLINE:
            char = _at(text, at)
            if char == _HASH:
                while _at(text, at) != _NEWLINE:
                    at += 1
                break
            if _ends_word(char):
                at += 1
                continue
            start, words = at, words + 1
            if not pairs:
                colon = -1
                while not _ends_word(_at(text, at)):
                    colon, at = at if _at(text, at) == _COLON else colon, at + 1
                if words == 1 and colon < 0:
                    for place in range(start, at):
                        labels[letters], letters = text[place], letters + 1
                    continue
                if colon == start + 3 and char == _Q and _at(text, start + 1) == _I and _at(text, start + 2) == _D:
                    continue
            at, index, _ = _digits(text, start, 0)
            if at == start or _at(text, at) != _COLON or index > highest:
                return count, start
            at, value = _number(text, at + 1)
            if not (abs(value) <= largest and _ends_word(_at(text, at))):
                return count, start
            values[np.uint64(entries)], indices[np.uint64(entries)] = value, index
            entries, pairs = entries + 1, pairs + 1
            at += _at(text, at) == _SPACE
        at += 1
        if words:
            count += 1
            rows[count, 0], rows[count, 1], rows[count, 2] = line, entries, letters
    return count, -1
