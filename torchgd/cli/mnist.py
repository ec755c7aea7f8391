"""`torchgd mnist`, and scripts/train_mnist.py."""

import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from torchgd.cli import options
from torchgd.cli.file_options import grouped
from torchgd.cli.mnist_options import Cs, Data, Grid, Models, epochs_option, say_how_to_view, show_table

EPOCHS = 10
Checkpoints = Annotated[
    Path | None, Option("--checkpoint", file_okay=False, help="A folder to keep each run's state in, each epoch.")
]


@grouped(grid=Grid, source=Data)
def command(
    grid: Grid,
    source: Data,
    models: Models = None,
    epochs: Annotated[list[int] | None, epochs_option(EPOCHS)] = None,
    C: Cs = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    checkpoints: Checkpoints = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Check the gradients, then train ADALINE and a linear SVM on MNIST with each optimizer.

    Repeat an option to try several values: every combination runs.
    """
    from torchgd.experiments import sweep
    from torchgd.experiments.mnist import open_data
    from torchgd.experiments.tables import sweep_table
    from torchgd.report.terminal import note
    from torchgd.training.ranks import launched

    recipes = grid.recipes(models, epochs or [EPOCHS], C)
    if resume and not checkpoints:
        raise ValueError("--resume needs --checkpoint, with the folder to resume from")
    with launched(options.chosen_device(source.device)) as ranks:
        if "kernel-svm" in (models or ()) and (checkpoints or ranks.size > 1):
            raise ValueError("the kernel SVM trains in one process and keeps no checkpoint")
        data = open_data(source.dataset, source.data_dir, source.download, str(ranks.device), ranks=ranks)
        sweep.check_gradients(recipes, data)
        results = sweep.sweep(recipes, data, logdir, checkpoints, resume)
    diverged = [result for result in results if result.model is None]

    if not ranks.rank:
        if as_json:
            print(json.dumps([result.record for result in results], indent=2))
        else:
            show_table(sweep_table(results, sweep.varied(recipes)))
        if any(result.record["run_dir"] for result in results):
            say_how_to_view(logdir)
    for result in diverged:
        note(f"Error: {result.name}: {result.record['diverged']}", "red")
    if diverged:
        raise Exit(1)
