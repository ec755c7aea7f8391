"""Time the kernel SVM beside SVC and scikit-learn-intelex: python scripts/bench/kernel_svm.py [DATA ...]"""

import sys
from functools import partial
from time import perf_counter

import scipy.sparse
from public_data import load
from sklearn.svm import SVC
from sklearnex.svm import SVC as IntelexSVC
from timing import print_header, print_row, race

from torchgd.estimators import KernelSVMClassifier

CASES = {"heart_scale": 1, "satimage": 10, "a9a": 1, "MNIST, 10,000 rows": 10, "MNIST": 10}  # and their C
SMALL = 5000  # rows. Past them SVC takes ten times as long as intelex, and each fit is timed once.


def report(name: str) -> None:
    X, y, test_X, test_y = load(name)
    if scipy.sparse.issparse(X):  # intelex is quicker on these
        X, test_X = X.toarray().astype("float32"), test_X.toarray().astype("float32")
    kinds = {"torchgd": KernelSVMClassifier, "intelex": IntelexSVC} | ({"SVC": SVC} if len(y) < SMALL else {})
    models = {way: kind(C=CASES[name], cache_size=2000, random_state=0) for way, kind in kinds.items()}
    fits = (
        race({way: partial(partial, model.fit, X, y) for way, model in models.items()}, 5, 0.1, 2)
        if len(y) < SMALL
        else {}
    )
    predictions, cells = {}, {}
    for way, model in models.items():
        if way not in fits:
            model.fit(X[:2000], y[:2000])  # loads or compiles its code
            start = perf_counter()
            model.fit(X, y)
            fits[way] = perf_counter() - start
        start = perf_counter()
        accuracy = model.score(test_X, test_y)
        predictions[way] = perf_counter() - start
        cells[way] = f"{fits[way]:.3g} s, {predictions[way]:.2g} s, {accuracy:.2%}"
    peer = min(list(models)[1:], key=fits.__getitem__)
    ratios = (f"{seconds[peer] / seconds['torchgd']:.2f}×" for seconds in (fits, predictions))
    print_row(f"{name}, C = {CASES[name]}", cells["torchgd"], f"{peer} {cells[peer]}", *ratios)


if __name__ == "__main__":
    print_header("RBF kernel", "torchgd: fit, predict, test accuracy", "The faster peer", "Fit", "Predict")
    for name in sys.argv[1:] or CASES:
        report(name)
