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
    checkpoint: options.CheckpointFolder = None,
    resume: options.Resume = False,
    as_json: options.Json = False,
) -> None:
    """Check the gradients, then train ADALINE and a linear SVM on MNIST with each optimizer."""
    import torchgd
    from torchgd.experiments.mnist import (
        Recipe,
        new_model,
        open_data,
        pairings,
        run_kernel_svm,
        say_how_to_view,
    )
    from torchgd.report.terminal import note, print_table
    from torchgd.training.ranks import launched

    kernel = options.TrainedName.KERNEL_SVM in (models or ())
    linear = [model for model in models or () if model != options.TrainedName.KERNEL_SVM]
    pairs = pairings(linear, optimizers) if linear or not models else []
    if resume and not checkpoint:
        raise ValueError("--resume needs --checkpoint, with the folder to resume from")
    records = []
    with launched(options.chosen_device(device)) as ranks:
        if kernel and (checkpoint or ranks.size > 1):
            raise ValueError("the kernel SVM trains in one process and keeps no checkpoint")
        data = open_data(dataset, data_dir, download, str(ranks.device), ranks=ranks)
        for model in dict(pairs):
            report = torchgd.gradcheck(new_model(model, data), *data.train)
            if not report.ok:
                raise RuntimeError(f"the gradient check of {model} failed.\n{report}")
            note(f"{model}: the gradient check passed")

        for model, optimizer in pairs:
            recipe = Recipe(model, optimizer, epochs, batch_size, lr, weight_decay, seed).with_rate(data, ranks)
            file = checkpoint and checkpoint / f"{model}-{optimizer}.safetensors"
            label = f"{model:<7} {optimizer:<7}"
            records.append(recipe.run(data, logdir, label, ranks, checkpoint=file, resume=resume)[1])
    if kernel:
        records.append(run_kernel_svm(data, C, seed, logdir))

    if ranks.rank:
        return
    if as_json:
        print(json.dumps(records, indent=2))
    else:
        note("")
        title = f"{data.name}, epochs: {epochs}, batch size: {batch_size}" if pairs else data.name
        print_table(
            title, COLUMNS, [{**record, "lr": f"{record['lr']:.3g}" if record["lr"] else ""} for record in records]
        )
    say_how_to_view(logdir)
