"""The features behind a checkpoint of version 1 or 2, which holds their weights but not their names.

Those versions learned the features without the held-out rows. The shards that they left in the cache name them. Failing
that, their split is made again. It must stay as it is here, and it relies on `Piles` dealing a table as they did.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchgd.matrix.arrays import Vector
from torchgd.tables.features.encoders import Feature, build_features
from torchgd.tables.features.learning import unscaled
from torchgd.tables.read.column import Rows
from torchgd.tables.read.table import Table
from torchgd.tables.shards.shard_file import read_index
from torchgd.tables.sniff.samples import scrambled
from torchgd.tables.train.examples import Examples
from torchgd.tables.train.options import Splitting

# Gives each of a file's parts with the rows to train on.
OldSplit: TypeAlias = Callable[[Iterable[Examples]], Iterator[tuple[Examples, Rows]]]


def cached_features(cache: Path) -> list[Feature]:
    """Those in a shard file of an earlier version, which ends with a single checksum. Otherwise there are none."""
    with suppress(OSError, ValueError, LookupError, TypeError), cache.open("rb") as file:
        index = read_index(file, end=file.seek(-4, os.SEEK_END))
        if "split_note" not in index:  # which came with version 3
            return build_features(index.get("model", index)["features"])
    return []


def old_splits(split: Splitting, sample: Examples) -> list[OldSplit]:
    """The ways in which the rows may have been split, the likeliest first. The sample is the first pile."""
    by_keys = partial(_by_keys, split, sample)
    if split.time:
        return [partial(by_keys, partial(_times, sample.table.find(split.time)))]
    if split.group:
        return [partial(by_keys, partial(_group_keys, sample.table.find(split.group), split.seed))]
    at_random = partial(_at_random, split, sample.class_count)
    if sample.table.matrix is not None:
        return [at_random]
    inputs = [name for name, role in sample.roles.items() if role.kind != "ignore"]
    copy_keys = partial(_copy_keys, inputs, split.seed)
    ways: list[OldSplit] = [at_random, partial(by_keys, copy_keys)]
    # Copies were held together if they were a fifth of the rows, and agreed in their target.
    has_copies = len(np.unique(copy_keys(sample.table))) <= 0.8 * len(sample.table)
    return ways[::-1] if has_copies else ways


def _at_random(split: Splitting, classes: int, parts: Iterable[Examples]) -> Iterator[tuple[Examples, Rows]]:
    """The same share of each class, counting the earlier parts."""
    seen = np.zeros(classes, np.int64)
    for number, part in enumerate(parts):
        order = np.random.default_rng([split.seed, number] if number else [split.seed]).permutation(len(part.rows))
        order = order[np.argsort(part.row_classes[order], kind="stable")]
        sizes = np.bincount(part.row_classes, minlength=classes)
        bounds = np.stack([seen, seen + sizes])
        due_before, due_after = np.minimum(np.rint(split.holdout * bounds).astype(int), np.maximum(bounds - 1, 0))
        seen += sizes
        places_in_class = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
        is_trained = places_in_class >= np.repeat(due_after - due_before, sizes)
        yield part, np.sort(part.rows[order[is_trained]])


def _by_keys(
    split: Splitting, sample: Examples, keys_of: Callable[[Table], Vector], parts: Iterable[Examples]
) -> Iterator[tuple[Examples, Rows]]:
    """The rows with the highest keys were held out."""
    keys, counts = np.unique(keys_of(sample.table)[sample.rows], return_counts=True)
    shares = counts.cumsum()[: max(1, len(keys) - 1)] / counts.sum()
    cut = keys[np.abs(shares - (1 - split.holdout)).argmin()]
    for part in parts:
        yield part, part.rows[keys_of(part.table)[part.rows] <= cut]


def _times(column: str, table: Table) -> Vector:
    return np.nan_to_num(unscaled(column, table.schema.roles[column]).read(table).values, nan=-np.inf)


def _group_keys(column: str, seed: int, table: Table) -> Vector:
    names, codes = table.levels(column)
    plain = pc.replace_substring_regex(pc.utf8_lower(names), r"[\s\pZ]+|^\+?0*|\.0*$", "")
    return _mixed(_checksums(plain) + np.uint64(seed << 32))[codes].astype(float)


def _copy_keys(columns: list[str], seed: int, table: Table) -> Vector:
    hashes = np.zeros(len(table), np.uint64)
    for names, codes in map(table.levels, columns):
        hashes = _mixed(hashes + _checksums(names)[codes])
    return _mixed(hashes + np.uint64(seed << 32)).astype(float)


def _checksums(texts: pa.Array) -> NDArray[np.uint64]:
    return np.fromiter(map(zlib.crc32, texts.cast(pa.binary()).to_pylist()), np.uint64, len(texts))


def _mixed(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """With as many bits as a float holds."""
    return scrambled(hashes) >> np.uint64(11)
