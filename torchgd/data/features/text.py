"""Cutting text in any script into terms, and counting them. Saved models depend on these rules: they never change."""

import unicodedata
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.readers.column import Levels, as_mask

# Scripts that put no spaces between words, and Korean, which joins its endings on.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
BUCKETS = 2**22
RUN_SIZES = range(2, 5)  # characters
LONGEST = 40  # characters of a word that count
# Unlike the standard library's, this \w takes in the vowel signs of Hindi and Thai.
_PIECES = regex.compile(rf"(?V1)([{UNSPACED}ー]+)|([\w--[{UNSPACED}]]+|[\p{{So}}\p{{Sc}}])")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _runs(units: Sequence[str], sizes: range) -> list[str]:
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
    return _runs(f" {_folded(text)} ", RUN_SIZES)


def _ascii_words(pieces: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The `words` of many pieces of lower-case ASCII, and the piece that each is from."""
    lists = pc.ascii_split_whitespace(pc.replace_substring_regex(pieces, r"(\$)|\W", r" \1 "))
    filled = as_mask(pc.not_equal(terms := lists.flatten(), ""))
    return pc.list_parent_indices(lists).to_numpy()[filled], pc.utf8_slice_codeunits(terms.filter(filled), 0, LONGEST)


def _ascii_characters(pieces: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The same, for `characters`."""
    letters = np.frombuffer(f" {'  '.join(pieces.to_pylist())} ".encode(), np.uint8)
    piece_at = np.repeat(np.arange(len(pieces)), pc.binary_length(pieces).to_numpy() + 2)
    owners, terms = [], []
    for size in RUN_SIZES:
        starts = np.flatnonzero(piece_at[: 1 - size] == piece_at[size - 1 :])
        runs = pa.py_buffer(letters[starts[:, None] + np.arange(size)].ravel())
        terms.append(
            pa.LargeStringArray.from_buffers(len(starts), pa.py_buffer(np.arange(len(starts) + 1) * size), runs)
        )
        owners.append(piece_at[starts])
    return np.concatenate(owners), pa.concat_arrays(terms)


ANALYZERS = {"words": (words, _ascii_words), "characters": (characters, _ascii_characters)}


class Counts(NamedTuple):
    """How often each row has each term.

    Attributes:
        terms: sorted; or if they are hashed, an example for each of `buckets`, which are sorted.
        matrix: rows by terms, with sorted indices.
    """

    terms: pa.Array
    matrix: sparse.csr_matrix
    buckets: NDArray[np.int32]


def count_terms(cells: Levels, analyzer: str, hashed: bool = False) -> Counts:
    """Arrow splits the text at spaces, so that each distinct piece is analysed once and not each time it occurs."""
    split = pc.utf8_split_whitespace(cells.values)
    pieces = split.flatten().dictionary_encode()
    owners, terms = _terms_of(pieces.dictionary, analyzer)
    names, buckets = terms.dictionary, np.empty(0, np.int32)
    if hashed:  # the first of a bucket's terms to occur is likely its commonest
        buckets, examples, columns = np.unique(buckets_of(names), return_index=True, return_inverse=True)
    else:
        examples = pc.sort_indices(names).to_numpy()
        columns = np.argsort(examples)
    ones = np.ones(max(len(pieces), len(terms)), np.float32)
    pieces_in_cells = sparse.csr_matrix(
        (ones[: len(pieces)], pieces.indices.to_numpy(), split.offsets.to_numpy()), (len(split), len(pieces.dictionary))
    )
    terms_in_pieces = sparse.csc_matrix(
        (ones[: len(terms)], (owners, columns[terms.indices.to_numpy()])), (len(pieces.dictionary), len(examples))
    )
    # The product by columns, turned into rows, has sorted indices at less cost than sorting them.
    matrix = (pieces_in_cells[cells.codes].tocsc() @ terms_in_pieces).tocsr()
    return Counts(names.take(examples).cast(pa.string()), matrix, buckets)


def _terms_of(pieces: pa.Array, analyzer: str) -> tuple[NDArray[np.intp], pa.DictionaryArray]:
    """Every term of every piece, and the piece that each is from. ASCII pieces are cut all at once."""
    is_ascii, filled = as_mask(pc.string_is_ascii(pieces)), as_mask(pc.not_equal(pieces, ""))
    simple, other = np.flatnonzero(is_ascii & filled), np.flatnonzero(~is_ascii)
    analyze, analyze_ascii = ANALYZERS[analyzer]
    owners, terms = analyze_ascii(pc.ascii_lower(pieces.take(simple)))
    lists = pa.array(map(analyze, pieces.take(other).to_pylist()), pa.list_(pa.large_string()), size=len(other))
    owners = np.concatenate([simple[owners], other[pc.list_parent_indices(lists).to_numpy()]])
    return owners, pa.concat_arrays([terms, lists.flatten()]).dictionary_encode()


def buckets_of(terms: pa.Array) -> NDArray[np.int32]:
    """Each term's hash.

    >>> buckets_of(pa.array(["spam", "猫"])).tolist()
    [1769277, 2011664]
    """
    hashes = np.fromiter(map(zlib.crc32, terms.cast(pa.binary()).to_numpy(zero_copy_only=False)), np.uint32, len(terms))
    return (hashes % BUCKETS).astype(np.int32)


def length_in_words(text: str) -> float:
    """Roughly: two characters of a script without spaces make a word."""
    return len(text.split()) + (0 if text.isascii() else len(regex.findall(f"[{UNSPACED}]", text)) / 2)
