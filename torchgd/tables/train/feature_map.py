"""Matching two encodings of a table by their features' names, so that weights for one can serve for the other."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from scipy import sparse

from torchgd.matrix.arrays import Features, Indices, Weights
from torchgd.tables.features.encoders import Category, Feature, HashedText, Indexed, Number, width_of
from torchgd.tables.read.spelling import Vocabulary


class FeatureMap:
    """A row's old features are `matrix @ new + shift`. One that has no match is zero.

    That is exact for numbers and categories. A term stands for itself, though its IDF may have changed a little.
    """

    def __init__(self, old: Sequence[Feature], new: Sequence[Feature]) -> None:
        matrix = sparse.lil_array((width_of(old), width_of(new)))
        self.shift = np.zeros(width_of(old))
        by_name = {_name(feature): (feature, start) for feature, start in _with_starts(new)}
        for was, row in _with_starts(old):
            now, column = by_name.get(_name(was), (None, 0))
            if isinstance(was, Number) and isinstance(now, Number):
                if np.isfinite(now.scale):  # a constant column's is not
                    matrix[row, column] = now.scale / was.scale
                self.shift[row] = (now.mean - was.mean) / was.scale
                if now.flags_missing:
                    matrix[row, column + 1] = -self.shift[row]  # a missing cell is zero in both
                if now.flags_missing and was.flags_missing:
                    matrix[row + 1, column + 1] = 1
            elif now is not None:
                old_places, new_places = _shared_values(was, now)
                matrix[row + old_places, column + new_places] = 1
        self.matrix = matrix.tocsr()

    def old_rows(self, X: Features) -> Features:
        rows = X @ self.matrix.T
        if isinstance(rows, np.ndarray):
            return rows + self.shift
        rows.data += self.shift[rows.indices]  # only numbers move, and nearly every row stores those
        rows.eliminate_zeros()  # the missing ones
        return rows

    def new_weights(self, old: Weights) -> Weights:
        """Those that give the same scores. A feature that is new gets zero."""
        weights, bias = old
        return weights @ self.matrix, bias + weights @ self.shift


def _with_starts(features: Sequence[Feature]) -> Iterator[tuple[Feature, int]]:
    return zip(features, accumulate((feature.width for feature in features), initial=0), strict=False)


def _name(feature: Feature) -> tuple[str, str, str]:
    return feature.kind, getattr(feature, "column", ""), getattr(feature, "analyzer", "")


def _shared_values(old: Feature, new: Feature) -> tuple[Indices, Indices]:
    """Where each of two blocks of one kind has the categories, terms or indices that both have."""
    if isinstance(old, Category) and isinstance(new, Category):
        vocabulary = Vocabulary(new.values, new.folds_punctuation)  # another spelling may have become the commonest
        places = np.array([vocabulary.match(value)[0] for value in old.values])
        return np.flatnonzero(places >= 0), places[places >= 0]
    assert isinstance(old, HashedText | Indexed) and isinstance(new, HashedText | Indexed)
    numbers = (own.buckets if isinstance(own, HashedText) else own.indices for own in (old, new))
    _, old_places, new_places = np.intersect1d(next(numbers), next(numbers), return_indices=True)
    return old_places, new_places
