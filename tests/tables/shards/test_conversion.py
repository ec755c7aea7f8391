"""A file's shards are the same on any number of threads, and damage to any part of them is found."""

import numpy as np
import pytest

from torchgd.runtime import limits, parallel
from torchgd.tables.notes import Notes
from torchgd.tables.read import files
from torchgd.tables.read.schema import Reading
from torchgd.tables.shards import cache, disk_shuffle, shard_file
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import Splitting

ROWS = 2000


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 2000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 500)
    monkeypatch.setattr(disk_shuffle, "PILE_BYTES", 20_000)
    monkeypatch.setattr(shard_file, "PIECE_BYTES", 5000)
    path = tmp_path / "rows.svm"
    path.write_text("".join(f"{row % 2} 1:{row + 1} {2 + row % 50}:0.5\n" for row in range(ROWS)))

    def convert(name):
        recipe = Recipe(None, Reading(), Splitting(), {}, "auto")
        return cache.open_cache(path, recipe, tmp_path / name, lambda status: None, Notes(False))

    return convert


def test_any_number_of_threads_gives_the_same_shards_with_every_row(convert, monkeypatch):
    fingerprints = set()
    for threads in (1, 3):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        file, index = convert(f"{threads}.shards")
        with file:
            shards = list(shard_file.ShardSource(file, index).everything())
        fingerprints.add(index["fingerprint"])
        rows = np.concatenate([X.toarray()[:, 0] - 1 for X, _ in shards])
        assert len(shards) > 3
        assert sorted(rows) == list(range(ROWS))
        assert (np.concatenate([y for _, y in shards]) == rows % 2).all()
    assert len(fingerprints) == 1


def test_a_changed_byte_in_any_piece_or_checksum_is_found_and_so_is_a_lost_end(convert, tmp_path):
    file, _ = convert("rows.shards")
    with file:
        assert shard_file.is_intact(file)
    whole = (tmp_path / "rows.shards").read_bytes()
    assert len(whole) > 5 * shard_file.PIECE_BYTES
    places = [*range(0, len(whole), 2500), *range(len(whole) - 60, len(whole), 3)]
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    cut = [whole[:length] for length in (-1, -4, *range(4998, 5012))]
    for content in changed + cut:
        (tmp_path / "damaged").write_bytes(content)
        with (tmp_path / "damaged").open("rb") as file:
            assert not shard_file.is_intact(file)


@pytest.mark.parametrize(("left", "parts"), [(-1, 1), (2**29, 1), (2**30, 2), (2**40, 4), (float("inf"), 4)])
def test_fewer_parts_are_worked_on_at_once_where_memory_is_short(monkeypatch, left, parts):
    monkeypatch.setattr(limits, "memory_left", lambda: left)
    assert limits.parts_at_once() == parts
