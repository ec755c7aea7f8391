"""A grid of MNIST runs: making it, running them side by side, choosing the best, and the table of their results."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, TypeVar

import torch

import torchgd
from torchgd.backends.cuda.streams import on_own_stream
from torchgd.experiments.mnist import LINEAR_MODULES, MODELS, Images, MnistRecipe, Result, accuracy, run, setting_text
from torchgd.experiments.optimizers import WITH_MOMENTUM
from torchgd.report.progress import Bars
from torchgd.report.terminal import Section, note
from torchgd.runtime import devices
from torchgd.runtime.parallel import thread_count
from torchgd.training.sweeps import side_by_side

SETTINGS = ("loss", "hidden", "C", "epochs", "batch_size", "lr", "momentum", "weight_decay", "seed")
HEADINGS = {"batch_size": "batch", "weight_decay": "decay", "lr": "rate"}  # in tables, for those with a shorter name
TEXT_COLUMNS = ("model", "optimizer", "loss")  # the columns that hold no numbers
HELD_OUT = 1 / 6  # of the training rows: for MNIST the customary 10,000
MOST_RUNS = 10_000
ROWS_PER_THREAD = 32  # a step gains from another thread only if each gets about this many rows of the batch
T = TypeVar("T")


def _applies(setting: str, model: str, optimizer: str) -> bool:
    if model not in MODELS:
        return setting in ("C", "seed")
    if setting == "loss":
        return model == "svm"
    if setting == "hidden":
        return model == "mlp"
    if setting == "momentum":
        return optimizer in WITH_MOMENTUM
    return setting != "C"


def grid(values: Mapping[str, Sequence[Any]]) -> list[MnistRecipe]:
    """Every combination, once. A setting multiplies only the runs that it applies to.

    Args:
        values: those to try for "model", "optimizer" and each of SETTINGS.
    """
    recipes = []
    for model, optimizer in itertools.product(values["model"], values["optimizer"]):
        plain = MnistRecipe(model, optimizer=optimizer) if model in MODELS else MnistRecipe(model)
        axes = {name: values[name] for name in SETTINGS if _applies(name, model, optimizer)}
        combinations = itertools.islice(itertools.product(*axes.values()), MOST_RUNS + 1)
        recipes += [replace(plain, **dict(zip(axes, chosen, strict=True))) for chosen in combinations]
    recipes = list(dict.fromkeys(recipes))
    if len(recipes) > MOST_RUNS:
        raise ValueError(f"these options make more than {MOST_RUNS:,} runs")
    return recipes


def varied(recipes: Sequence[MnistRecipe]) -> list[str]:
    """The settings that were given several values."""
    return [name for name in SETTINGS if len({getattr(recipe, name) for recipe in recipes} - {None}) > 1]


def run_names(recipes: Sequence[MnistRecipe]) -> list[str]:
    """Each run's model and optimizer, and the settings in which the runs differ, aligned in columns."""
    settings = varied(recipes)
    rows = []
    for recipe in recipes:
        row = [recipe.model, recipe.optimizer if recipe.has_optimizer else ""]
        for name in settings:
            value = getattr(recipe, name)
            row.append("" if value is None else f"{name}={setting_text(value)}")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.ljust, row, widths)) for row in rows]


def gradient_reports(recipes: Iterable[MnistRecipe], data: Images) -> dict[str, torchgd.GradientReport]:
    """The gradient check of each model that an optimizer trains, once for each loss or shape, by name."""
    reports = {}
    for recipe in recipes:
        name = recipe.model
        if recipe.hidden:
            name += f", hidden {setting_text(recipe.hidden)}"
        elif recipe.loss not in (None, "hinge"):
            name += f", {recipe.loss}"
        if recipe.has_optimizer and name not in reports:
            reports[name] = torchgd.gradcheck(recipe.new_model(data), *data.train)
    return reports


def saving_on_cuda(recipes: Sequence[MnistRecipe], shape: Sequence[int], classes: int = 10) -> float:
    """The seconds that CUDA is expected to save on images of this shape, beside runs that share the CPU's threads.

    Only the kernel SVM, and linear models in batches of several rows, are known to gain.
    """
    rows, pixels = shape
    kernel_runs = sum(not recipe.has_optimizer for recipe in recipes)
    saving = kernel_runs * devices.KERNEL_SOLVER.saving(rows * rows * pixels)
    linear = [recipe for recipe in recipes if recipe.model in LINEAR_MODULES]
    if linear:
        epochs = sum(recipe.epochs or 0 for recipe in linear if recipe.batch_size != 1)
        at_once = min(len(linear), thread_count(), 3)  # more gain little, since their reports share one interpreter
        saving += devices.EPOCHS.saving(epochs * rows * pixels * classes / at_once)
    return saving


def run_all(jobs: Sequence[Callable[[], T]], recipes: Sequence[MnistRecipe], data: Images) -> list[T]:
    """Each recipe's job. Descents go side by side, a thread each, unless one at a time keeps more threads busy."""
    descents = [place for place, recipe in enumerate(recipes) if recipe.has_optimizer]
    useful_threads = max((recipe.batch_size or 0 for recipe in recipes), default=0) // ROWS_PER_THREAD
    results: dict[int, T] = {}
    threads_for_one = min(thread_count(), useful_threads)
    if data.ranks.size == 1 and len(descents) >= max(2, threads_for_one):
        device = data.train[0].device
        together = side_by_side([on_own_stream(jobs[place], device) for place in descents])
        results = dict(zip(descents, together, strict=True))
    return [results[place] if place in results else job() for place, job in enumerate(jobs)]


def with_rates(recipes: Sequence[MnistRecipe], data: Images) -> list[MnistRecipe]:
    """The recipes, with a rate for each optimizer. Those that differ only in their seed share one search."""
    keys = [replace(recipe, seed=0) for recipe in recipes]
    searches = [key for key in dict.fromkeys(keys) if key.has_optimizer and key.lr is None]
    found = run_all([partial(search.suggested_lr, data) for search in searches], searches, data)
    rates = dict(zip(searches, found, strict=True))
    return [replace(recipe, lr=rates.get(key, recipe.lr)) for recipe, key in zip(recipes, keys, strict=True)]


def sweep(
    recipes: Sequence[MnistRecipe], data: Images, logdir: Path, checkpoints: Path | None, resume: bool
) -> list[Result]:
    """Check the models' gradients, and train every recipe."""
    for name, report in gradient_reports(recipes, data).items():
        if not report.ok:
            raise RuntimeError(f"the gradient check of {name} failed.\n{report}")
        note(f"{name}: the gradient check passed")

    def job(recipe: MnistRecipe, label: str) -> Result:
        if checkpoints is None:
            return run(recipe, label, data, logdir, bars)
        stem = "-".join(label.split()).replace(":", ".")  # Windows allows no colon
        return run(recipe, label, data, logdir, bars, checkpoint=checkpoints / f"{stem}.safetensors", resume=resume)

    labels = run_names(recipes)
    recipes = with_rates(recipes, data)
    with Bars(disable=data.ranks.rank > 0) as bars:
        return run_all([partial(job, *pair) for pair in zip(recipes, labels, strict=True)], recipes, data)


def _by_settings(results: Iterable[Result]) -> list[list[Result]]:
    """The results in groups that differ only in their seed."""
    groups: dict[MnistRecipe, list[Result]] = {}
    for result in results:
        groups.setdefault(replace(result.recipe, seed=0), []).append(result)
    return list(groups.values())


def _mean(group: Iterable[Result], key: str) -> float:
    return fmean(result.record[key] for result in group)


def best(results: Sequence[Result], data: Images) -> Result | None:
    """The run to keep: the first seed of the settings that do best on rows held out of the training set.

    To score them, each run is repeated without those rows. Its record gains that "held_out_accuracy". The test set
    plays no part.
    """
    groups = [group for group in _by_settings(results) if all(result.model is not None for result in group)]
    if not groups:
        return None
    if len(groups) == 1:
        return groups[0][0]
    X, y = data.train
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    count = max(1, round(HELD_OUT * len(y)))
    held = order[:count].sort().values
    kept = order[count:].sort().values
    rest = replace(data, train=(X[kept], y[kept]))
    rest.prepared  # noqa: B018 - once, before the threads

    def score(result: Result) -> None:
        try:
            model, _ = result.recipe.fit(rest)
        except torchgd.DivergenceError:
            result.record["held_out_accuracy"] = 0.0
        else:
            result.record["held_out_accuracy"] = data.mean_over_ranks(accuracy(model, X[held], y[held]), count)

    candidates = list(itertools.chain(*groups))
    note(f"Choosing the model to save, on {count * data.ranks.size:,} rows held out of the training set")
    run_all([partial(score, result) for result in candidates], [result.recipe for result in candidates], data)
    return max(groups, key=lambda group: _mean(group, "held_out_accuracy"))[0]


def mean_and_spread(values: Sequence[float], style: str) -> str:
    """The mean, and for several values their standard deviation.

    >>> mean_and_spread([0.91, 0.93], ".1%"), mean_and_spread([2], ".1f")
    ('92.0% ± 1.4', '2.0')
    """
    mean = format(fmean(values), style)
    if len(values) == 1:
        return mean
    spread = format(stdev(values), style).removesuffix("%")
    return f"{mean} ± {spread}"


def setting_cells(recipe: MnistRecipe, shown: Iterable[str]) -> dict[str, str]:
    """The cells that begin a run's row in a table."""
    cells = {}
    for name in ("model", "optimizer", *shown):
        value = getattr(recipe, name)
        heading = HEADINGS.get(name, name)
        if value is None:
            cells[heading] = ""
        else:
            cells[heading] = f"{value:g}" if isinstance(value, float) else setting_text(value)
    return cells


def table(results: Sequence[Result], varied: Sequence[str]) -> Section:
    """A row for each setting, with the means over its seeds. With every spread, it would not fit a terminal."""
    groups = _by_settings(results)
    shown = [name for name in varied if name not in ("lr", "seed")] + ["lr"]
    rows = []
    for group in groups:
        row = setting_cells(group[0].recipe, shown)
        if diverged := sum(result.model is None for result in group):
            row["train loss"] = "diverged" if diverged == len(group) else f"{diverged} of {len(group)} diverged"
        else:
            row["train loss"] = f"{_mean(group, 'train_loss'):.4f}"
            row["train acc."] = f"{_mean(group, 'train_accuracy'):.2%}"
            if "held_out_accuracy" in group[0].record:
                row["held out"] = f"{_mean(group, 'held_out_accuracy'):.2%}"
            row["test acc."] = mean_and_spread([result.record["test_accuracy"] for result in group], ".2%")
            row["seconds"] = f"{_mean(group, 'train_seconds'):.2f}"
        rows.append(row)

    title = results[0].record["dataset"]
    if descent := next((result.record for result in results if result.recipe.has_optimizer), None):
        fixed = [name for name in ("epochs", "batch_size") if name not in varied]
        title += "".join(f", {name.replace('_', ' ')}: {descent[name]}" for name in fixed)
    if "seed" in varied:
        title += f"; mean ± standard deviation over {len(groups[0])} seeds"
    return Section(title, rows, TEXT_COLUMNS)
