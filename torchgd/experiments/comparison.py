"""Optimizers compared: each with its twin from torch.optim, and with one another on the way to a common objective."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, log10
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

from torchgd import DivergenceError
from torchgd.experiments.mnist import Images, MnistRecipe, Module, Record, Result, run, weights_and_biases
from torchgd.experiments.optimizers import TWINS
from torchgd.experiments.sweep import TEXT_COLUMNS, mean_and_spread, run_all, run_names, setting_cells, with_rates
from torchgd.report.terminal import Section, note
from torchgd.training.rates import PER_DECADE

# Whose optimizer, and on which engine. The first is the reference for the others.
CONTENDERS = (("torch.optim", "autograd"), ("torchgd", "autograd"), ("torchgd", "auto"))
WITHOUT_TWIN = (("user", "autograd"), ("user", "auto"))  # for an optimizer that the user names by its class
BUDGETS = (1, 2, 3, 4, 6, 8, 10, 15, 20, 30)  # of epochs
GOAL_EPOCHS = 10
GOAL_SLACK = 0.02  # the goal is this share above the least objective of any optimizer in GOAL_EPOCHS
SEEDS = 3  # in a row, when only one is given


def compare(recipes: Sequence[MnistRecipe], data: Images, logdir: Path) -> list[list[Result]]:
    """The results of each recipe's contenders.

    The last one's record gains "to_objective", unless an earlier recipe differs only in its epochs, rate or seed.
    """
    rated = with_rates(recipes, data)
    contests = [_contest(recipe, name, data, logdir) for recipe, name in zip(rated, run_names(recipes), strict=True)]

    seeds = list(dict.fromkeys(recipe.seed for recipe in recipes))
    if len(seeds) == 1:
        seeds = [seeds[0] + i for i in range(SEEDS)]
    record_by_recipe: dict[MnistRecipe, Record] = {}
    for *_, ours in contests:
        record_by_recipe.setdefault(replace(ours.recipe, epochs=GOAL_EPOCHS, lr=None, seed=seeds[0]), ours.record)
    note("Finding each optimizer's best rate, and the epochs that it needs to reach a common objective")
    found = _to_common_objective(with_rates(list(record_by_recipe), data), seeds, data)
    for record, to_objective in zip(record_by_recipe.values(), found, strict=True):
        record["to_objective"] = to_objective
    return contests


def _contest(recipe: MnistRecipe, name: str, data: Images, logdir: Path) -> list[Result]:
    """Run every contender, and add to each one's record how it stands against the reference."""
    results = []
    contenders = CONTENDERS if recipe.optimizer in TWINS else WITHOUT_TWIN
    for library, engine in contenders:
        twin = library == "torch.optim"
        # An untimed start, so that no contender is charged for loading or compiling code. A few batches do for
        # autograd, but the compiled code depends on the number of rows.
        X, y = (tensor[: 16 * (recipe.batch_size or 1)] for tensor in data.train)
        rows = replace(data, train=(X, y)) if engine == "autograd" else data
        _, start = replace(recipe, lr=0.0, epochs=1).fit(rows, twin=twin, engine=engine)

        results.append(run(recipe, f"{name} {library:<11} {start.engine:<8}", data, logdir, twin=twin, engine=engine))
        reference = results[0]
        own = results[-1]
        own.record.update(library=library, engine=start.engine, max_weight_difference=None, speedup=None)
        if isinstance(reference.model, Module) and isinstance(own.model, Module):
            gaps = parameters_to_vector(own.model.parameters()) - parameters_to_vector(reference.model.parameters())
            own.record["max_weight_difference"] = gaps.abs().max().item()
            own.record["speedup"] = reference.record["train_seconds"] / own.record["train_seconds"]
    return results


class _RateTuner:
    """One optimizer's fits to a model, at any budget of epochs and rate. The rate falls to zero over the budget."""

    def __init__(self, recipe: MnistRecipe, data: Images) -> None:
        self._recipe = recipe
        self._data = data
        self._objectives: dict[MnistRecipe, float] = {}
        self._best_exponents: dict[int, int] = {}  # by budget: the k of the best rate 10^(k/PER_DECADE)
        self._latest_exponent = round(PER_DECADE * log10(recipe.lr or 1))

    @torch.no_grad()
    def objective(self, recipe: MnistRecipe) -> float:
        """The mean loss on the training set plus weight_decay/2·‖w‖², at the end of a fit."""
        if recipe not in self._objectives:
            try:
                model, _ = recipe.fit(self._data)
                assert isinstance(model, Module) and recipe.weight_decay is not None
                weights, _ = weights_and_biases(model)
                penalty = recipe.weight_decay / 2 * sum(weight.square().sum() for weight in weights)
                value = float(model.loss(*self._data.train) + penalty)
            except DivergenceError:
                value = inf
            self._objectives[recipe] = value
        return self._objectives[recipe]

    def tuned(self, epochs: int) -> MnistRecipe:
        """The recipe for this budget at its best rate, found by walking downhill from the last budget's."""

        def at(exponent: int) -> MnistRecipe:
            return replace(self._recipe, epochs=epochs, lr=float(f"{10 ** (exponent / PER_DECADE):.2g}"))

        if epochs not in self._best_exponents:
            exponent = self._latest_exponent
            for direction in (-1, 1):
                while self.objective(at(exponent + direction)) < self.objective(at(exponent)):
                    exponent += direction
            self._best_exponents[epochs] = exponent
            self._latest_exponent = exponent
        return at(self._best_exponents[epochs])

    def least_objective(self) -> float:
        return self.objective(self.tuned(GOAL_EPOCHS))

    def shortest(self, goal: float, seeds: Sequence[int]) -> list[MnistRecipe | None]:
        """For each seed, the tuned recipe with the fewest epochs that ends at the goal or below."""

        def first_to_arrive(seed: int) -> MnistRecipe | None:
            for epochs in BUDGETS:
                recipe = replace(self.tuned(epochs), seed=seed)
                if self.objective(recipe) <= goal:
                    return recipe
            return None

        return [first_to_arrive(seed) for seed in seeds]


def _to_common_objective(recipes: Sequence[MnistRecipe], seeds: Sequence[int], data: Images) -> list[Record]:
    """What each recipe's optimizer needs to reach a goal that it shares with the others for the same objective.

    Args:
        recipes: with the rates to start the search from. The rates are tuned with their own seed.

    Returns:
        For each recipe the "goal" and the "seeds", and for each seed the "epochs", "lr" and "seconds", or None.
    """
    tuners = [_RateTuner(recipe, data) for recipe in recipes]
    problems = [(recipe.model, recipe.loss, recipe.hidden, recipe.weight_decay) for recipe in recipes]
    least = dict.fromkeys(problems, inf)
    objectives = run_all([tuner.least_objective for tuner in tuners], recipes, data)
    for problem, objective in zip(problems, objectives, strict=True):
        least[problem] = min(least[problem], objective)
    goals = [(1 + GOAL_SLACK) * least[problem] for problem in problems]
    jobs = [partial(tuner.shortest, goal, seeds) for tuner, goal in zip(tuners, goals, strict=True)]
    return [
        {
            "goal": goal,
            "seeds": list(seeds),
            "epochs": [recipe.epochs if recipe else None for recipe in shortest],
            "lr": [recipe.lr if recipe else None for recipe in shortest],
            "seconds": [_seconds(recipe, data) if recipe else None for recipe in shortest],
        }
        for goal, shortest in zip(goals, run_all(jobs, recipes, data), strict=True)
    ]


def _seconds(recipe: MnistRecipe, data: Images) -> float:
    """Timed afresh and alone, since the search ran its fits side by side."""
    _, history = recipe.fit(data)
    return history.seconds[-1]


def tables(contests: Sequence[Sequence[Result]], varied: Sequence[str]) -> Iterator[Section]:
    """Each contender against its reference, and then the optimizers against one another."""

    def beside_reference(title: str, pairs: Sequence[Sequence[Result]], headings: tuple[str, str]) -> Section:
        rows = [
            setting_cells(reference.recipe, varied) | _pair_cells(reference.record, other.record, headings)
            for reference, other in pairs
        ]
        engines = " or ".join(sorted({other.record["engine"] for _, other in pairs}))
        return Section(title.format(engines), rows, TEXT_COLUMNS)

    with_twin = [contest for contest in contests if len(contest) == len(CONTENDERS)]
    yield beside_reference(
        "The optimizers alone: ours and torch.optim's, both on the {} engine",
        [(twin, on_autograd) for twin, on_autograd, _ in with_twin],
        ("torch", "ours"),
    )
    yield beside_reference(
        "The engine's gain: ours on the {} engine, torch.optim's on autograd",
        [(twin, quickest) for twin, _, quickest in with_twin],
        ("torch", "ours"),
    )
    yield beside_reference(
        "Your optimizers: on autograd, and on the engine that fit picks ({})",
        [contest for contest in contests if len(contest) == len(WITHOUT_TWIN)],
        ("autograd", "picked"),
    )

    shown = [name for name in varied if name not in ("epochs", "lr", "seed")]
    found = {ours.recipe: ours.record["to_objective"] for *_, ours in contests if "to_objective" in ours.record}
    rows = [setting_cells(recipe, shown) | _objective_cells(to_objective) for recipe, to_objective in found.items()]
    seeds = len(found[contests[0][-1].recipe]["seeds"])
    goal = f"within {GOAL_SLACK:.0%} of the best in {GOAL_EPOCHS} epochs"
    yield Section(f"To a common objective, {goal}, over {seeds} seeds", rows, TEXT_COLUMNS)


def _pair_cells(reference: Record, other: Record, headings: tuple[str, str]) -> dict[str, str]:
    if other["speedup"] is None:
        return {"largest\nweight\ndiff.": "diverged"}
    first, second = headings
    return {
        "largest\nweight\ndiff.": f"{other['max_weight_difference']:.1e}",
        f"test acc.\n{first}": f"{reference['test_accuracy']:.2%}",
        f"test acc.\n{second}": f"{other['test_accuracy']:.2%}",
        f"time\n{first}": f"{reference['train_seconds']:.2f}s",
        f"time\n{second}": f"{other['train_seconds']:.2f}s",
        "gain": f"{other['speedup']:.1f}x",
    }


def _objective_cells(to_objective: Record) -> dict[str, str]:
    cells = {"objective": f"{to_objective['goal']:.4f}"}
    if missed := to_objective["epochs"].count(None):
        some = "" if missed == len(to_objective["seeds"]) else f" ({missed} of {len(to_objective['seeds'])} seeds)"
        return cells | {"best rate": "", "epochs": f"over {BUDGETS[-1]}{some}"}
    return cells | {
        "best rate": f"{to_objective['lr'][0]:g}",
        "epochs": mean_and_spread(to_objective["epochs"], ".1f"),
        "seconds": mean_and_spread(to_objective["seconds"], ".3f"),
    }
