"""`torchgd mnist`, and scripts/train_mnist.py."""

import json

from torchgd.cli import options

COLUMNS = {
    "model": "{model}",
    "optimizer": "{optimizer}",
    "rate": "{lr:.3g}",
    "train loss": "{train_loss:.4f}",
    "train acc.": "{train_accuracy:.2%}",
    "test acc.": "{test_accuracy:.2%}",
    "seconds": "{train_seconds:.2f}",
}


def command(
    models: options.Models = None,
    optimizers: options.Optimizers = None,
    epochs: options.Epochs = 10,
    batch_size: options.BatchSize = options.DEFAULT_BATCH_SIZE,
    lr: options.Rate = None,
    weight_decay: options.WeightDecay = options.DEFAULT_WEIGHT_DECAY,
    seed: options.Seed = 0,
    device: options.Device = options.DeviceName.AUTO,
    dataset: options.Dataset = options.DatasetName.MNIST,
    data_dir: options.DataDir = None,
    download: options.Download = False,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Check the gradients, then train ADALINE and a linear SVM on MNIST with each optimizer."""
    import torchgd
    from torchgd.cli.experiment import Recipe, new_model, open_data, pairings, say_how_to_view
    from torchgd.report.terminal import note, print_table

    data = open_data(dataset, data_dir, download, device)
    pairs = pairings(models, optimizers)
    for model in dict(pairs):
        report = torchgd.gradcheck(new_model(model, data), *data.train)
        if not report.ok:
            raise RuntimeError(f"the gradient check of {model} failed.\n{report}")
        note(f"{model}: the gradient check passed")

    records = []
    for model, optimizer in pairs:
        recipe = Recipe(model, optimizer, epochs, batch_size, lr, weight_decay, seed).with_rate(data)
        records.append(recipe.run(data, logdir, f"{model:<7} {optimizer:<7}")[1])

    if as_json:
        print(json.dumps(records, indent=2))
    else:
        note("")
        print_table(f"{data.name}, epochs: {epochs}, batch size: {batch_size}", COLUMNS, records)
    say_how_to_view(logdir)
