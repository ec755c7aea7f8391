"""`torchgd compare`."""

import time
import warnings
from typing import TYPE_CHECKING, Any

from torchgd.cli import file_options, options
from torchgd.cli.learner import Kind, Learner, TooLarge

if TYPE_CHECKING:
    from torchgd.data.readers.layout import Reading

KERNEL_ROWS = 30_000  # the kernel SVM's time grows with the square of the rows
KERNEL_WEIGHTS = 250_000  # and with rows times classes


@file_options.grouped(columns=file_options.columns, reading=file_options.reading)
def command(
    file: file_options.File,
    columns: dict[str, Any],
    reading: "Reading",
    target: file_options.Target = None,
    test: file_options.Test = None,
    holdout: file_options.Holdout = file_options.DEFAULT_HOLDOUT,
    seed: file_options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Put naive Bayes, the linear SVM and the kernel SVM side by side on your own classes: held-out score and time."""
    import numpy as np

    from torchgd.cli.trial import Trial, describe_columns, open_examples, show, telling_warnings
    from torchgd.report import summary
    from torchgd.report.terminal import note

    told: list[str] = []
    examples = open_examples(file, target, reading, told, regression=False, **columns)
    trial = Trial.of(examples, test, reading, holdout, seed, told)
    if trial.test is None:
        raise ValueError("no rows are held out to compare the models on. Raise --holdout, or give --test")
    X, y = trial.train
    few = np.sort(np.concatenate([np.unique(y, return_index=True)[1], np.arange(min(len(y), 50))]))

    records = []
    for kind in (Kind.NAIVE_BAYES, Kind.SVM, Kind.KERNEL_SVM):
        learner = Learner(kind)
        try:
            if kind == Kind.KERNEL_SVM and (len(y) > KERNEL_ROWS or len(y) * (int(y.max()) + 1) > KERNEL_WEIGHTS):
                raise TooLarge(f"it would be slow on this many rows and classes. To run it: train --model {kind}")
            note(f"Fitting {kind}")
            with warnings.catch_warnings(action="ignore"):
                learner.fit(X[few], y[few], seed)  # untimed, so that no model is charged for loading its code
            with telling_warnings(told):
                start = time.perf_counter()
                estimator = learner.fit(X, y, seed)
        except TooLarge as error:
            note(f"{kind} is left out: {error}", "yellow")
            continue
        fitted = time.perf_counter()
        scores = trial.score(estimator)
        seconds = {"train_seconds": fitted - start, "predict_seconds": time.perf_counter() - fitted}
        records.append({"model": str(kind), "train_rows": len(y), "test_rows": scores.pop("rows"), **scores, **seconds})

    times = {"training": "{train_seconds:.2f} s", "scoring": "{predict_seconds:.2f} s"}
    ranking = summary.ranking_section(trial.title, records, **times)
    show(records, [summary.columns_section(describe_columns(examples.roles)), ranking], as_json)
