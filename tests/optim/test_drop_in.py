"""What programs written for torch.optim rely on."""

import inspect
import io
import pickle
import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch
from hypothesis import settings
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.testing._internal import common_optimizers as common

from torchgd import optim

settings.load_profile("quick")  # importing torch's test cases loads a profile of their own

RULES = {
    "sgd": ("SGD", {}),
    "sgdm": ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    "adagrad": ("Adagrad", {"lr_decay": 0.1}),
    "adamw": ("AdamW", {"betas": (0.8, 0.9)}),
    "rmsprop": ("RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.9, "eps": 0.01}),
    "adadelta": ("Adadelta", {"eps": 0.1}),
    "nadam": ("NAdam", {"momentum_decay": 0.5}),
    "radam": ("RAdam", {"betas": (0.8, 0.9)}),
    "adamax": ("Adamax", {}),
}
each_rule = pytest.mark.parametrize(("name", "options"), RULES.values(), ids=RULES)
FUSED_IN_TORCH = ("SGD", "Adagrad", "Adam", "AdamW")
NAMES = (*FUSED_IN_TORCH, "RMSprop", "Adadelta", "NAdam", "RAdam", "Adamax")
INFOS = [info for info in common.optim_db if info.name in NAMES]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def train(model, optimizer, steps=3, after=None):
    X = torch.arange(12.0).view(3, 4).double().sin()
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).square().sum().backward()
        optimizer.step()
        if after:
            after()
    return model.state_dict()


def same_as_torch(name, program, **tolerances):
    assert_close(program(getattr(optim, name)), program(getattr(torch.optim, name)), **tolerances)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_and_groups_are_torchs(name):
    def described(library):
        kind = getattr(library, name)
        arguments = [(a.name, a.kind, a.default) for a in inspect.signature(kind).parameters.values()]
        return arguments, kind(network().named_parameters()).state_dict()["param_groups"]

    arguments, groups = described(torch.optim)
    if name not in FUSED_IN_TORCH:
        arguments.append(("fused", inspect.Parameter.KEYWORD_ONLY, None))
        groups[0]["fused"] = None
    assert described(optim) == (arguments, groups)


@pytest.mark.parametrize("mode", [{}, {"fused": True}, {"fused": False}, {"foreach": True}], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(i.name, case.kwargs, id=f"{i.name}: {case.desc}")
        for i in INFOS
        for case in i.optim_inputs_func("cpu")
    ],
)
def test_torchs_own_configurations(name, options, mode):
    model, twin = network(), network()
    ours, theirs = (
        getattr(optim, name)(model.parameters(), **options, **mode),
        getattr(torch.optim, name)(twin.parameters(), **options),
    )
    assert_close(train(model, ours), train(twin, theirs), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(info.name, case, id=f"{info.name}: {case.optimizer_error_input.desc}")
        for info in INFOS
        for case in info.optim_error_inputs_func("cpu", torch.float32)
        if "capturable=False" not in case.error_regex  # a limit of torch's foreach mode, which works here
    ],
)
def test_torchs_own_error_cases(name, case):
    given = case.optimizer_error_input
    with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
        warnings.simplefilter("error")
        getattr(optim, name)([torch.ones(1)] if given.params is None else given.params, **given.kwargs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, o) for name in NAMES for o in ({"lr": -1}, {"weight_decay": -1})],
        *[(name, {"fused": True, flag: True}) for name in FUSED_IN_TORCH for flag in ("foreach", "differentiable")],
        ("SGD", {"nesterov": True}),
        ("Adagrad", {"eps": -1}),
        *[(name, {"eps": -1}) for name in NAMES[2:]],
        *[(name, {"betas": (0.9, 1.0)}) for name in ("NAdam", "RAdam", "Adamax")],
        ("RMSprop", {"alpha": -1}),
        ("Adadelta", {"rho": 2}),
        ("Adagrad", {"initial_accumulator_value": -1}),
    ],
)
def test_other_errors_have_torchs_words(name, options):
    errors = []
    for library in (optim, torch.optim):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            getattr(library, name)([torch.ones(1)], **options)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@each_rule
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_small_cnn(name, options, memory_format):
    def program(kind):
        torch.manual_seed(0)
        layers = (
            nn.Conv2d(3, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 4, 3),
            nn.Flatten(),
            nn.Linear(64, 5),
        )
        model = nn.Sequential(*layers).double().to(memory_format=memory_format)
        optimizer, losses = kind(model.parameters(), lr=0.05, weight_decay=1e-3, **options), []
        X, y = torch.randn(32, 3, 8, 8, dtype=torch.float64), torch.arange(32) % 5
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(X), y))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 2
        return model.state_dict()

    same_as_torch(name, program, rtol=1e-9, atol=1e-9)


@each_rule
@pytest.mark.parametrize("libraries", [(optim, torch.optim), (torch.optim, optim), (optim, optim)])
def test_state_moves_in_mid_training(name, options, libraries):
    model, twin = network(), network()
    first = getattr(libraries[0], name)(model.parameters(), lr=0.05, **options)
    train(model, first)
    torch.save(first.state_dict(), file := io.BytesIO())
    second = getattr(libraries[1], name)(model.parameters())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(
        train(model, second), train(twin, getattr(torch.optim, name)(twin.parameters(), lr=0.05, **options), 6)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_state_that_lacks_settings_or_tensors_for_its_scalars_gets_the_defaults(name):
    model, twin = network(), network()
    old = getattr(torch.optim, name)(model.parameters(), lr=0.05)
    train(model, old)
    saved = deepcopy(old.state_dict())
    saved["param_groups"] = [{"lr": 0.05, "params": saved["param_groups"][0]["params"]}]
    for state in saved["state"].values():
        state.update({key: value.item() for key, value in state.items() if value.dim() == 0})
    optimizer = getattr(optim, name)(model.parameters(), maximize=True, weight_decay=0.5)
    optimizer.load_state_dict(saved)
    assert_close(train(model, optimizer), train(twin, getattr(torch.optim, name)(twin.parameters(), lr=0.05), 6))


@each_rule
@pytest.mark.parametrize("duplicate", [deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_alike_and_apart(name, options, duplicate):
    model = network()
    train(model, optimizer := getattr(optim, name)(model.parameters(), lr=0.05, **options))
    copy = duplicate((model, optimizer))
    assert_close(train(*copy), train(model, optimizer), rtol=0, atol=0)


@each_rule
def test_groups_added_later_and_parameters_that_come_and_go(name, options):
    if name == "Adagrad" and torch.__version__ < "2.14":
        pytest.skip("the oracle makes no state for a group added later")

    def program(kind):
        model = network()
        optimizer = kind(model[0].parameters(), lr=0.05, **options)
        train(model, optimizer)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01, "weight_decay": 0.1})
        for frozen in (model[2].bias, model[0].weight):
            frozen.requires_grad = False
            train(model, optimizer)
            frozen.requires_grad = True
        return train(model, optimizer)

    same_as_torch(name, program)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "NAdam"])
def test_one_cycle_moves_the_momentum_too(name):
    def program(kind):
        model = network()
        optimizer = kind(model.parameters())
        return train(model, optimizer, 10, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10).step)

    same_as_torch(name, program)


def test_closure_and_hooks():
    class Subclass(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for kind in (optim.SGD, Subclass):
        p, calls = torch.ones(1, requires_grad=True), []
        optimizer = kind([p], lr=0.25)

        def closure(p=p):
            (loss := p.square().sum()).backward()
            return loss

        optimizer.register_step_pre_hook(lambda *_, p=p, calls=calls: calls.append(p.item()))
        with (
            register_optimizer_step_post_hook(lambda *_, p=p, c=calls: c.append(p.item())),
            torch.no_grad(),
        ):
            assert optimizer.step(closure=closure) == 1
        assert calls == [1, 0.5]


def test_the_profiler_sees_the_step():
    model = network()
    with torch.profiler.profile() as profile:
        train(model, optim.Adagrad(model.parameters()))
    assert "Optimizer.step#Adagrad.step" in {event.name for event in profile.events()}


@each_rule
def test_differentiable(name, options):
    def program(kind):
        start = torch.tensor([0.5, -2.0], dtype=torch.float64, requires_grad=True)
        p = start.clone()
        optimizer = kind([p], lr=0.1, weight_decay=0.1, differentiable=True, **options)
        for power in (2, 3):
            p.grad = start**power
            optimizer.step()
        return p.detach(), *torch.autograd.grad(p.sum(), start)

    def by_hand(start):
        p = start.detach().clone()
        optimizer = getattr(torch.optim, name)([p], lr=0.1, weight_decay=0.1, **options)
        for power in (2, 3):
            p.grad = start**power
            optimizer.step()
        return p

    start = torch.tensor([0.5, -2.0], dtype=torch.float64)
    expected = by_hand(start), (by_hand(start + 1e-6) - by_hand(start - 1e-6)) / 2e-6
    assert_close(program(getattr(optim, name)), expected)


@each_rule
def test_differentiable_in_the_rate_and_the_decay(name, options):
    def stepped(lr, weight_decay):
        p = torch.tensor([0.5, -2.0], dtype=torch.float64)
        optimizer = getattr(optim, name)([p], lr=lr, weight_decay=weight_decay, differentiable=True, **options)
        for _ in range(2):
            p.grad = torch.ones_like(p)
            optimizer.step()
        return p

    assert torch.autograd.gradcheck(
        stepped, [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.1, 0.2)]
    )


@each_rule
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_embedding_beside_dense_layers(name, options):
    def program(kind, sparse=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 3, sparse=sparse), nn.Linear(3, 1)).double()
        optimizer = kind(model.parameters(), lr=0.1, **options)
        for rows in ([1, 1, 4], [4, 7], [0]):
            optimizer.zero_grad()
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    assert_close(program(getattr(optim, name)), program(getattr(torch.optim, name), sparse=False))


@each_rule
def test_a_compiled_training_step(name, options):
    def program(kind, wrap=lambda step: step):
        model = network()
        optimizer = kind(model.parameters(), lr=0.05, **options)
        step = optimizer.step
        zero_grad = optimizer.zero_grad
        optimizer.step, optimizer.zero_grad = wrap(lambda: step()), wrap(lambda: zero_grad())
        return train(model, optimizer)

    ours = program(getattr(optim, name), partial(torch.compile, backend="aot_eager"))
    assert_close(ours, program(getattr(torch.optim, name)))


def test_share_memory():
    model = network().share_memory()
    optimizer = optim.Adagrad(model.parameters())
    train(model, optimizer)
    optimizer.share_memory()
    before = deepcopy(optimizer.state[model[0].weight]["sum"])
    train(model, optimizer)
    assert all(state["sum"].is_shared() for state in optimizer.state.values())
    assert (optimizer.state[model[0].weight]["sum"] > before).all()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@each_rule
@pytest.mark.parametrize(
    "pieces", [lambda m: [m[:50], m[30:]], lambda m: [m, m.view(8, 10).T]], ids=["overlap", "tied"]
)
def test_parameters_that_share_memory(name, options, pieces):
    def program(kind):
        memory = torch.linspace(-1, 1, 80, dtype=torch.float64)
        params = pieces(memory)
        optimizer = kind(params, lr=0.1, weight_decay=0.1, **options)
        for _ in range(3):
            for p in params:
                p.grad = torch.ones_like(p)
            optimizer.step()
        return memory

    same_as_torch(name, program)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice():
    p = torch.ones(70)
    p.grad = torch.ones(70)
    optim.SGD([p, p], lr=0.25).step()
    assert p.tolist() == [0.5] * 70


@each_rule
def test_tensor_subclasses_and_lazy_signs(name, options):
    class Tagged(torch.Tensor):
        pass

    def program(kind):
        params = [torch.ones(3).as_subclass(Tagged), torch.ones(3), torch.ones(3, dtype=torch.complex64)]
        optimizer = kind(params, lr=0.1, **options)
        grads = [torch.ones(3).as_subclass(Tagged), torch.ones(3)._neg_view(), torch.full((3,), 1 + 2j).conj()]
        for _ in range(3):
            for p, g in zip(params, grads, strict=True):
                p.grad = g.resolve_conj() if kind.__module__.startswith("torch.") else g
            optimizer.step()
        return params

    same_as_torch(name, program)
