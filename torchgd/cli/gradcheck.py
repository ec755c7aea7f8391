"""`torchgd gradcheck`, and scripts/check_gradients.py."""

import typer

from torchgd.cli import options


def command(
    models: options.Models = None,
    device: options.Device = options.DeviceName.AUTO,
    dataset: options.Dataset = options.DatasetName.MNIST,
    data_dir: options.DataDir = None,
    download: options.Download = False,
) -> None:
    """Check each model's gradient against autograd and finite differences on MNIST, and print the report."""
    import torchgd
    from torchgd.experiments.mnist import new_model, open_data

    data = open_data(dataset, data_dir, download, device)
    reports = [torchgd.gradcheck(new_model(model, data), *data.train) for model in models or options.ModelName]
    print(*reports, sep="\n\n")
    if not all(report.ok for report in reports):
        raise typer.Exit(1)
