"""Optimizers compared: each with its twin from torch.optim, and with one another on the way to a common objective."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, log10
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

from torchgd import DivergenceError
from torchgd.experiments.mnist import Images, Recipe, Record, Result, run
from torchgd.experiments.sweep import WORDS, mean_and_spread, names, run_all, setting_cells, with_rates
from torchgd.nn import LinearModel
from torchgd.report.terminal import Section, note
from torchgd.training.rates import PER_DECADE

# Whose optimizer, and on which engine. The first is the reference for the others.
CONTENDERS = (("torch.optim", "autograd"), ("torchgd", "autograd"), ("torchgd", "auto"))
BUDGETS = (1, 2, 3, 4, 6, 8, 10, 15, 20, 30)  # of epochs
GOAL_EPOCHS, GOAL_SLACK = 10, 0.02  # the goal is this share above the least objective of any optimizer in that many
SEEDS = 3  # in a row, when only one is given


def compare(recipes: Sequence[Recipe], data: Images, logdir: Path) -> list[list[Result]]:
    """The results of each recipe's contenders.

    The last one's record gains "to_objective", unless an earlier recipe differs only in its epochs, rate or seed.
    """
    rated = with_rates(recipes, data)
    contests = [_beside_twin(recipe, name, data, logdir) for recipe, name in zip(rated, names(recipes), strict=True)]

    seeds = list(dict.fromkeys(recipe.seed for recipe in recipes))
    seeds = seeds if len(seeds) > 1 else [seeds[0] + i for i in range(SEEDS)]
    rivals: dict[Recipe, Record] = {}
    for *_, ours in contests:
        rivals.setdefault(replace(ours.recipe, epochs=None, lr=None, seed=seeds[0]), ours.record)
    note("Finding each optimizer's best rate, and the epochs that it needs to reach a common objective")
    found = _to_common_objective(with_rates(list(rivals), data), seeds, data)
    for record, needs in zip(rivals.values(), found, strict=True):
        record["to_objective"] = needs
    return contests


def _beside_twin(recipe: Recipe, name: str, data: Images, logdir: Path) -> list[Result]:
    """Run every contender, and add to each one's record how it stands against the reference."""
    results = []
    for library, engine in CONTENDERS:
        twin = library == "torch.optim"
        # An untimed start, so that no contender is charged for loading or compiling code. A few batches do for
        # autograd, but the compiled code depends on the number of rows.
        X, y = (tensor[: 16 * (recipe.batch_size or 1)] for tensor in data.train)
        rows = replace(data, train=(X, y)) if engine == "autograd" else data
        _, start = replace(recipe, lr=0.0, epochs=1).fit(rows, twin=twin, engine=engine)

        results.append(run(recipe, f"{name} {library:<11} {start.engine:<8}", data, logdir, twin=twin, engine=engine))
        reference, own = results[0], results[-1]
        own.record.update(library=library, engine=start.engine, max_weight_difference=None, speedup=None)
        if isinstance(reference.model, LinearModel) and isinstance(own.model, LinearModel):
            gaps = parameters_to_vector(own.model.parameters()) - parameters_to_vector(reference.model.parameters())
            own.record["max_weight_difference"] = gaps.abs().max().item()
            own.record["speedup"] = reference.record["train_seconds"] / own.record["train_seconds"]
    return results


class _Tuner:
    """One optimizer's fits to a model, at any budget of epochs and rate. The rate falls to zero over the budget."""

    def __init__(self, recipe: Recipe, data: Images) -> None:
        self._recipe, self._data = recipe, data
        self._objectives: dict[Recipe, float] = {}
        self._best_steps: dict[int, int] = {}  # by budget: the k of the best rate 10^(k/PER_DECADE)
        self._latest_step = round(PER_DECADE * log10(recipe.lr or 1))

    @torch.no_grad()
    def objective(self, recipe: Recipe) -> float:
        """The mean loss on the training set plus weight_decay/2·‖w‖², at the end of a fit."""
        if recipe not in self._objectives:
            try:
                model, _ = recipe.fit(self._data)
                assert isinstance(model, LinearModel) and recipe.weight_decay is not None
                value = float(model.loss(*self._data.train) + recipe.weight_decay / 2 * model.weight.square().sum())
            except DivergenceError:
                value = inf
            self._objectives[recipe] = value
        return self._objectives[recipe]

    def tuned(self, epochs: int) -> Recipe:
        """The recipe for this budget at its best rate, found by walking downhill from the last budget's."""

        def at(step: int) -> Recipe:
            return replace(self._recipe, epochs=epochs, lr=float(f"{10 ** (step / PER_DECADE):.2g}"))

        if epochs not in self._best_steps:
            step = self._latest_step
            for direction in (-1, 1):
                while self.objective(at(step + direction)) < self.objective(at(step)):
                    step += direction
            self._best_steps[epochs] = self._latest_step = step
        return at(self._best_steps[epochs])

    def least(self) -> float:
        return self.objective(self.tuned(GOAL_EPOCHS))

    def shortest(self, goal: float, seeds: Sequence[int]) -> list[Recipe | None]:
        """For each seed, the tuned recipe with the fewest epochs that ends at the goal or below."""
        fits = ((replace(self.tuned(epochs), seed=seed) for epochs in BUDGETS) for seed in seeds)
        return [next((recipe for recipe in own if self.objective(recipe) <= goal), None) for own in fits]


def _to_common_objective(recipes: Sequence[Recipe], seeds: Sequence[int], data: Images) -> list[Record]:
    """What each recipe's optimizer needs to reach a goal that it shares with the others for the same objective.

    Args:
        recipes: with the rates to start the search from. The rates are tuned with their own seed.

    Returns:
        For each recipe the "goal" and the "seeds", and for each seed the "epochs", "lr" and "seconds", or None.
    """
    tuners = [_Tuner(recipe, data) for recipe in recipes]
    problems = [(recipe.model, recipe.loss, recipe.weight_decay) for recipe in recipes]
    least = list(zip(problems, run_all([tuner.least for tuner in tuners], recipes, data), strict=True))
    goals = [(1 + GOAL_SLACK) * min(value for other, value in least if other == problem) for problem in problems]
    jobs = [partial(tuner.shortest, goal, seeds) for tuner, goal in zip(tuners, goals, strict=True)]
    return [
        {
            "goal": goal,
            "seeds": list(seeds),
            "epochs": [fit and fit.epochs for fit in fits],
            "lr": [fit and fit.lr for fit in fits],
            "seconds": [fit and fit.fit(data)[1].seconds[-1] for fit in fits],  # timed afresh, one at a time
        }
        for goal, fits in zip(goals, run_all(jobs, recipes, data), strict=True)
    ]


def tables(contests: Sequence[Sequence[Result]], varied: Sequence[str]) -> Iterator[Section]:
    """Each of our two contenders against the twin, and then the optimizers against one another."""
    titles = (
        "The optimizers alone: ours and torch.optim's, both on the autograd engine",
        f"The engine's gain: ours on the {contests[0][-1].record['engine']} engine, torch.optim's on autograd",
    )
    for place, title in enumerate(titles, 1):
        rows = [
            setting_cells(own[0].recipe, varied) | _twin_cells(own[0].record, own[place].record) for own in contests
        ]
        yield Section(title, rows, WORDS)

    shown = [name for name in varied if name not in ("epochs", "lr", "seed")]
    found = {ours.recipe: ours.record["to_objective"] for *_, ours in contests if "to_objective" in ours.record}
    rows = [setting_cells(recipe, shown) | _objective_cells(needs) for recipe, needs in found.items()]
    seeds = len(found[contests[0][-1].recipe]["seeds"])
    goal = f"within {GOAL_SLACK:.0%} of the best in {GOAL_EPOCHS} epochs"
    yield Section(f"To a common objective, {goal}, over {seeds} seeds", rows, WORDS)


def _twin_cells(twin: Record, ours: Record) -> dict[str, str]:
    if ours["speedup"] is None:
        return {"largest\nweight\ndiff.": "diverged"}
    return {
        "largest\nweight\ndiff.": f"{ours['max_weight_difference']:.1e}",
        "test acc.\ntorch": f"{twin['test_accuracy']:.2%}",
        "test acc.\nours": f"{ours['test_accuracy']:.2%}",
        "time\ntorch": f"{twin['train_seconds']:.2f}s",
        "time\nours": f"{ours['train_seconds']:.2f}s",
        "gain": f"{ours['speedup']:.1f}x",
    }


def _objective_cells(needs: Record) -> dict[str, str]:
    cells = {"objective": f"{needs['goal']:.4f}"}
    if missed := needs["epochs"].count(None):
        some = "" if missed == len(needs["seeds"]) else f" ({missed} of {len(needs['seeds'])} seeds)"
        return cells | {"best rate": "", "epochs": f"over {BUDGETS[-1]}{some}"}
    return cells | {
        "best rate": f"{needs['lr'][0]:g}",
        "epochs": mean_and_spread(needs["epochs"], ".1f"),
        "seconds": mean_and_spread(needs["seconds"], ".3f"),
    }
