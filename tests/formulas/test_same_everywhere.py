"""Formulas drawn from all the allowed operations give one result on every back end.

The oracle works in float64 on the formula's tree, with conditions as 0 and 1. It runs several times with a rounding
error put into each operation, and the spread of those runs is the tolerance.
"""

import math
import random
from functools import cache

import numpy as np
import pytest
import torch

from torchgd import fit
from torchgd.formulas import operations
from torchgd.formulas.losses import Loss, squared
from torchgd.formulas.rules import Rule
from torchgd.nn import LinearModel
from torchgd.optim import SGD, RuleOptimizer

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in")

ROUNDED = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "({} / {})": np.divide,
    "({} ** {})": np.power,
    "power({}, {})": np.power,
    "sqrt({})": np.sqrt,
    "exp({})": np.exp,
    "log({})": np.log,
    "log1p({})": np.log1p,
    "tanh({})": np.tanh,
    "erf({})": np.vectorize(math.erf),
}
EXACT = {
    "(-{})": np.negative,
    "abs({})": np.abs,
    "sign({})": np.sign,
    "positive_part({})": lambda x: np.maximum(x, 0),
    "maximum({}, {})": np.maximum,
    "minimum({}, {})": np.minimum,
    "where({}, {}, {})": np.where,
}
COMPARISONS = {
    "({} < {})": np.less,
    "({} <= {})": np.less_equal,
    "({} > {})": np.greater,
    "({} >= {})": np.greater_equal,
    "({} == {})": np.equal,
    "({} != {})": np.not_equal,
}
LOGIC = {"({} & {})": np.logical_and, "({} | {})": np.logical_or, "(~{})": np.logical_not}
OPERATIONS = ROUNDED | EXACT | COMPARISONS | LOGIC
CONSTANTS = ["0", "1", "2", "3", "(-1)", "0.5", "0.1", "(-0.9)"]
LR = 0.3
SEEDS = [1, 10]


def drawn(draw, template, depth):
    """A tree: an operation and its operands. A leaf is text."""
    operands = []
    for position in range(template.count("{}")):
        if template in LOGIC or (template.startswith("where") and position == 0):
            operands.append(drawn(draw, draw.choice(list(COMPARISONS | LOGIC if depth else COMPARISONS)), depth // 2))
        elif depth and draw.random() < 0.6:
            operands.append(drawn(draw, draw.choice(list(OPERATIONS)), depth - 1))
        else:
            operands.append(draw.choice(["p", "g", "p", "g", "t", "lr", *draw.sample(CONSTANTS, 3)]))
    if all(operand in CONSTANTS for operand in operands):  # Python itself would work that out
        operands[-1] = "g"
    return template, operands


def text(tree):
    return tree if isinstance(tree, str) else tree[0].format(*map(text, tree[1]))


def oracle(tree, leaves, rounded):
    if isinstance(tree, str):
        return leaves[tree]
    template, operands = tree
    result = OPERATIONS[template](*(oracle(operand, leaves, rounded) for operand in operands)).astype(float)
    return rounded(result) if template in ROUNDED else result


@cache
def case(seed, dtype):
    """The formulas as text, their inputs, and for each element its expected value and tolerance."""
    draw, rng, info = random.Random(seed), np.random.default_rng(seed), np.finfo(dtype)
    trees = [drawn(draw, template, 2) for template in OPERATIONS]
    special = [0, 1, -1, 0.5, 2, np.nan]
    p, g = (np.append(rng.normal(0, 1.5, 31), grid).astype(dtype) for grid in np.meshgrid(special, special))
    leaves = {name: np.full(len(p), float(name.strip("()"))) for name in CONSTANTS}
    leaves |= {"p": p.astype(float), "g": g.astype(float), "t": leaves["1"], "lr": LR * leaves["1"]}

    def noisy(x):
        """The last bits may be off, unless it is a whole number. Near the ends of the range anything may happen."""
        extreme = np.isfinite(x) & (x != 0) & (np.abs(np.log(np.abs(x))) > np.log(info.max) / 2)
        x = np.where(x == np.round(x), x, x * (1 + 4 * info.eps * rng.uniform(-1, 1, x.shape)))
        return np.where(extreme, rng.choice([0, 1, -1, np.nan], x.shape), x)

    with np.errstate(all="ignore"):
        expected = np.array([oracle(tree, leaves, lambda x: x) for tree in trees])
        inputs = [leaves | {name: noisy(leaves[name]) for name in ("0.1", "(-0.9)", "lr")} for _ in range(12)]
        runs = np.array([[oracle(tree, own, noisy) for tree in trees] for own in inputs])
        errors = np.where((runs == expected) | (np.isnan(runs) & np.isnan(expected)), 0, abs(runs - expected))
        tolerance = 4 * errors.max(0) + np.nan_to_num(2 * info.eps * abs(expected), posinf=0)
        assert (tolerance <= 1e3 * info.eps * np.nan_to_num(1 + abs(expected), nan=1)).mean() > 0.95
    return list(map(text, trees)), p, g, expected, tolerance


def check(texts, p, g, expected, tolerance, results):
    for formula, want, within, got in zip(texts, expected, tolerance, results, strict=True):
        assert got.dtype == p.dtype and got.shape == p.shape, formula
        with np.errstate(all="ignore"):
            same = (got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= within)
        wrong = ~same & np.isfinite(within)
        assert not wrong.any(), f"{formula} at p={p[wrong]}, g={g[wrong]} is {got[wrong]}, not {want[wrong]}"


def formula_of(texts, states=0):
    """It returns p, and then a result for each text."""
    arguments = ["p", "g", *(f"s{i}" for i in range(states)), "t", "lr"]
    return eval(f"lambda {', '.join(arguments)}: (p, {', '.join(texts)})", vars(operations) | {"__name__": __name__})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rule_on_each_back_end(back_end, seed, dtype):
    texts, p, g, *_ = case(seed, dtype)
    rule = Rule(formula_of(texts, len(texts)), state=tuple(map(str, range(len(texts)))))

    class Drawn(RuleOptimizer):
        def rule(self, group):
            return rule

    params = [torch.tensor(half, device=back_end.device) for half in np.array_split(p, 2)]
    for own, half in zip(params, np.array_split(g, 2), strict=True):
        own.grad = own.new_tensor(half)
    lr = torch.tensor(LR, dtype=torch.float64, device=back_end.device) if seed % 2 else LR
    optimizer = Drawn(params, {"lr": lr, "fused": back_end.fused, "capturable": True})
    optimizer.step()
    results = [torch.cat([optimizer.state[own][name] for own in params]).cpu().numpy() for name in rule.state]
    check(*case(seed, dtype), results)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_on_arrays_and_tensors(convert, seed, dtype):
    texts, p, g, *_ = case(seed, dtype)
    results = operations.evaluate(formula_of(texts), convert(p), convert(g), 1, LR)
    check(*case(seed, dtype), map(np.asarray, results[1:]))


def test_a_loss_on_each_back_end(back_end):
    """Its slope adds up the formulas. Each row has a feature of its own, so one step shows the slope at each score."""
    draw = random.Random(0)
    texts = [text(drawn(draw, template, 1)) for template in OPERATIONS]
    terms = formula_of(texts)

    def slope(z, y):
        return sum(operations.where(abs(term) < 100, term, 0) for term in terms(z, y, z - y, z * y))

    model = LinearModel(Loss(squared, slope), 8, 3, dtype=torch.float64, device=back_end.device)
    z, y = torch.randn(2, 8, 3, dtype=torch.float64)
    model.weight.data.copy_(z.T)
    optimizer = SGD(model.parameters(), 1e-3, fused=back_end.fused)
    fit(model, optimizer, torch.eye(8, dtype=torch.float64), y, 1, 8, reduction="sum")
    found = (z - model.weight.detach().cpu().T) / 1e-3
    np.testing.assert_allclose(found, operations.evaluate(slope, z.numpy(), y.numpy()), rtol=1e-9, atol=1e-9)
