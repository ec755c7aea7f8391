"""Rows from a map-style dataset, such as torchvision's."""

from collections.abc import Generator, Iterable, Mapping, Sequence

import torch

from torchgd.training.randomness import repeatable_draws
from torchgd.training.rows import TensorRows, cut
from torchgd.training.sources.base import Chunk, Chunks, ReadOptions, Source, checksums, given_fingerprint, set_epoch
from torchgd.training.sources.datasets import MapStyle, collated
from torchgd.training.sources.iterated import JOINED_NUMBERS, JOINED_ROWS


class Indexed(Source):
    """Every epoch asks for every item again, so that random transforms are drawn anew.

    The order and the batches are those that the same rows would have in memory.
    """

    def __init__(self, options: ReadOptions, dataset: MapStyle) -> None:
        self.options = options
        self._dataset = dataset
        if not len(dataset):
            raise ValueError("The dataset has no items.")
        [first] = self._read([[0]])
        batch_size = options.batch_size or len(dataset)
        rows = min(JOINED_NUMBERS // max(1, first.entries), JOINED_ROWS)
        self._chunk_rows = max(1, rows // batch_size) * batch_size
        self.sample = self._read_sample()

    @property
    def size(self) -> int:
        return len(self._dataset)

    def _read(self, groups: Iterable[Sequence[int]]) -> Generator[TensorRows, None, None]:
        """The rows for each group of indices."""
        for chunk in collated(self._dataset, groups):
            rows = self.checked_chunk(chunk, "a batch of the dataset")
            assert rows
            yield rows

    def _read_sample(self) -> TensorRows:
        """A chunk of rows from all over the dataset, which may be sorted by class."""
        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(0), device="cpu")
        [sample] = self._read([order[: self._chunk_rows].tolist()])
        return sample

    def _chunks(self, epoch: int, generator: torch.Generator | None) -> Chunks:
        set_epoch(self._dataset, epoch)
        if generator:
            order = torch.randperm(self.size, generator=generator, device="cpu")
        else:
            order = torch.arange(self.size, device="cpu")
        for rows in self._read(indices.tolist() for indices in order.split(self._chunk_rows)):
            yield Chunk(rows, cut(len(rows), self.options.batch_of(rows)))

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        # The transforms and the model may both draw from the global random generator, and two threads would race.
        return self.ahead(self._chunks(epochs.start, generator), by_default=False)

    def fingerprint(self) -> Mapping[str, object]:
        if given := given_fingerprint(self._dataset):
            return given
        set_epoch(self._dataset, 0)
        with repeatable_draws():
            sample = checksums([self._read_sample()])
        return {"number of rows": self.size, "sample's (which a `fingerprint` attribute replaces)": sample}
