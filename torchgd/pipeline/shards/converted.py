"""Reading the shards that `conversion` wrote."""

from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchgd.data.features.encoders import build_features, width_of
from torchgd.data.features.roles import Role
from torchgd.data.features.target import Target
from torchgd.pipeline.model import TableModel
from torchgd.pipeline.shards.array_file import mapped


class Span(NamedTuple):
    """Some of one shard's rows."""

    shard: int
    start: int
    stop: int


class Converted:
    """A file as shards of features, each a random sample of its rows in a random order.

    Attributes:
        model: the features, learned from the rows that are not held out, and no estimator yet.
        fingerprint: names the shards' content, wherever they lie.
        rows, trained_rows: the number of rows with a target, and of those that are not held out.
        sizes, trained_sizes: the same for each class.
        sums: of each feature.
    """

    def __init__(self, file: IO[bytes], index: dict[str, Any]) -> None:
        self._file, self._shards = file, index["shards"]
        self.model = TableModel(build_features(index["features"]), Target(**index["target"]), index["width"])
        self.width = width_of(self.model.features)
        self.roles = {name: Role(*role) for name, role in index["roles"]}
        self.rows_read: int = index["rows_read"]
        self.notes: list[str] = index["notes"]
        self.fingerprint: str = index["fingerprint"]
        self.trained_rows, self.rows = map(sum, zip(*(shard["rows"] for shard in self._shards), strict=True))
        self.trained_sizes, self.sizes = index["sizes"]
        self.sums: NDArray[np.float64] = index["sums"]

    def spans(self, trained: bool = True, held: bool = True, rank: int = 0, ranks: int = 1) -> list[Span]:
        """One rank's even share of the rows that are trained on first, of those that are held out, or of both.

        It is a run of whole shards, and a part of the one at each end.
        """
        bounds = [(0 if trained else shard["rows"][0], shard["rows"][held]) for shard in self._shards]
        total = sum(stop - start for start, stop in bounds)
        first, last, spans = total * rank // ranks, total * (rank + 1) // ranks, []
        for shard, (start, stop) in enumerate(bounds):
            spans.append(Span(shard, start + max(first, 0), min(start + last, stop)))
            first, last = first - (stop - start), last - (stop - start)
        return [span for span in spans if span.start < span.stop]

    def read(self, span: Span) -> tuple[Any, NDArray[Any]]:
        """X and y, as views of the file."""
        shard, rows = self._shards[span.shard], slice(span.start, span.stop)
        y, arrays = mapped(self._file, shard["y"])[rows], [mapped(self._file, place) for place in shard["X"]]
        if len(arrays) == 1:
            return arrays[0][rows], y
        ends = arrays[2][span.start : span.stop + 1]
        values, indices = (array[ends[0] : ends[-1]] for array in arrays[:2])
        return sparse.csr_matrix((values, indices, ends - ends[0]), (len(y), self.width)), y

    def close(self) -> None:
        self._file.close()
