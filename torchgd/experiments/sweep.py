"""A grid of MNIST runs: making it, naming its runs, running them side by side, and choosing the best."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch

import torchgd
from torchgd import devices
from torchgd.backends.cuda.streams import on_own_stream
from torchgd.experiments.mnist import (
    WITH_MOMENTUM,
    AnyRecipe,
    Images,
    KernelRecipe,
    Recipe,
    Record,
    Trained,
    accuracy,
    new_model,
    run,
)
from torchgd.parallel import thread_count
from torchgd.report.progress import Bars, ProgressBar
from torchgd.report.terminal import note
from torchgd.training.sweeps import side_by_side

SETTINGS = ("loss", "C", "epochs", "batch_size", "lr", "momentum", "weight_decay", "seed")
HELD_OUT = 1 / 6  # of the training rows: for MNIST the customary 10,000
MOST_RUNS = 10_000
ROWS_PER_THREAD = 32  # a step gains from another thread only if each gets about this many rows of the batch
T = TypeVar("T")


class Result(NamedTuple):
    name: str
    recipe: AnyRecipe
    model: "Trained | None"
    record: Record


def grid(models: Sequence[str], optimizers: Sequence[str], values: Mapping[str, Sequence[object]]) -> list[AnyRecipe]:
    """Every combination, once. A setting multiplies only the runs that it applies to.

    Args:
        values: for each of SETTINGS, those to try.
    """
    recipes: list[AnyRecipe] = []
    for model, optimizer in itertools.product(map(str, models), map(str, optimizers)):
        if model == KernelRecipe.model:
            kind, axes = KernelRecipe, {name: values[name] for name in ("C", "seed")}
        else:
            kind = partial(Recipe, model=model, optimizer=optimizer)  # type: ignore[assignment]
            axes = {name: values[name] for name in SETTINGS if name != "C"}
            axes["loss"] = [*map(str, axes["loss"])] if model == "svm" else [None]
            axes["momentum"] = axes["momentum"] if optimizer in WITH_MOMENTUM else [None]
        combinations = itertools.islice(itertools.product(*axes.values()), MOST_RUNS + 1)
        recipes += [kind(**dict(zip(axes, chosen, strict=True))) for chosen in combinations]  # type: ignore[arg-type]
    recipes = list(dict.fromkeys(recipes))
    if len(recipes) > MOST_RUNS:
        raise ValueError(f"these options make more than {MOST_RUNS:,} runs")
    return recipes


def varied(recipes: Sequence[AnyRecipe]) -> list[str]:
    """The settings that were given several values."""
    return [name for name in SETTINGS if len({getattr(recipe, name, None) for recipe in recipes} - {None}) > 1]


def names(recipes: Sequence[AnyRecipe]) -> list[str]:
    """Each run's model and optimizer, and the settings in which the runs differ, aligned in columns."""
    settings, rows = varied(recipes), []
    for recipe in recipes:
        own = [f"{name}={value}" if (value := getattr(recipe, name, None)) is not None else "" for name in settings]
        rows.append([recipe.model, recipe.optimizer if isinstance(recipe, Recipe) else "", *own])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.ljust, row, widths)) for row in rows]


def gradient_reports(recipes: Iterable[AnyRecipe], data: Images) -> dict[str, torchgd.GradientReport]:
    """The gradient check of each linear model and loss, by name."""
    reports = {}
    for model, loss in dict.fromkeys((recipe.model, recipe.loss) for recipe in recipes if isinstance(recipe, Recipe)):
        name = model if loss in (None, "hinge") else f"{model}, {loss}"
        reports[name] = torchgd.gradcheck(new_model(model, loss, data), *data.train)
    return reports


def check_gradients(recipes: Iterable[AnyRecipe], data: Images) -> None:
    for name, report in gradient_reports(recipes, data).items():
        if not report.ok:
            raise RuntimeError(f"the gradient check of {name} failed.\n{report}")
        note(f"{name}: the gradient check passed")


def saving_on_cuda(recipes: Sequence[AnyRecipe], shape: Sequence[int], classes: int = 10) -> float:
    """The seconds that CUDA is expected to save on images of this shape, beside runs that share the CPU's threads."""
    rows, pixels = shape
    epochs = [own.epochs * (own.batch_size > 1) for own in recipes if isinstance(own, Recipe)]  # single rows gain none
    at_once = min(len(epochs), thread_count(), 3)  # more gain little, since their reports share one interpreter
    linear = devices.EPOCHS.saving(sum(epochs) * rows * pixels * classes / at_once) if epochs else 0
    return linear + (len(recipes) - len(epochs)) * devices.KERNEL_SOLVER.saving(rows * rows * pixels)


def run_all(jobs: Sequence[Callable[[], T]], recipes: Sequence[AnyRecipe], data: Images) -> list[T]:
    """Each recipe's job: side by side, a thread each, unless one at a time would keep more threads busy."""
    linear = {place: recipe for place, recipe in enumerate(recipes) if isinstance(recipe, Recipe)}
    useful_threads = max((recipe.batch_size // ROWS_PER_THREAD for recipe in linear.values()), default=0)
    results: dict[int, T] = {}
    device = data.train[0].device
    if data.ranks.size == 1 and len(linear) >= max(2, min(thread_count(), useful_threads)):
        results = dict(zip(linear, side_by_side([on_own_stream(jobs[place], device) for place in linear]), strict=True))
    return [results[place] if place in results else job() for place, job in enumerate(jobs)]


def with_rates(recipes: Sequence[AnyRecipe], data: Images) -> list[AnyRecipe]:
    """The recipes, each with a rate. Those that differ only in their seed or epochs share one search."""
    keys = [replace(recipe, seed=0, epochs=1) if isinstance(recipe, Recipe) else None for recipe in recipes]
    searches = [key for key in dict.fromkeys(keys) if key and key.lr is None]
    found = run_all([partial(search.with_rate, data) for search in searches], searches, data)
    rates: dict[Recipe | None, Recipe] = dict(zip(searches, found, strict=True))
    return [
        replace(recipe, lr=rates[key].lr) if key in rates else recipe  # type: ignore[arg-type]
        for recipe, key in zip(recipes, keys, strict=True)
    ]


def sweep(
    recipes: Sequence[AnyRecipe], data: Images, logdir: Path, checkpoints: Path | None = None, resume: bool = False
) -> list[Result]:
    """Train every recipe, with a progress bar and a TensorBoard run for each."""

    def job(recipe: AnyRecipe, label: str) -> Result:
        file = checkpoints and checkpoints / f"{'-'.join(label.split())}.safetensors"
        options = {"checkpoint": file, "resume": resume} if file else {}
        model, record = run(recipe, data, recipe.board(data, logdir, label), [ProgressBar(label, bars)], **options)
        return Result(" ".join(label.split()), recipe, model, record)

    labels, recipes = names(recipes), with_rates(recipes, data)
    with Bars(disable=data.ranks.rank > 0) as bars:
        return run_all([partial(job, *pair) for pair in zip(recipes, labels, strict=True)], recipes, data)


def by_settings(results: Iterable[Result]) -> list[list[Result]]:
    """The results in groups that differ only in their seed."""
    groups: dict[tuple[object, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(tuple((asdict(result.recipe) | {"seed": None}).values()), []).append(result)
    return list(groups.values())


def best(results: Sequence[Result], data: Images) -> Result | None:
    """The run to keep: the first seed of the settings that do best on rows held out of the training set.

    To score them, each run is repeated without those rows. Its record gains that "held_out_accuracy". The test set
    plays no part.
    """
    groups = [group for group in by_settings(results) if all(result.model is not None for result in group)]
    if len(groups) > 1:
        order = torch.randperm(len(data.train[1]), generator=torch.Generator().manual_seed(0))
        count = max(1, round(HELD_OUT * len(order)))
        held, kept = (
            tuple(tensor[rows.sort().values] for tensor in data.train) for rows in order.tensor_split([count])
        )
        rest = replace(data, train=kept)  # type: ignore[arg-type]
        rest.prepared  # noqa: B018 - once, before the threads

        def score(result: Result) -> None:
            try:
                own = data.mean_over_ranks(accuracy(result.recipe.fit(rest)[0], *held), count)
            except torchgd.DivergenceError:
                own = 0.0
            result.record["held_out_accuracy"] = own

        rivals = list(itertools.chain(*groups))
        note(f"Choosing the model to save, on {count * data.ranks.size:,} rows held out of the training set")
        run_all([partial(score, result) for result in rivals], [result.recipe for result in rivals], data)
        groups.sort(key=lambda group: -fmean(result.record["held_out_accuracy"] for result in group))
    return groups[0][0] if groups else None
