"""How fast `torchgd train --stream` converts a file of texts into shards: python scripts/bench/text_conversion.py

The texts are made up, of 30,000 words with Zipf's frequencies. Short texts also get runs of characters as features,
which makes their shards some twenty times as large as the file.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import print_header, print_row

from torchgd.data import Reading
from torchgd.tables.notes import Notes
from torchgd.tables.shards.cache import cache_path, open_cache
from torchgd.tables.train.examples import Recipe
from torchgd.tables.train.options import Splitting

VOCABULARY, WORDS = 30_000, 12_500_000


def write_texts(path: Path, length: int, count: int) -> None:
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(random.choice(letters, size)) for size in random.integers(2, 10, VOCABULARY)], object)
    shares = 1 / np.arange(1, VOCABULARY + 1)
    texts = random.choice(words, (count, length), p=shares / shares.sum())
    path.write_text("label,text\n" + "".join(f"{row % 2},{' '.join(text)}\n" for row, text in enumerate(texts)))


def seconds_to_convert(file: Path) -> float:
    recipe, start = Recipe("label", Reading(), Splitting(), {}, "auto"), time.perf_counter()
    open_cache(file, recipe, cache_path(file, file.parent), lambda status: None, Notes(show=False))
    return time.perf_counter() - start


def main() -> None:
    print_header("Words in a text", "MB", "Seconds", "MB a second")
    for length, count in ((25, 100), (25, WORDS // 25), (250, WORDS // 250)):
        with TemporaryDirectory() as folder:
            write_texts(file := Path(folder, "texts.csv"), length, count)
            seconds, size = seconds_to_convert(file), file.stat().st_size / 1e6
        if size > 1:  # the first is to compile
            print_row(str(length), f"{size:.0f}", f"{seconds:.1f}", f"{size / seconds:.1f}")


if __name__ == "__main__":
    main()
