"""Made-up sparse rows, written both as LIBSVM text and in Vowpal Wabbit's format.

A row has up to 30 features, drawn by Zipf's law as words are, and a noisy linear rule decides its class.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

ENTRIES, CHUNK = 30, 100_000


def write_sparse(stem: Path, rows: int, features: int, classes: int, seed: int) -> None:
    """Write STEM.svm and STEM.vw. Every seed has the same rule."""
    rule = np.random.default_rng(0).normal(size=(features, 1 if classes == 2 else classes))
    random = np.random.default_rng([1, seed])
    names, sizes = (pa.array(map(form.format, range(count))) for form, count in (("{}", features), ("0.{:02}", 100)))
    with stem.with_suffix(".svm").open("wb") as svm, stem.with_suffix(".vw").open("wb") as vw:
        for start in range(0, rows, CHUNK):
            count = min(CHUNK, rows - start)
            indices = np.sort((features ** random.random((count, ENTRIES))).astype(np.int32))
            new = np.diff(indices, prepend=0) > 0
            indices, ends = indices[new], np.append(0, new.sum(1).cumsum()).astype(np.int32)
            cents = random.integers(20, 100, len(indices))
            scores = sparse.csr_matrix((cents / 100, indices, ends), (count, features)) @ rule
            if classes == 2:
                labels = np.where(scores[:, 0] > random.logistic(size=count), 1, -1)
            else:
                labels = (scores + random.gumbel(size=scores.shape)).argmax(1) + 1
            pairs = pc.binary_join_element_wise(names.take(indices), sizes.take(cents), ":")
            lines = pc.binary_join_element_wise(pc.binary_join(pa.ListArray.from_arrays(ends, pairs), " "), "", "\n")
            for file, between in ((svm, " "), (vw, " | ")):
                text = pc.binary_join_element_wise(pa.array(labels).cast(pa.string()), lines, between)
                file.write(text.buffers()[2][: pc.sum(pc.binary_length(text)).as_py()])
