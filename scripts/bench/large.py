"""Ten times the usual sizes, timed once each, with the memory that a call takes beyond its data. It needs Linux."""

import ctypes
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter

from fit_peers import jax_scan, ours
from kernel import WARM_UP_ROWS, at_equal_accuracy, machines
from linear import Models, adalines, ridges, score, svms
from made_up import MadeUp
from timing import OURS, Contender, Result, Row
from training import case_of, reached


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def once(contenders: Mapping[str, Contender], note: Callable[[str], str]) -> dict[str, Result]:
    """A contender's set-up counts towards its memory, and not its time."""
    results = {}
    for name, contender in contenders.items():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or it would reuse the last one's memory unseen
        Path("/proc/self/clear_refs").write_text("5")  # this process's peak starts again from its present size
        before, work = _mib("VmRSS"), contender()
        start = perf_counter()
        work()
        seconds, peak = perf_counter() - start, _mib("VmHWM") - before
        results[name] = Result(seconds, note(name), peak)
        del work
    return results


def training(data: MadeUp) -> dict[str, Result]:
    case = case_of(data, "hinge", "Adagrad", 64, 3)

    def compiled_jax() -> Callable[[], object]:
        (train := jax_scan(case, transposed=True)())()
        return train

    ours(case)()
    return once({OURS: partial(ours, case), "JAX": compiled_jax}, partial(reached, case))


def fitting(data: MadeUp, contenders: Models) -> dict[str, Result]:
    X, y, *test = data.load()
    models = contenders(X)
    for model in models.values():
        model.fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])  # loads or compiles its code
    fits = {name: partial(partial, model.fit, X, y) for name, model in models.items()}
    results = once(fits, lambda name: score(models[name], *test))
    return at_equal_accuracy(results, models, *test) if contenders is machines else results


def rows() -> Iterator[Row]:
    data = MadeUp(600_000, 500, 12)
    yield Row("fit", f"3 epochs of hinge, Adagrad, batch 64: {data}", partial(training, data))
    cases: list[tuple[str, MadeUp, Models]] = [
        ("ADALINE", data, adalines),
        ("Regression", MadeUp(10_000_000, 20, 0), ridges),
        ("Linear SVM, squared_hinge", MadeUp(600_000, 60, 3), partial(svms, loss="squared_hinge")),
        ("Linear SVM, hinge", MadeUp(200_000, 500_000, 5, "float64", 0.0001, "CSR"), partial(svms, loss="hinge")),
        ("Kernel SVM, rbf, C = 1", MadeUp(40_000, 25, 3), machines),
    ]
    for name, data, models in cases:
        yield Row("estimator", f"{name}: {data}", partial(fitting, data, models))
