"""Time `fit` beside a compiled JAX loop and a torch loop: python scripts/bench/fit.py [mnist] [dense] [--rule R]"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from fit_peers import Case, jax_scan, ours, torch_loop
from timing import Contender, print_header, print_row, race

from torchgd import optim, suggest_lr
from torchgd.data.mnist import load_mnist

EPOCHS = 10
STOCHASTIC_UPDATES = 50_000_000  # of a weight in an epoch of batch size 1, which keeps the largest cases to seconds
TORCH_STEPS = 10_000  # past this many, the torch loop takes minutes and is several times slower than JAX


def mnist(options: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    data = load_mnist()
    for batch_size, rule in product(options.batch or (1, 16, 64, 256, 0), options.rule):
        yield data.name, Case(*data.train, 10, options.loss, rule, 0.0, batch_size or len(data.train[0]), EPOCHS)


def dense(options: argparse.Namespace) -> Iterator[tuple[str, Case]]:
    """Normal features, and the classes of a noisy linear teacher."""
    for features, outputs in product(options.features, options.outputs):
        generator = torch.Generator().manual_seed(0)
        X = torch.randn(min(50_000, 16_000_000 // features), features, generator=generator)
        scores = X @ torch.randn(features, outputs, generator=generator) / features**0.5
        scores += 0.3 * torch.randn(scores.shape, generator=generator)
        y = scores.argmax(1) if outputs > 1 else (scores[:, 0] > 0).long()
        for batch_size, rule in product(options.batch or (1, 16, 64, 256, 0), options.rule):
            rows = min(len(X), max(1000, STOCHASTIC_UPDATES // (features * outputs))) if batch_size == 1 else len(X)
            case = Case(X[:rows], y[:rows], outputs, options.loss, rule, 0.0, batch_size or rows, EPOCHS)
            yield f"{rows} × {features} → {outputs}", case


def report(name: str, case: Case, rounds: int) -> None:
    model = case.model()
    case.lr = suggest_lr(model, getattr(optim, case.rule)(case.groups(model)), case.X, case.y, case.batch_size) / 4
    contenders: dict[str, Contender] = {"torchgd": partial(ours, case)}
    contenders |= {"JAX": jax_scan(case, transposed=False), "JAX, transposed": jax_scan(case, transposed=True)}
    if case.epochs * len(case.X) / case.batch_size <= TORCH_STEPS:
        contenders["torch"] = partial(torch_loop, case)
    seconds = race(contenders, rounds, settle=0.02)
    own, jax = seconds.pop("torchgd"), min(seconds["JAX"], seconds["JAX, transposed"])
    times = (f"{1e3 * time:.1f}" if time else "" for time in (own, jax, seconds.get("torch")))
    batch = "all" if case.batch_size == len(case.X) else case.batch_size
    objectives = (f"{case.objective(way):.4g}" for way in ("torchgd", "JAX"))
    print_row(name, batch, case.rule, *times, f"{min(seconds.values()) / own:.2f}×", *objectives)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["mnist", "dense"])
    parser.add_argument("--loss", choices=("hinge", "squared"), default="hinge")
    parser.add_argument("--rule", nargs="+", choices=("SGD", "SGDM", "Adagrad"), default=["Adagrad"])
    parser.add_argument("--batch", nargs="+", type=int, help="0 is the whole set")
    parser.add_argument("--features", nargs="+", type=int, default=[20, 300, 4000])
    parser.add_argument("--outputs", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{EPOCHS} epochs of the {options.loss} loss on {torch.get_num_threads()} threads, in milliseconds\n")
    print_header("Data", "Batch", "Rule", "torchgd", "JAX", "torch", "Ratio", "Objective", "JAX's")
    for suite in options.suites:
        for name, case in {"mnist": mnist, "dense": dense}[suite](options):
            report(name, case, options.rounds)


if __name__ == "__main__":
    main()
