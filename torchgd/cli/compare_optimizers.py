"""`torchgd compare-optimizers`, and scripts/compare_optimizers.py."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchgd.cli import options

if TYPE_CHECKING:
    from torchgd.data import ImageSet
    from torchgd.experiments.mnist import Recipe

# Whose optimizer, and on which engine. The first is the reference for the others.
CONTENDERS = (("torch.optim", "autograd"), ("torchgd", "autograd"), ("torchgd", "auto"))
ROUNDING = 1e-5  # a difference in weights that float32's rounding alone can explain
COLUMNS = {
    "model": "{model}",
    "optimizer": "{optimizer}",
    "largest\nweight\ndiff.": "{max_weight_difference:.1e}",
    "test acc.\ntorch": "{reference[test_accuracy]:.2%}",
    "test acc.\nours": "{test_accuracy:.2%}",
    "time\ntorch": "{reference[train_seconds]:.2f}s",
    "time\nours": "{train_seconds:.2f}s",
    "gain": "{speedup:.1f}x",
}


def command(
    models: options.Models = None,
    optimizers: options.Optimizers = None,
    epochs: options.Epochs = 3,
    batch_size: options.BatchSize = options.DEFAULT_BATCH_SIZE,
    lr: options.Rate = None,
    weight_decay: options.WeightDecay = options.DEFAULT_WEIGHT_DECAY,
    seed: options.Seed = 0,
    device: options.Device = options.DeviceName.AUTO,
    dtype: options.Dtype = options.DtypeName.FLOAT32,
    dataset: options.Dataset = options.DatasetName.MNIST,
    data_dir: options.DataDir = None,
    download: options.Download = False,
    logdir: options.Logdir = options.DEFAULT_LOGDIR,
    as_json: options.Json = False,
) -> None:
    """Train with each optimizer and its torch.optim twin on the same batches; compare weights, accuracy and time."""
    from torchgd.experiments.mnist import Recipe, open_data, pairings, say_how_to_view
    from torchgd.report.terminal import note, print_table

    data = open_data(dataset, data_dir, download, device, dtype)
    contests = [
        _contest(Recipe(model, optimizer, epochs, batch_size, lr, weight_decay, seed).with_rate(data), data, logdir)
        for model, optimizer in pairings(models, optimizers)
    ]
    records = [record for contest in contests for record in contest]

    if as_json:
        print(json.dumps(records, indent=2))
    else:
        titles = {
            1: "The optimizers alone: ours and torch.optim's, both on the autograd engine",
            2: f"The engine's gain: ours on the {contests[0][2]['engine']} engine, torch.optim's on autograd",
        }
        for place, title in titles.items():
            note("")
            print_table(title, COLUMNS, [contest[place] | {"reference": contest[0]} for contest in contests])
        if any(record["model"] == "svm" and record["max_weight_difference"] > ROUNDING for record in records):
            note("\nRounding can put a row on the other side of the hinge's kink, and two SVM runs then drift apart.")
    say_how_to_view(logdir)


def _contest(recipe: "Recipe", data: "ImageSet", logdir: Path) -> list[dict[str, Any]]:
    """Run every contender, and add to each one's record how it stands against the reference."""
    from torch.nn.utils import parameters_to_vector

    weights, records = [], []
    for library, engine in CONTENDERS:
        twin = library == "torch.optim"
        # An untimed start on a few batches, so that no contender is charged for loading or compiling code.
        X, y = (tensor[: 16 * recipe.batch_size] for tensor in data.train)
        _, start = recipe.fit(replace(data, train=(X, y)), twin=twin, engine=engine)

        label = f"{recipe.model:<7} {recipe.optimizer:<7} {library:<11} {start.engine:<8}"
        model, record = recipe.run(data, logdir, label, twin=twin, engine=engine)
        weights.append(parameters_to_vector(model.parameters()).detach())
        records.append(record)
        record["library"] = library
        record["max_weight_difference"] = float((weights[-1] - weights[0]).abs().max())
        record["speedup"] = records[0]["train_seconds"] / record["train_seconds"]
    return records
