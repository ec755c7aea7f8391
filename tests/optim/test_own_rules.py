"""What `RuleOptimizer` does for a user's own rule."""

import pytest
import torch
from torch.testing import assert_close

from torchgd import fit, gradcheck, optim
from torchgd.formulas.losses import Loss
from torchgd.formulas.operations import maximum, minimum, sign, where
from torchgd.formulas.rules import Rule
from torchgd.nn import LinearModel

TUNING = {"scale": 1.0}


def optimizer_class(rule, start=0.0):
    class Own(optim.RuleOptimizer):
        def __init__(self, params, lr=0.1, **options):
            super().__init__(params, {"lr": lr, **options})

        def rule(self, group):
            return rule if not group.get("plain") else optim.SGD.rule(self, {"momentum": 0})

        def initial_state(self, group):
            return start

    return Own


def ones(back_end):
    p = torch.ones(3, dtype=torch.float64, device=back_end.device)
    p.grad = torch.ones_like(p)
    return p


def rprop(p, g, previous, size):
    agreement = sign(g * previous)
    size = minimum(maximum(size * where(agreement > 0, 1.2, where(agreement < 0, 0.5, 1)), 1e-6), 50)
    g = where(agreement < 0, 0, g)
    return p - size * sign(g), g, size


RPROP = Rule(rprop, state=("prev", "step_size"))


def test_each_state_starts_at_its_own_value(back_end):
    p, twin = ones(back_end), ones(back_end)
    ours = optimizer_class(RPROP, {"step_size": 0.01})([p], fused=back_end.fused)
    theirs = torch.optim.Rprop([twin], lr=0.01)
    for _ in range(6):
        p.grad = twin.grad = torch.randn(3, dtype=torch.float64).to(p.device)
        ours.step()
        theirs.step()
    assert_close(p, twin, rtol=1e-14, atol=0)
    with pytest.raises(ValueError, match="'stepsize', which is not in the rule's state"):
        optimizer_class(RPROP, {"stepsize": 0.01})([p]).step()


def test_a_state_may_become_another_as_it_was(back_end):
    delayed = Rule(lambda p, g, older, last, lr: (p - lr * older, last, g + 0 * p), state=("older", "last"))
    optimizer = optimizer_class(delayed)([p := ones(back_end)], fused=back_end.fused)
    for _ in range(3):
        optimizer.step()
    assert p.tolist() == pytest.approx([0.9] * 3)


SCALED = Rule(lambda p, g, lr: (p - lr * TUNING["scale"] * g,))


SCALE = 1.0


def scaled(g):
    return SCALE * g


@pytest.mark.parametrize("rule", [SCALED, Rule(lambda p, g, lr: (p - lr * scaled(g),))], ids=["entry", "number"])
def test_a_rule_follows_a_global_that_changes(back_end, monkeypatch, rule):
    optimizer = optimizer_class(rule)([p := ones(back_end)], fused=back_end.fused)
    for scale in (1.0, 1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(TUNING, "scale", scale)
        optimizer.step()
    assert p.tolist() == pytest.approx([0.5] * 3)


def test_a_fit_follows_globals_that_change(back_end, monkeypatch):
    """The loss's slope and the rule both read it. It changes between the epochs, and so between the fits."""
    loss = Loss(lambda z, y: TUNING["scale"] * (z - y) * (z - y), lambda z, y: 2 * TUNING["scale"] * (z - y))
    X, y = torch.randn(8, 3, dtype=torch.float64), torch.randn(8, dtype=torch.float64)
    monkeypatch.setitem(TUNING, "scale", 1.0)
    for kind, scales in ((optimizer_class(SCALED), (1.0, 0.5)), (optim.SGD, (0.5, 1.0))):
        weights = []
        for engine in ("auto", "autograd"):
            TUNING["scale"] = scales[0]
            model = LinearModel(loss, 3, dtype=torch.float64, device=back_end.device)
            optimizer = kind(model.parameters(), 0.1, fused=back_end.fused and engine == "auto")

            def change(run, scale=scales[1]):
                TUNING["scale"] = scale

            fit(model, optimizer, X, y, 2, 4, engine=engine, callbacks=[change])
            weights.append(model.weight)
        assert_close(*weights, rtol=1e-12, atol=0)


def pinball(z, y):
    return where(y > z, 0.9, -0.1) * (y - z)


@pytest.mark.parametrize(
    "loss",
    [
        Loss(lambda z, y: (0.1 + 0.8 * (y > z)) * (z - y) ** 2, lambda z, y: 2 * (0.1 + 0.8 * (y > z)) * (z - y)),
        Loss(pinball, lambda z, y: where(y > z, -0.9, 0.1)),
        Loss(pinball, lambda z, y: (z >= y) - 0.9),
    ],
    ids=["expectile", "where", "comparison"],
)
def test_comparisons_and_constants_in_a_loss_keep_its_precision(back_end, loss):
    X, y = torch.randn(8, 3, dtype=torch.float64), torch.randn(8, 2, dtype=torch.float64)
    weights = []
    for engine in ("auto", "autograd"):
        model = LinearModel(loss, 3, 2, dtype=torch.float64, device=back_end.device)
        fit(model, optim.SGD(model.parameters(), 0.1, fused=back_end.fused), X, y, 2, 4, engine=engine)
        weights.append(model.weight)
    assert_close(*weights, rtol=1e-13, atol=1e-15)
    if back_end.name == "numba":
        assert gradcheck(model, X, y).ok


def test_a_misspelt_setting_is_refused():
    kind = optimizer_class(Rule(lambda p, g, lr, boost: (p - lr * boost * g,)))
    params = [torch.ones(1)]
    kind(params, boost=2, plain=False, weight_decay=0.1, maximize=True, capturable=False)
    for misspelt in ("bost", "weight_deacy"):
        with pytest.raises(TypeError, match=rf"Own\(\) got an unexpected keyword argument '{misspelt}'"):
            kind(params, boost=2, **{misspelt: 1})
