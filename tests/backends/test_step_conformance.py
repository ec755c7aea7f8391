"""One suite for every back end's optimizer step. The oracle is torch.optim's plain loop in double precision."""

from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchgd import optim
from torchgd.backends import eager

SIZES = [(0,), (), (1,), (7,), (67,), (1025,), (3, 5, 2, 2), (4099,)]
RULES = {
    "sgd": ("SGD", {}),
    "sgdm": ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "adagrad": ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.1, "weight_decay": 0.1, "eps": 0.01}),
    "adamw": ("AdamW", {"betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 0.01}),
    "rmsprop": ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 0.01}),
    "adadelta": ("Adadelta", {"rho": 0.8, "weight_decay": 0.1, "eps": 0.01}),
    "nadam": ("NAdam", {"momentum_decay": 2.0, "weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.01}),
    "radam": ("RAdam", {"betas": (0.8, 0.9), "eps": 0.01}),
    "adamax": ("Adamax", {"betas": (0.8, 0.9), "eps": 0.01}),
}
# A half-precision parameter is its exact value, rounded once.
TOLERANCES = {
    torch.float64: 1e-13,
    torch.float32: 2e-6,
    torch.complex64: 2e-6,
    torch.float16: 2.0**-10,
    torch.bfloat16: 2.0**-7,
}


def exact(tensor):
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def compare_with_torch(back_end, name, options, params, make_grad=torch.randn_like, steps=3):
    twins = [exact(p) for p in params]
    ours = getattr(optim, name)(params, lr=0.1, fused=back_end.fused, **options)
    theirs = getattr(torch.optim, name)(twins, lr=0.1, foreach=False, **options)
    for step in range(steps):
        for i, (p, twin) in enumerate(zip(params, twins, strict=True)):
            p.grad = None if (step, i) == (0, 2) else make_grad(p)  # so that one parameter is a step behind
            twin.grad = None if p.grad is None else exact(p.grad)
        grads = [None if p.grad is None else p.grad.clone() for p in params]
        ours.step()
        theirs.step()
        assert_close([p.grad for p in params], grads, rtol=0, atol=0)
    for p, twin in zip(params, twins, strict=True):
        tolerance = TOLERANCES[p.dtype]
        assert_close(exact(p), twin, rtol=tolerance, atol=min(tolerance, 2e-6))
        for key, expected in theirs.state[twin].items():
            assert_close(
                exact(ours.state[p][key]), exact(expected), rtol=min(tolerance, 1e-5), atol=min(tolerance, 1e-5)
            )


# A dtype's handling is the same for every rule, so the later ones take only the most and the least precise.
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [*product(list(RULES)[:5], TOLERANCES), *product(list(RULES)[5:], (torch.float64, torch.bfloat16))],
    ids=str,
)
def test_ragged_sizes(back_end, rule, dtype, monkeypatch):
    if back_end.fused:
        monkeypatch.delattr(eager, "step")
    params = [torch.randn(size, dtype=dtype, device=back_end.device) for size in SIZES]
    compare_with_torch(back_end, *RULES[rule], params)


LAYOUTS = {
    "contiguous": lambda new, a, b: new(a, b),
    "transposed": lambda new, a, b: new(b, a).T,
    "every second column": lambda new, a, b: new(a, 2 * b)[:, ::2],
    "off alignment": lambda new, a, b: new(a * b + 1)[1:].view(a, b),
}


@settings(max_examples=25)
@given(data=st.data())
def test_any_mixture_of_options_dtypes_and_layouts(back_end, data):
    torch.manual_seed(0)
    name, options = RULES[data.draw(st.sampled_from(list(RULES)))]
    options = {**options, "maximize": data.draw(st.booleans()), "weight_decay": data.draw(st.sampled_from([0, 0.3]))}

    def tensor(shape, dtype):
        layout = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))]
        return layout(partial(torch.randn, dtype=dtype, device=back_end.device), *shape)

    shapes = st.tuples(st.sampled_from([0, 1, 7, 67, 1025]), st.sampled_from([1, 3]))
    dtypes = st.sampled_from([torch.float64, torch.float32, torch.bfloat16])
    params = [tensor(*kind) for kind in data.draw(st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=4))]
    compare_with_torch(back_end, name, options, params, lambda p: tensor(p.shape, p.dtype))


def test_hundreds_of_tensors(back_end):
    params = [torch.randn(1 + i % 5, device=back_end.device) for i in range(131)]
    compare_with_torch(back_end, *RULES["sgd"], params, steps=2)


@pytest.mark.parametrize("rule", RULES)
def test_memory_beside_a_parameter_is_untouched(back_end, rule):
    memory = torch.zeros(3000, device=back_end.device)
    compare_with_torch(back_end, *RULES[rule], [memory[5:72], memory[100:2201]])
    assert not torch.cat([memory[:5], memory[72:100], memory[2201:]]).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_and_infinity_pass_through(back_end, dtype):
    p = torch.tensor([1, 1, 1, -torch.inf] * 4, dtype=dtype, device=back_end.device)
    p.grad = p.new_tensor([torch.nan, torch.inf, 0, 0] * 4)
    optim.SGD([p], lr=0.5, fused=back_end.fused).step()
    assert_close(p, p.new_tensor([torch.nan, -torch.inf, 1, -torch.inf] * 4), equal_nan=True)


def test_tensor_settings_are_read_at_each_step(back_end):
    p = torch.ones(3, device=back_end.device)
    p.grad, lr = torch.ones_like(p), torch.tensor([0.5], device=back_end.device)
    optimizer = optim.SGD([p], lr=lr, weight_decay=torch.tensor(1.0), fused=back_end.fused)
    optimizer.step()
    lr.fill_(0.25)
    optimizer.step()
    assert p.tolist() == [-0.25] * 3


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_eager_operators_do_not_grow_with_the_number_of_tensors(rule, dtype):
    counts = []
    for tensors in (2, 50):
        params = [torch.ones(3, dtype=dtype) for _ in range(tensors)]
        optimizer = getattr(optim, RULES[rule][0])(params, fused=False, **RULES[rule][1])
        for p in params:
            p.grad = torch.ones_like(p)
        with Counter() as counter:
            for _ in range(3):
                counter.count = 0
                optimizer.step()
        counts.append(counter.count)
    most = 29 if rule in ("rmsprop", "adadelta", "nadam") else 25  # the longest formulas
    assert 0 < counts[0] == counts[1] < most + 11 * (dtype == torch.bfloat16)  # checking the carries takes 11
