"""`torchgd gradcheck`, and scripts/check_gradients.py."""

import typer

from torchgd.cli import options
from torchgd.cli.file_options import grouped
from torchgd.cli.mnist_options import Data, Grid, LinearModels, Losses


@grouped(source=Data)
def command(source: Data, models: LinearModels = None, losses: Losses = None) -> None:
    """Check each model's gradient against autograd and finite differences on MNIST, and print the report."""
    read = source.start_reading()
    from torchgd.experiments.mnist import open_data
    from torchgd.experiments.sweep import gradient_reports

    recipes = Grid(losses).recipes(models, [1])
    data = open_data(read, options.chosen_device(source.device))
    reports = gradient_reports(recipes, data).values()
    print(*reports, sep="\n\n")
    if not all(report.ok for report in reports):
        raise typer.Exit(1)
