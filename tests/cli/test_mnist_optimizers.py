"""What `--optimizer` takes beyond the defaults: the other rules, and a user's own class."""

import re
import sys
from pathlib import Path

import pytest

from torchgd.experiments import comparison, optimizers
from torchgd.experiments.mnist import MnistRecipe
from torchgd.nn import Adaline

RULES = """
import torch

class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad

class Demanding(Plain):
    def __init__(self, params, lr, beta): ...
"""
SHORT = "--model logistic --epochs 1 --batch-size 50 --device cpu"


@pytest.fixture
def own_rules(cli):
    Path("my_rules.py").write_text(RULES)
    Path("unfinished.py").write_text("import not_installed_anywhere")
    yield
    sys.modules.pop("my_rules", None)


@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_each_name_makes_an_optimizer_with_its_twins_settings(name):
    momentum = 0.5 if name in optimizers.WITH_MOMENTUM else None
    recipe = MnistRecipe("adaline", optimizer=name, lr=0.1, momentum=momentum, weight_decay=0.01)
    ours, twin = (recipe.new_optimizer(Adaline(2), twin) for twin in (False, True))
    assert type(ours).__name__.lower() == name and name.startswith(type(twin).__name__.lower())
    assert [group["weight_decay"] for group in ours.param_groups] == [0.01, 0]
    for key in ("lr", "betas", "eps", "alpha", "rho"):
        assert ours.defaults.get(key) == twin.defaults.get(key)
    if momentum:
        assert momentum in (ours.defaults.get("momentum"), *ours.defaults.get("betas", ()))


def test_a_class_from_the_current_folder_trains_as_the_rule_that_it_restates(cli, few_digits, own_rules):
    own, ours = cli(f"mnist {SHORT} --optimizer my_rules:Plain --optimizer SGD --weight-decay 0 --json").json()
    assert (own["optimizer"], own["engine"], ours["optimizer"]) == ("my_rules:Plain", "autograd", "sgd")
    assert own["lr"] == ours["lr"]
    assert own["train_loss"] == pytest.approx(ours["train_loss"], rel=1e-3)


def test_a_users_class_races_without_a_twin(cli, few_digits, monkeypatch):
    monkeypatch.setattr(comparison, "GOAL_EPOCHS", 1)
    monkeypatch.setattr(comparison, "BUDGETS", (1,))
    status, out, err = cli(f"compare-optimizers {SHORT} --optimizer torchgd.optim:SGD --optimizer sgd")
    assert status == 0, err
    twins, own, race = re.split("Your optimizers.*|To a common objective", out)
    assert "optim:SGD" not in twins and "optim:SGD" in own
    first, second = re.findall(r"logistic +\S+ +(\d\.\d{4})", race)
    assert first == second


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_rules", "no package.module:Class"),
        ("my_rules.py:Plain", "without .py"),
        ("absent.rules:Plain", "no module absent.rules"),
        ("unfinished:Plain", "importing unfinished failed.*not_installed_anywhere"),
        ("my_rules:Lion", "my_rules.py has no class Lion"),
        ("torch.nn:Linear", "not a subclass"),
        ("my_rules:Demanding", "defaults for its other settings.*beta"),
        ("my_rules:Plain", "add --weight-decay 0"),
    ],
)
def test_a_class_that_cannot_be_used_is_explained(cli, own_rules, name, message):
    result = cli("mnist --optimizer", name)
    assert (result.status, result.out) == (2, "")
    assert re.search(message, result.err)
