"""Cutting text in any script into terms, and counting them. Saved models depend on these rules: they never change."""

import unicodedata
import zlib
from typing import NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.readers.column import Rows, as_mask

# Scripts that put no spaces between words, and Korean, which joins its endings on.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
Units = TypeVar("Units", str, list[str])
BUCKETS = 2**22
RUN_SIZES = range(2, 5)  # characters
LONGEST = 40  # characters of a word that count
# Unlike the standard library's, this \w takes in the vowel signs of Hindi and Thai.
_PIECES = regex.compile(rf"(?V1)([{UNSPACED}ー]+)|([\w--[{UNSPACED}]]+|[\p{{So}}\p{{Sc}}])")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _runs(units: Units, sizes: range) -> list[Units]:
    return [units[start : start + size] for size in sizes for start in range(len(units) - size + 1)]


def words(text: str) -> list[str]:
    """Words and symbols. In a script without spaces, single characters and pairs stand in for words.

    >>> words("Don't! हिन्दी 中文字 £5")
    ['don', 't', 'हिन्दी', '中', '文', '字', '中文', '文字', '£', '5']
    """
    terms: list[str] = []
    for unspaced, word in _PIECES.findall(_folded(text)):
        terms += map("".join, _runs(regex.findall(r"\X", unspaced), range(1, 3))) if unspaced else [word[:LONGEST]]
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
        runs = pa.py_buffer(np.stack([letters[at:].take(starts) for at in range(size)], axis=1))
        terms.append(
            pa.LargeStringArray.from_buffers(len(starts), pa.py_buffer(np.arange(len(starts) + 1) * size), runs)
        )
        owners.append(piece_at[starts])
    return np.concatenate(owners), pa.concat_arrays(terms)


ANALYZERS = {"words": (words, _ascii_words), "characters": (characters, _ascii_characters)}


class Pieces(NamedTuple):
    """A column's distinct pieces between spaces, and a matrix of how often each row has each."""

    pieces: pa.Array
    matrix: sparse.csc_matrix

    @classmethod
    def of(cls, text: pa.ChunkedArray) -> Self:
        split = pc.utf8_split_whitespace(text.cast(pa.large_string()).fill_null("")).combine_chunks()
        pieces = split.flatten().dictionary_encode()
        entries = np.ones(len(pieces), np.float32), pieces.indices.to_numpy(), split.offsets.to_numpy()
        return cls(pieces.dictionary, sparse.csr_matrix(entries, (len(split), len(pieces.dictionary))).tocsc())


class Counts:
    """How often each row has each term. Each distinct piece is analysed once, and not each time that it occurs.

    Attributes:
        terms: sorted; or if they are hashed, an example for each of `buckets`, which are sorted.
        matrix: rows by terms, stored by columns.
    """

    def __init__(self, pieces: Pieces, analyzer: str, hashed: bool = False) -> None:
        owners, found = _terms_of(pieces.pieces, analyzer)
        if hashed:  # the first of a bucket's terms to occur is likely its commonest
            hashes = buckets_of(found.dictionary)
            self.buckets, examples, columns = np.unique(hashes, return_index=True, return_inverse=True)
        else:
            examples = pc.sort_indices(found.dictionary).to_numpy()
            columns = np.argsort(examples)
        self.terms = found.dictionary.take(examples)
        places = owners, columns.astype(np.int32).take(found.indices.to_numpy())
        terms_in_pieces = sparse.csc_matrix((np.ones(len(found), np.float32), places), (len(pieces[0]), len(examples)))
        self.matrix = pieces.matrix @ terms_in_pieces

    def rows_with_each(self, rows: Rows) -> NDArray[np.int64]:
        """How many of these rows have each term."""
        counts, chosen = self.matrix, np.zeros(self.matrix.shape[0], np.uint8)
        chosen[rows] = 1
        return np.add.reduceat(chosen.take(counts.indices), counts.indptr[:-1], dtype=np.int64)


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
