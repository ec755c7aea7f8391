"""`torchgd mnist`, `compare-optimizers` and `gradcheck`, and the scripts that stand for them."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from torchgd.cli import options
from torchgd.cli.file_options import grouped
from torchgd.cli.mnist_options import (
    Cs,
    Dtype,
    DtypeName,
    GridOptions,
    Hidden,
    ImageSource,
    LossNames,
    ModelNames,
    ModuleNames,
    epochs_option,
)

EPOCHS = 10
COMPARISON_EPOCHS = 3
FULL_SHAPE = (60_000, 784)  # of the training images, where they may have to be fetched first
TABLE_WIDTH = 200  # in a file, so that a row stays on one line
ROUNDING = 1e-5  # a difference in weights that float32's rounding alone can explain

BestModelOut = Annotated[
    Path | None,
    Option(dir_okay=False, metavar="FILE", help="Save the model; of several, the best on held-out training rows."),
]
Checkpoints = Annotated[
    Path | None, Option("--checkpoint", file_okay=False, help="A folder to keep each run's state in, each epoch.")
]


@grouped(grid=GridOptions, source=ImageSource)
def mnist(
    grid: GridOptions,
    source: ImageSource,
    models: ModelNames = None,
    epochs: Annotated[list[int] | None, epochs_option(EPOCHS)] = None,
    C: Cs = None,
    out: BestModelOut = None,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    checkpoints: Checkpoints = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Check the gradients, then train each model on MNIST with each optimizer.

    The default is ADALINE and a linear SVM; --model mlp has hidden layers. Repeat an option to try several values:
    every combination runs.
    """
    read = source.start_reading()
    from torchgd.experiments import sweep
    from torchgd.experiments.mnist import open_data
    from torchgd.report.terminal import note, show
    from torchgd.runtime.ranks import launched

    recipes = grid.recipes(models, epochs or [EPOCHS], C)
    if resume and not checkpoints:
        raise ValueError("--resume needs --checkpoint, with the folder to resume from")
    if out:
        from torchgd.tables.train.destination import check_destination, save_trained

        check_destination(out)
    saving = sweep.saving_on_cuda(recipes, FULL_SHAPE if source.download else read().train[0].shape)
    with launched(options.chosen_device(source.device, saving)) as ranks:
        if "kernel-svm" in (models or ()) and (checkpoints or ranks.size > 1):
            raise ValueError("the kernel SVM trains in one process and keeps no checkpoint")
        data = open_data(read, str(ranks.device), ranks, in_turns=source.download)
        results = sweep.sweep(recipes, data, logdir, checkpoints, resume)
        best = sweep.best(results, data) if out else None
    diverged = [result for result in results if result.model is None]

    if ranks.rank == 0:
        if out and best:
            from torchgd.experiments.picture_model import picture_model

            save_trained(picture_model(best, data), out)
            best.record["out"] = str(out)
        table = sweep.table(results, sweep.varied(recipes))
        show([result.record for result in results], [table], as_json, TABLE_WIDTH)
        if best:
            note(f"\nSaved {best.name} as {out}. To use it, run: torchgd predict {shlex.quote(str(out))} PICTURE")
        elif out:
            note(f"\nNothing was saved as {out}, because every setting diverged.", "red")
        if any(result.record["run_dir"] for result in results):
            _say_how_to_view(logdir)
    for result in diverged:
        note(f"Error: {result.name}: {result.record['diverged']}", "red")
    if diverged:
        raise Exit(1)


@grouped(grid=GridOptions, source=ImageSource)
def compare_optimizers(
    grid: GridOptions,
    source: ImageSource,
    models: ModuleNames = None,
    epochs: Annotated[list[int] | None, epochs_option(COMPARISON_EPOCHS)] = None,
    dtype: Dtype = DtypeName.float32,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Compare each optimizer with its torch.optim twin on the same batches, and the optimizers with one another."""
    read = source.start_reading(dtype)
    from torchgd.experiments import comparison, sweep
    from torchgd.experiments.mnist import open_data
    from torchgd.report.terminal import note, show

    recipes = grid.recipes(models, epochs or [COMPARISON_EPOCHS])
    contests = comparison.compare(recipes, open_data(read, options.chosen_device(source.device)), logdir)
    records = [result.record for contest in contests for result in contest]
    show(records, comparison.tables(contests, sweep.varied(recipes)), as_json, TABLE_WIDTH)
    drifted = {record["model"] for record in records if (record["max_weight_difference"] or 0) > ROUNDING}
    if drifted & {"svm", "mlp"}:
        note("\nRounding can put a row on the other side of a hinge's or a ReLU's kink, and two runs then drift apart.")
    _say_how_to_view(logdir)
    if any("diverged" in record for record in records):
        raise RuntimeError("some runs diverged. Try a lower --lr")


@grouped(source=ImageSource)
def gradcheck(source: ImageSource, models: ModuleNames = None, losses: LossNames = None, hidden: Hidden = None) -> None:
    """Check each model's gradient against autograd and finite differences on MNIST, and print the report."""
    read = source.start_reading()
    from torchgd.experiments.mnist import open_data
    from torchgd.experiments.sweep import gradient_reports

    recipes = GridOptions(loss=losses, hidden=hidden).recipes(models, [1])
    reports = gradient_reports(recipes, open_data(read, options.chosen_device(source.device))).values()
    print(*reports, sep="\n\n")
    if not all(report.ok for report in reports):
        raise Exit(1)


def _say_how_to_view(logdir: Path) -> None:
    from torchgd.report.terminal import note

    command = f"tensorboard --logdir {shlex.quote(str(logdir))} --host localhost"
    make = "  (or: make tensorboard)" if logdir == options.DEFAULT_LOGDIR else ""
    note(f"\nTo see the curves and pictures, run: {command}{make}\nThen open http://localhost:6006")
