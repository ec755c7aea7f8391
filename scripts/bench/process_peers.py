"""What our commands do, as scripts that each import only what they need: process_peers.py FUNCTION ARGUMENT..."""

import gzip
import json
import os
import sys
from pathlib import Path
from typing import Any


def mnist(kind: str, epochs: str, logdir: str) -> None:
    """Tensors in memory and torch.optim's fused step, at a known rate and with no gradient check."""
    import torch
    from torch.utils.tensorboard import SummaryWriter

    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress(Path(os.environ["TORCHGD_DATA"], "mnist", f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    X, test_X = (read(f"{part}-images-idx3", 16).view(-1, 784) / 255 for part in ("train", "t10k"))
    y, test_y = (read(f"{part}-labels-idx1", 8) for part in ("train", "t10k"))
    signs = torch.where(y[:, None] == torch.arange(10), 1.0, -1.0)

    def loss(scores: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        if kind == "svm":
            return (1 - signs[rows] * scores).relu().sum() / len(rows)
        return torch.nn.functional.cross_entropy(scores, y[rows])

    layers = [torch.nn.Linear(784, 10)] if kind == "svm" else [torch.nn.Linear(784, 256), torch.nn.Linear(256, 10)]
    model = layers[0] if kind == "svm" else torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    weights: dict[str, Any] = {"params": [layer.weight for layer in layers], "weight_decay": 1e-4}
    biases = {"params": [layer.bias for layer in layers]}
    optimizer = torch.optim.Adagrad([weights, biases], lr=0.1, fused=True)
    falling = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, int(epochs))
    with SummaryWriter(logdir) as writer:
        for epoch in range(int(epochs)):
            for rows in torch.randperm(len(X)).split(64):
                optimizer.zero_grad()
                loss(model(X.index_select(0, rows)), rows).backward()
                optimizer.step()
            falling.step()
            accuracy = (model(test_X).argmax(1) == test_y).double().mean().item()
            writer.add_scalar("accuracy", accuracy, epoch)
    print(json.dumps({"accuracy": accuracy}))


def text(file: str, out: str) -> None:
    """Score on held-out rows, refit on all, and save."""
    import joblib
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import SGDClassifier
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline

    table = pd.read_csv(file, sep="\t", na_filter=False)
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), SGDClassifier(n_jobs=-1, random_state=0))
    train, test = train_test_split(table, test_size=0.2, stratify=table.label, random_state=0)
    accuracy = model.fit(train.text, train.label).score(test.text, test.label)
    joblib.dump(model.fit(table.text, table.label), out)
    print(json.dumps({"accuracy": accuracy}))


def score(model: str, file: str, target: str) -> None:
    import joblib
    import pandas as pd

    is_text = ".tsv" in file
    table = pd.read_csv(file, sep="\t" if is_text else ",", na_filter=not is_text)
    y = table.pop(target)
    print(json.dumps({"accuracy": joblib.load(model).score(table.text if is_text else table, y)}))


def predict(model: str, file: str) -> None:
    import joblib
    import pandas as pd

    pd.DataFrame({"prediction": joblib.load(model).predict(pd.read_csv(file))}).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
