"""Some rows of the other suites again, in a process that has one core. It needs Linux."""

import os
from collections.abc import Iterator
from functools import partial

from timing import Row


def rows() -> Iterator[Row]:
    # Each library sizes its pool of threads as it loads, by the cores that the process may use.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import kernel
    import linear
    import optimizers
    import torch
    import training
    from made_up import MadeUp

    torch.set_num_threads(1)
    steps = [("MLP 784-256-128-10", "Adagrad"), ("MobileNetV3-small", "SGDM"), ("ResNet-18", "SGD")]
    for row in (
        *(
            Row("optimizer", f"{rule} step: {name}", partial(optimizers.step, optimizers.MODELS[name], rule))
            for name, rule in steps
        ),
        training.same_steps_row("MNIST", "hinge", "Adagrad", 64, 3),
        training.same_steps_row(MadeUp(30_000, 130, 26), "squared", "Adagrad", 100, 5),
        training.same_steps_row(MadeUp(15_000, 1_100, 5), "squared", "SGDM", None, 5),
        linear.svm_row("Banking77", "hinge"),
        linear.svm_row("a9a", "squared_hinge"),
        linear.ridge_row(MadeUp(150_000, 130, 0)),
        kernel.fit_row("satimage", "rbf", 10),
    ):
        yield row._replace(work=f"{row.work}, one thread")
