"""`torchgd mnist`, and scripts/train_mnist.py."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from torchgd.cli import options
from torchgd.cli.file_options import grouped
from torchgd.cli.mnist_options import Cs, Data, Grid, Models, epochs_option, say_how_to_view, show_table

EPOCHS = 10
Out = Annotated[
    Path | None,
    Option(dir_okay=False, metavar="FILE", help="Save the model; of several, the best on held-out training rows."),
]
Checkpoints = Annotated[
    Path | None, Option("--checkpoint", file_okay=False, help="A folder to keep each run's state in, each epoch.")
]

FULL_SHAPE = (60_000, 784)  # of the training images, where they may have to be fetched first


@grouped(grid=Grid, source=Data)
def command(
    grid: Grid,
    source: Data,
    models: Models = None,
    epochs: Annotated[list[int] | None, epochs_option(EPOCHS)] = None,
    C: Cs = None,
    out: Out = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    checkpoints: Checkpoints = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Check the gradients, then train ADALINE and a linear SVM on MNIST with each optimizer.

    Repeat an option to try several values: every combination runs.
    """
    read = source.start_reading()
    from torchgd.experiments import sweep
    from torchgd.experiments.mnist import open_data
    from torchgd.experiments.tables import sweep_table
    from torchgd.report.terminal import note
    from torchgd.training.ranks import launched

    recipes = grid.recipes(models, epochs or [EPOCHS], C)
    if resume and not checkpoints:
        raise ValueError("--resume needs --checkpoint, with the folder to resume from")
    if out:
        from torchgd.pipeline.destination import check_destinations, save_trained
        from torchgd.pipeline.options import Streaming

        check_destinations(out, Streaming())
    saving = sweep.saving_on_cuda(recipes, FULL_SHAPE if source.download else read().train[0].shape)
    with launched(options.chosen_device(source.device, saving)) as ranks:
        if "kernel-svm" in (models or ()) and (checkpoints or ranks.size > 1):
            raise ValueError("the kernel SVM trains in one process and keeps no checkpoint")
        data = open_data(read, str(ranks.device), ranks, in_turns=source.download)
        sweep.check_gradients(recipes, data)
        results = sweep.sweep(recipes, data, logdir, checkpoints, resume)
        kept = sweep.best(results, data) if out else None
    diverged = [result for result in results if result.model is None]

    if not ranks.rank:
        if out and kept:
            from torchgd.experiments.keeping import picture_model

            save_trained(picture_model(kept, data), out)
            kept.record["out"] = str(out)
        if as_json:
            print(json.dumps([result.record for result in results], indent=2))
        else:
            show_table(sweep_table(results, sweep.varied(recipes)))
        if kept:
            note(f"\nSaved {kept.name} as {out}. To use it, run: torchgd predict {shlex.quote(str(out))} PICTURE")
        elif out:
            note(f"\nNothing was saved as {out}, because every setting diverged.", "red")
        if any(result.record["run_dir"] for result in results):
            say_how_to_view(logdir)
    for result in diverged:
        note(f"Error: {result.name}: {result.record['diverged']}", "red")
    if diverged:
        raise Exit(1)
