"""The public data sets that the estimators are timed on, from the folder that TORCHGD_DATA names."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from made_up import MadeUp, embeddings
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from timing import sized

from torchgd.data import load_mnist

TEXTS = {"20 Newsgroups": ("20newsgroups-{}.tsv.gz", "\t"), "Banking77": ("banking77-{}.csv", ",")}
LIBSVM = {
    "a9a": ("a9a", "a9a.t"),
    "satimage": ("satimage.scale", "satimage.scale.t"),
    "heart_scale": ("heart_scale",) * 2,
}


def load(data: str | MadeUp) -> tuple[Any, Any, Any, Any]:
    """Training X and y, then test X and y. A set without a test part gives its training rows again."""
    if isinstance(data, MadeUp):
        return data.load()
    X, y, test_X, test_y = _public(data)
    if sized(len(y)) < len(y):
        kept = np.random.default_rng(0).permutation(len(y))[: sized(len(y))]  # some files are sorted by class
        X, y = X[kept], y[kept]
    return X, y, test_X, test_y


@cache
def _public(name: str) -> tuple[Any, Any, Any, Any]:
    root = Path(os.environ.get("TORCHGD_DATA") or sys.exit("Set TORCHGD_DATA to the folder of public data."))
    if name.startswith("MNIST"):
        data, rows = load_mnist(), 10_000 if "10,000" in name else None
        return data.train[0][:rows].numpy(), data.train[1][:rows].numpy(), data.test[0].numpy(), data.test[1].numpy()
    if name == "Banking77 embeddings":
        with np.load(root / "text/banking77-minilm.npz") as file:
            X, test_X = (file[f"X_{part}"].astype(np.float32) for part in ("train", "test"))
            return X, file["y_train"].astype(np.int64), test_X, file["y_test"].astype(np.int64)
    if name.startswith("made-up embeddings"):
        X, y = embeddings(rows=13_000, features=512, classes=1000)
        return X[:10_000], y[:10_000], X[10_000:], y[10_000:]
    if name in TEXTS:
        file, separator = TEXTS[name]
        train, test = (
            pd.read_csv(root / "text" / file.format(part), sep=separator, na_filter=False) for part in ("train", "test")
        )
        tfidf, labels = TfidfVectorizer(sublinear_tf=True), train.columns.drop("text")[0]
        X = tfidf.fit_transform(train.text).sorted_indices()
        return X, train[labels].to_numpy(str), tfidf.transform(test.text), test[labels].to_numpy(str)
    if name in LIBSVM:
        X, y, test_X, test_y = datasets.load_svmlight_files([root / "libsvm" / file for file in LIBSVM[name]])
        for matrix in (X, test_X):  # LIBLINEAR takes no others
            matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
        return (X, y, test_X, test_y) if name == "a9a" else (X.toarray(), y, test_X.toarray(), test_y)
    if name == "California":
        table = pd.read_csv(root / "tables/california_housing.csv").dropna()
        y, X = table.pop("median_house_value").to_numpy(), np.ascontiguousarray(pd.get_dummies(table), float)
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return X, y, X, y
