"""What is particular to the GPU back end. The conformance suites check its results."""

import json
import os
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchgd import fit, gradcheck
from torchgd.backends import selection
from torchgd.backends.cuda.streams import on_own_stream
from torchgd.formulas import operations
from torchgd.formulas.rules import Rule
from torchgd.nn import Adaline, LinearSVM, SoftmaxRegression
from torchgd.optim import SGD, SGDM, Adagrad, AdamW, RuleOptimizer
from torchgd.training.criterion import Criterion
from torchgd.training.engine import Engine
from torchgd.training.rows import cut
from torchgd.training.sources.ahead import ROWS_AHEAD, OrdersAhead
from torchgd.training.sources.memory import draw_orders
from torchgd.training.sweeps import side_by_side
from torchgd.training.task import sample_task

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def compiled(new_python):
    """What the two scripts print. They need a process without the interpreter."""
    code = """
import sys
sys.path.append(sys.argv[1])
import compile_exchanges, compile_kernels, numpy as np
compile_kernels.compile_for(80)
compile_kernels.compile_for(90)
compile_exchanges.drawn_kernels(2, np.random.default_rng(0))
compile_exchanges.faulty_kernels()
"""
    printed = new_python(code, Path(__file__).parent, TRITON_INTERPRET=None)
    return [json.loads(line) for line in printed.out.splitlines()]


def test_the_exchange_is_right_in_any_order_of_warps_and_faulty_ones_are_caught(compiled):
    kernels = [kernel for kernel in compiled if "case" in kernel]
    drawn = [kernel for kernel in kernels if kernel["case"] == "drawn"]
    assert {kernel["processors"] for kernel in drawn if kernel["mailbox_loads"]} == {28, 58, 68, 108, 132}
    for kernel in drawn:
        assert kernel["faults"] == []
        if kernel["mailbox_loads"]:
            assert kernel["cooperative"] and kernel["programs"] <= kernel["processors"]
    not_atomic, no_wait = "a mailbox is not accessed atomically", "a thread does not wait for its own words"
    no_barrier = "a store can overtake another warp's load"
    assert {kernel["case"]: kernel["faults"] for kernel in kernels if kernel not in drawn} == {
        "mnist": [],
        "weak load": [not_atomic, no_wait],
        "narrow scope": [not_atomic],
        "one word unchecked": [no_wait],
        "halves swapped": [no_wait],
        "no barriers": [no_barrier],
        "racy": [not_atomic, no_wait],
    }


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_kernels_compile_and_the_epoch_stays_lean(compiled, architecture):
    kernels = [kernel for kernel in compiled if kernel.get("target") == f"sm_{architecture}"]
    assert [kernel["kernel"] for kernel in kernels] == ["step_kernel"] * 6 + ["epoch_kernel"] * 8
    for kernel in kernels:
        assert not kernel["rough_root"]
        assert kernel["shared"] <= 48 << 10  # what every card has
        assert kernel.get("aligned") in (None, kernel["wide_loads"])
    svm, softmax = (kernel for kernel in kernels if "mnist" in kernel)
    assert svm["spilled"] == softmax["spilled"] == 0
    assert 200 < svm["instructions"] < 1200 and 0 < svm["barriers"] <= 23
    assert max(svm["shared"], softmax["shared"]) < 32 << 10  # a tile of rows never changes its layout


def test_a_damaged_cache_is_passed_over(tmp_path, monkeypatch):
    from torchgd.backends.cuda.launch import Launcher

    def warmup(*arguments, **options):
        entry = Path(triton.knobs.cache.dir, "kernel.json")
        return json.loads(entry.read_text()) if entry.exists() else "compiled afresh"

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel.json").write_text('{"name": "epo')
    assert Launcher(Mock(warmup=warmup), 1, 4, (torch.ones(1),), ()).compiled == "compiled afresh"
    assert triton.knobs.cache.dir == os.environ["TRITON_CACHE_DIR"] == str(tmp_path)


@pytest.fixture
def has_kernels(monkeypatch):
    """Asks afresh, about a made-up card of some compute capability whose Triton driver starts."""
    monkeypatch.setattr(selection, "_triton_runs_on", selection._triton_runs_on.__wrapped__)
    monkeypatch.setattr(triton.runtime, "driver", Mock())

    def ask(device="cuda", fused=None, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return selection.compiled_back_end("step", torch.device(device), fused) is not None

    return ask


def test_cuda_gets_the_kernels_unless_they_are_declined_or_cannot_run(has_kernels, monkeypatch):
    assert [has_kernels(fused=fused) for fused in (True, None, False)] == [True, True, False]
    assert not has_kernels("mps", True) and not has_kernels(capability=(6, 1))
    triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(UserWarning, match="slower torch operations: Failed to find C compiler"):
        assert not has_kernels()
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    assert not has_kernels()


@pytest.fixture
def launches(back_end, monkeypatch):
    if "triton" not in back_end.name:
        pytest.skip("launches no Triton kernel")
    from torchgd.backends.cuda.launch import Launcher

    seen, launch = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda self, *given: seen.append(self) or launch(self, *given))
    return seen


def test_one_launch_for_a_step_and_one_for_many_epochs(back_end, launches):
    params = [torch.ones(5, device=back_end.device) for _ in range(20)]
    for p in params:
        p.grad = torch.ones_like(p)
    Adagrad(params, fused=True).step()
    assert len(launches) == 1
    model = Adaline(4, 2, device=back_end.device)
    history = fit(model, SGD(model.parameters()), torch.randn(8, 4), torch.randn(8, 2), 3, 4, engine="fused")
    assert (len(launches), history.steps) == (2, 6)


@pytest.mark.parametrize(
    ("features", "batch_size", "form"),
    [(200_000, 4, torch.clone), (40, None, torch.clone), (4, 4, torch.Tensor.to_sparse)],
)
def test_unsuited_shapes_take_matrix_products(back_end, launches, features, batch_size, form):
    rows = 8 if batch_size else 20_000
    model = Adaline(features, device=back_end.device)
    X, y = form(torch.randn(rows, features) / features), torch.randn(rows)
    assert fit(model, SGD(model.parameters()), X, y, 1, batch_size, engine="fused").engine == "eager"
    assert model.weight.any()


class Waits(TorchDispatchMode):
    """Counts the operators whose result the host needs before it can go on."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(name in str(func) for name in ("_local_scalar_dense", "nonzero", "repeat_interleave"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse])
def test_matrix_products_never_read_a_value_between_steps(form):
    X, y, counts = form(torch.randn(40, 4)), torch.arange(40) % 3, []
    for batch_size in (20, 2):
        model = LinearSVM(4, 3)
        with Waits() as waits:
            fit(model, SGDM(model.parameters(), fused=False), X, y, 2, batch_size, engine="eager")
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", [SGDM, Adagrad])
@pytest.mark.real_card
def test_a_step_does_not_wait_for_the_device(kind, fused):
    p = torch.ones(5000, device="cuda")
    p.grad, optimizer = torch.ones_like(p), kind([p], lr=torch.tensor(0.1, device="cuda"), fused=fused)
    optimizer.step()
    before = p.clone()
    with no_synchronisation():
        for _ in range(3):
            p.grad = torch.ones_like(p)
            optimizer.step()
    assert (p < before).all()


@pytest.mark.cuda
@pytest.mark.real_card
def test_a_dense_epoch_of_matrix_products_does_not_wait_for_the_device():
    model = LinearSVM(4, 3, device="cuda")
    task = sample_task(Criterion(model), Adagrad(model.parameters()), torch.randn(40, 4), torch.arange(40) % 3, 4)
    engine = Engine(task._replace(engine="eager"))
    engine.train(cut(40, 4))
    order = torch.randperm(40, device="cuda")
    with no_synchronisation():
        losses = engine._steps(cut(40, 4, order=order))
    assert losses.shape == (10,)


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "options"), [(SGDM, {}), (Adagrad, {"lr_decay": 0.5})])
@pytest.mark.real_card
def test_a_captured_step_follows_the_rate_and_the_decay(kind, options):
    p, expected = torch.ones(5000, device="cuda"), torch.ones(5000)
    p.grad, expected.grad, lr = torch.ones_like(p), torch.ones(5000), torch.tensor(0.1, device="cuda")
    optimizer, reference = kind([p], lr=lr, fused=True, **options), kind([expected], lr=0.1, **options)
    optimizer.step()
    reference.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for rate in (0.1, 0.05, 0.2):
        lr.fill_(rate)
        reference.param_groups[0]["lr"] = rate
        graph.replay()
        reference.step()
    assert_close(p.cpu(), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [True, False])
def test_the_model_moves_to_the_card_and_back_between_steps(fused):
    model, expected = Adaline(3), Adaline(3)
    optimizers = Adagrad(model.parameters(), fused=fused), Adagrad(expected.parameters())
    X, y = torch.randn(5, 3), torch.randn(5)
    for device in ("cpu", "cuda", "cuda", "cpu"):
        for subject, optimizer in zip((model.to(device), expected), optimizers, strict=True):
            optimizer.zero_grad()
            subject.loss(X, y).backward()
            optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.cuda
@pytest.mark.real_card
def test_many_blocks_advance_a_counter_once():
    p = torch.ones(20_000_001, device="cuda")
    p.grad, optimizer = torch.ones_like(p), Adagrad([p], lr_decay=1.0, fused=True)
    for _ in range(50):
        optimizer.step()
    assert optimizer.state[p]["step"] == 50 and p.min() == p.max()


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", [SGDM, Adagrad, AdamW])
@pytest.mark.parametrize("kind", [LinearSVM, SoftmaxRegression, partial(LinearSVM, loss="multiclass_hinge")])
@pytest.mark.real_card
def test_epochs_of_mnists_shape_and_their_gradients(kind, optimizer):
    X, y = torch.rand(10_001, 784, dtype=torch.float64), torch.randint(10, (10_001,))
    start = kind(784, 10, init="random", dtype=torch.float64)
    models = [deepcopy(start).cuda(), deepcopy(start).cuda(), start]
    for model, engine in zip(models, ("fused", "fused", "autograd"), strict=True):
        history = fit(model, optimizer(model.parameters(), 1e-3, weight_decay=1e-4), X, y, 2, engine=engine)
        assert history.engine == engine
    assert torch.equal(models[0].weight, models[1].weight)
    assert_close(models[0].state_dict(), start.state_dict(), check_device=False)
    assert gradcheck(models[0], X, y).ok


def test_programs_that_share_rows_and_outputs_take_autograds_steps(back_end, launches, programs_at_once):
    X, y = torch.randn(7, 1100, dtype=torch.float64) / 30, torch.arange(7) % 3
    for kind, dtype in ((SoftmaxRegression, torch.float64), (partial(LinearSVM, loss="multiclass_hinge"), None)):
        start = kind(1100, 3, init="random", dtype=dtype)
        models = deepcopy(start).to(back_end.device), start
        histories = [
            fit(model, SGDM(model.parameters(), 0.1, fused=model is not start), X, y, 2, 3, engine=engine)
            for model, engine in zip(models, ("fused", "autograd"), strict=True)
        ]
        assert launches[-1]._grid[0] > 3
        assert_close(models[0].state_dict(), start.state_dict(), check_device=False)
        assert histories[0].loss == pytest.approx(histories[1].loss, 1e-5)


@pytest.mark.filterwarnings("ignore:.* encountered in")
def test_formulas_in_triton_agree_with_numpy_and_need_no_source(back_end, launches):
    formula = eval(
        "lambda p, g, lr: (where((g > 0) & (g < 9) | (p != p), log1p(abs(g)), exp(g) ** 1.5 + g**3 + 2**g) - lr**2,)",
        vars(operations),
    )

    class Custom(RuleOptimizer):
        def rule(self, group, rule=Rule(formula)):  # noqa: B008
            return rule

    g = torch.tensor([-30, -2, -1e-3, 0, 1e-20, 1e-9, 0.5, 8, 20], dtype=torch.float64)
    p = torch.zeros_like(g, device=back_end.device)
    p.grad = g.to(p.device)
    Custom([p], {"lr": 1e-20}).step()
    assert launches
    assert_close(p.cpu().numpy(), formula(0 * g.numpy(), g.numpy(), 1e-20)[0], rtol=1e-12, atol=0)


@pytest.mark.cuda
@pytest.mark.real_card
def test_fits_on_their_own_streams_give_what_they_give_alone():
    X, y = torch.rand(12_000, 784, device="cuda"), torch.randint(10, (12_000,), device="cuda")

    def trained(kind, optimizer):
        model = kind(784, 10, device="cuda")
        fit(model, optimizer(model.parameters(), 0.01), X, y, 3, callbacks=[lambda run: None])
        return model.weight

    jobs = [partial(trained, *pair) for pair in product((LinearSVM, SoftmaxRegression), (SGD, SGDM, Adagrad, AdamW))]
    together = side_by_side([on_own_stream(job, X.device) for job in jobs])
    assert_close(together, [job() for job in jobs], rtol=0, atol=0)


def test_orders_drawn_ahead_are_the_same_and_leave_the_generator_in_step():
    rows = ROWS_AHEAD // 3  # so that three orders are drawn ahead
    ahead, generators = OrdersAhead(torch.device("cpu")), [torch.Generator().manual_seed(1) for _ in range(2)]
    for epochs, seed in [(1, None), (1, None), (2, None), (2, None), (7, 5), (2, None)]:
        for generator in generators if seed else ():
            generator.manual_seed(seed)
        assert torch.equal(ahead(rows, epochs, generators[0]), draw_orders(rows, epochs, generators[1]))
        assert torch.equal(*(generator.get_state() for generator in generators))
