"""Cutting text in any script into terms, and counting them. Saved models depend on these rules: they never change."""

import unicodedata
import zlib
from itertools import pairwise
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from scipy import sparse

from torchgd.runtime.parallel import side_by_side, thread_count
from torchgd.tables.read.cells import as_mask
from torchgd.tables.read.column import Rows
from torchgd.tables.read.spelling import plain_punctuation

# Scripts that put no spaces between words, and Korean, which joins its endings on.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
BUCKETS = 2**22
THREAD_BYTES = 2**22  # of text, the least that is worth a thread
LONGEST = 40  # characters of a word that count
RUN_SIZES = range(2, 5)  # characters
_PUNCTUATION_AS_SPACES = regex.sub(rb"[^\w$\n\x80-\xff]", b" ", bytes(range(256)))
# Unlike the standard library's, this \w takes in the vowel signs of Hindi and Thai.
_WORDS = regex.compile(rf"(?V1)([{UNSPACED}ー]+)|([\w--[{UNSPACED}]]+|[\p{{So}}\p{{Sc}}])")


def words(lines: str) -> tuple[pa.Array, Rows]:
    """Words and symbols, and the line of each. In a script without spaces, characters and pairs stand in for words.

    >>> terms, line = words("don't!\\nहिन्दी\\n中文字£")
    >>> terms.to_pylist(), line.tolist()
    (['don', 't', 'हिन्दी', '中', '文', '字', '中文', '文字', '£'], [0, 0, 1, 2, 2, 2, 2, 2, 2])
    """
    # Arrow cuts at ASCII punctuation, which finishes most words. Only what has other characters needs the pattern.
    spaced = pa.array([lines.encode().translate(_PUNCTUATION_AS_SPACES).replace(b"$", b" $ ")], pa.large_string())
    by_line = pc.ascii_split_whitespace(pc.split_pattern(spaced, "\n").flatten())
    chunks = by_line.flatten()
    line = pc.list_parent_indices(by_line).to_numpy()
    is_ascii = as_mask(pc.string_is_ascii(chunks))
    is_word = is_ascii & as_mask(pc.not_equal(chunks, ""))
    others = pa.array([_words_in(chunk) for chunk in chunks.filter(~is_ascii).to_pylist()], pa.list_(chunks.type))
    terms = pc.utf8_slice_codeunits(pa.concat_arrays([chunks.filter(is_word), others.flatten()]), 0, LONGEST)
    return terms, np.append(line[is_word], line[~is_ascii][pc.list_parent_indices(others).to_numpy()])


def _words_in(text: str) -> list[str]:
    terms = []
    for unspaced, word in _WORDS.findall(text):
        singles = regex.findall(r"\X", unspaced) if unspaced else [word]
        terms += [*singles, *map("".join, pairwise(singles))]
    return terms


def characters(lines: str) -> tuple[pa.Array, Rows]:
    """The runs of two to four characters in each line, with a space at each of its ends; and the line of each.

    >>> sorted(characters("hé")[0].to_pylist())
    [' h', ' hé', ' hé ', 'hé', 'hé ', 'é ']
    """
    text = f" {lines} ".replace("\n", " \n ").encode() if lines else b""
    codes = np.frombuffer(text + b" ", np.uint8)
    bounds = np.flatnonzero(codes & 0xC0 != 0x80)  # of the characters: UTF-8's other bytes begin with the bits 10
    line_at = np.append(0, np.cumsum(codes[bounds[:-1]] == ord("\n")))
    terms = []
    line_of = []
    for size in RUN_SIZES:
        for first in range(min(size, len(bounds))):  # runs that do not overlap are an Arrow array as they lie
            offsets = bounds[first::size].copy()
            line = line_at[first::size]
            runs = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
            terms.append(runs.filter(within := line[:-1] == line[1:]))
            line_of.append(line[1:][within])
    return pa.concat_arrays(terms), np.concatenate(line_of)


ANALYZERS = {"words": words, "characters": characters}


class Pieces(NamedTuple):
    """A column's distinct pieces between spaces, and a matrix of how often each row has each."""

    pieces: pa.Array
    matrix: sparse.csc_matrix

    @classmethod
    def of(cls, text: pa.ChunkedArray) -> Self:
        text = text.cast(pa.large_string()).fill_null("").combine_chunks()
        step = ceil(len(text) / max(1, min(thread_count(), text.nbytes // THREAD_BYTES)))
        sizes = np.zeros(len(text) + 1, np.int64)
        blocks = dict.fromkeys(range(0, len(text), step))

        def split(start: int, _: object) -> None:
            lists = pc.utf8_split_whitespace(text[start : start + step])
            sizes[start + 1 : start + step + 1] = np.diff(lists.offsets)
            blocks[start] = lists.flatten().dictionary_encode()

        side_by_side(split, list(blocks), text.nbytes)
        pieces = pa.chunked_array(list(blocks.values())).combine_chunks()  # which gives them one dictionary
        entries = np.ones(len(pieces), np.float32), pieces.indices.to_numpy(), sizes.cumsum()
        return cls(pieces.dictionary, sparse.csr_matrix(entries, (len(text), len(pieces.dictionary))).tocsc())


class Counts:
    """How often each row has each term. Each distinct piece is analysed once, and not each time that it occurs.

    Attributes:
        terms: sorted; or if they are hashed, an example for each of `buckets`, which are sorted.
        matrix: rows by terms, stored by columns.
    """

    def __init__(self, pieces: Pieces, analyzer: str, hashed: bool = False, folds_punctuation: bool = True) -> None:
        filled = np.flatnonzero(as_mask(pc.not_equal(pieces.pieces, "")))
        lines = "\n".join(pieces.pieces.take(filled).to_pylist())
        lines = plain_punctuation(lines) if folds_punctuation else lines
        found, line = ANALYZERS[analyzer](unicodedata.normalize("NFKC", lines).casefold())
        found = found.dictionary_encode()
        if hashed:  # the first of a bucket's terms to occur is likely its commonest
            hashes = buckets_of(found.dictionary)
            self.buckets, examples, columns = np.unique(hashes, return_index=True, return_inverse=True)
        else:
            examples = pc.sort_indices(found.dictionary).to_numpy()
            columns = np.argsort(examples)
        self.terms = found.dictionary.take(examples)
        terms_in_pieces = sparse.coo_matrix(
            (np.ones(len(found), np.float32), (filled[line], columns.astype(np.int32).take(found.indices.to_numpy()))),
            (len(pieces.pieces), len(examples)),
        )
        terms_in_pieces.has_canonical_format = True  # to skip a sort: the product adds up repeated entries itself
        self.matrix = pieces.matrix @ terms_in_pieces.tocsc()

    def rows_with_each(self, rows: Rows) -> NDArray[np.int64]:
        """How many of these rows have each term."""
        counts = self.matrix
        chosen = np.zeros(self.matrix.shape[0], np.uint8)
        chosen[rows] = 1
        return np.add.reduceat(chosen.take(counts.indices), counts.indptr[:-1], dtype=np.int64)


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
