"""Cutting text in any script into terms, and counting them. Saved models depend on these rules: they never change."""

import unicodedata
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.readers.table import Levels

# Scripts that put no spaces between words, and Korean, which joins its endings on.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
BUCKETS = 2**22
LONGEST = 40  # characters of a word that count
# Unlike the standard library's, this \w takes in the vowel signs of Hindi and Thai.
_PIECES = regex.compile(rf"(?V1)([{UNSPACED}ー]+)|([\w--[{UNSPACED}]]+|[\p{{So}}\p{{Sc}}])")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _runs(units: Any, sizes: range) -> list[str]:
    return ["".join(units[start : start + size]) for size in sizes for start in range(len(units) - size + 1)]


def words(text: str) -> list[str]:
    """Words and symbols. In a script without spaces, single characters and pairs stand in for words.

    >>> words("Don't! हिन्दी 中文字 £5")
    ['don', 't', 'हिन्दी', '中', '文', '字', '中文', '文字', '£', '5']
    """
    terms: list[str] = []
    for unspaced, word in _PIECES.findall(_folded(text)):
        terms += _runs(regex.findall(r"\X", unspaced), range(1, 3)) if unspaced else [word[:LONGEST]]
    return terms


def characters(text: str) -> list[str]:
    """The runs of two to four characters in text without spaces, with a space at each end.

    >>> characters("Hi")
    [' h', 'hi', 'i ', ' hi', 'hi ', ' hi ']
    """
    return _runs(f" {_folded(text)} ", range(2, 5))


ANALYZERS: dict[str, Callable[[str], list[str]]] = {"words": words, "characters": characters}


class Counts(NamedTuple):
    """Sorted terms, and a CSR matrix of how often each row has each."""

    terms: pa.Array
    matrix: Any


def count_terms(cells: Levels, analyzer: str) -> Counts:
    """Arrow splits at spaces, so that Python analyses each distinct piece once and not each time it occurs."""
    split, analyze = pc.utf8_split_whitespace(cells.values), ANALYZERS[analyzer]
    pieces, pieces_in_cells = _occurrences(split)
    analysed = (analyze(piece) if piece else [] for piece in pieces.to_pylist())
    # Not CountVectorizer: each call leaves its vocabulary in a reference cycle, and those pile up over a file's parts.
    terms, terms_in_pieces = _occurrences(pa.array(analysed, pa.large_list(pa.large_string()), size=len(pieces)))
    order = pc.sort_indices(terms).to_numpy().astype(np.intp)
    return Counts(terms.take(order).cast(pa.string()), (pieces_in_cells @ terms_in_pieces[:, order])[cells.codes])


def _occurrences(lists: pa.Array) -> tuple[pa.Array, Any]:
    """The distinct items, and a CSR matrix with a row for each list and a 1 for each item in it."""
    items = lists.flatten().dictionary_encode()
    entries = np.ones(len(items), np.float32), items.indices.to_numpy(), lists.offsets.to_numpy()
    return items.dictionary, sparse.csr_matrix(entries, (len(lists), len(items.dictionary)))


def buckets_of(terms: pa.Array) -> NDArray[np.int32]:
    """Each term's hash.

    >>> buckets_of(pa.array(["spam", "猫"])).tolist()
    [1769277, 2011664]
    """
    hashes = np.fromiter(map(zlib.crc32, terms.cast(pa.binary()).to_pylist()), np.uint32, len(terms))
    return (hashes % BUCKETS).astype(np.int32)


def in_buckets(counts: Any, places: NDArray[np.int32], width: int) -> Any:
    """A CSR matrix with each term's count added to the column in `places`, or dropped where that is −1."""
    kept = places >= 0
    ends = np.append(0, np.cumsum(kept))
    return counts @ sparse.csr_matrix((np.ones(ends[-1], counts.dtype), places[kept], ends), (len(places), width))


def length_in_words(text: str) -> float:
    """Roughly: two characters of a script without spaces make a word."""
    return len(text.split()) + len(regex.findall(f"[{UNSPACED}]", text)) / 2
