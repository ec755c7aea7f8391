"""`torchgd mnist`, and scripts/train_mnist.py."""

import json

from torchgd.cli import options

COLUMNS = {
    "model": "{model}",
    "optimizer": "{optimizer}",
    "rate": "{lr}",
    "train loss": "{train_loss:.4f}",
    "train acc.": "{train_accuracy:.2%}",
    "test acc.": "{test_accuracy:.2%}",
    "seconds": "{train_seconds:.2f}",
}


def command(
    models: options.TrainedModels = None,
    optimizers: options.Optimizers = None,
    epochs: options.Epochs = 10,
    batch_size: options.BatchSize = options.DEFAULT_BATCH_SIZE,
    lr: options.Rate = None,
    weight_decay: options.WeightDecay = options.DEFAULT_WEIGHT_DECAY,
    C: options.Hardness = 10.0,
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
    from torchgd.cli.experiment import Recipe, new_model, open_data, pairings, run_kernel_svm, say_how_to_view
    from torchgd.report.terminal import note, print_table

    data = open_data(dataset, data_dir, download, device)
    linear = [model for model in models or () if model != options.TrainedName.KERNEL_SVM]
    pairs = pairings(linear, optimizers) if linear or not models else []
    for model in dict(pairs):
        report = torchgd.gradcheck(new_model(model, data), *data.train)
        if not report.ok:
            raise RuntimeError(f"the gradient check of {model} failed.\n{report}")
        note(f"{model}: the gradient check passed")

    records = []
    for model, optimizer in pairs:
        recipe = Recipe(model, optimizer, epochs, batch_size, lr, weight_decay, seed).with_rate(data)
        records.append(recipe.run(data, logdir, f"{model:<7} {optimizer:<7}")[1])
    if options.TrainedName.KERNEL_SVM in (models or ()):
        records.append(run_kernel_svm(data, C, seed, logdir))

    if as_json:
        print(json.dumps(records, indent=2))
    else:
        note("")
        title = f"{data.name}, epochs: {epochs}, batch size: {batch_size}" if pairs else data.name
        print_table(
            title, COLUMNS, [{**record, "lr": f"{record['lr']:.3g}" if record["lr"] else ""} for record in records]
        )
    say_how_to_view(logdir)
