"""What is particular to the GPU back end. The conformance suites check its results."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchgd import fit, gradcheck
from torchgd.backends import selection
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGD, SGDM, Adagrad
from torchgd.training.engine_choice import choose_engine
from torchgd.training.rows import cut
from torchgd.training.task import checked_task

pytest.importorskip("triton")


def test_the_kernels_compile_for_sm_80_and_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    runs = {arch: subprocess.Popen([*command, arch], env=environment, stdout=subprocess.PIPE) for arch in ("80", "90")}
    for arch, run in runs.items():
        kernels = [json.loads(line) for line in run.communicate()[0].splitlines()]
        assert run.returncode == 0
        assert [kernel["kernel"] for kernel in kernels] == ["step_kernel"] * 16 + ["epoch_kernel"] * 12
        for kernel in kernels:
            assert kernel["target"] == f"sm_{arch}" and kernel["binary"] and not kernel["rough_root"]
            assert kernel["shared"] <= 64 << 10  # what every card has
            assert kernel["aligned"] in (None, kernel["wide_loads"])


def test_cuda_gets_the_kernels_when_asked_or_once_they_are_the_default(monkeypatch):
    def has_kernels(device, fused):
        return selection.compiled_back_end("step", torch.device(device), fused) is not None

    for default in (False, True):
        monkeypatch.setattr(selection, "TRITON_BY_DEFAULT", default)
        assert [has_kernels("cuda", fused) for fused in (True, None, False)] == [True, default, False]
    assert not has_kernels("mps", True)
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    assert not has_kernels("cuda", True)


@pytest.fixture
def launches(back_end, monkeypatch):
    if "triton" not in back_end.name:
        pytest.skip("launches no Triton kernel")
    from torchgd.backends.cuda import epoch, launch, step

    seen = []
    for module in (step, epoch):
        monkeypatch.setattr(module, "launch", lambda *a, **k: seen.append(a[0]) or launch.launch(*a, **k))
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
    [(5000, 4, torch.clone), (4000, None, torch.clone), (4, 4, torch.Tensor.to_sparse)],
)
def test_unsuited_shapes_take_matrix_products(back_end, launches, features, batch_size, form):
    rows = 8 if batch_size else 600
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
def test_a_dense_epoch_of_matrix_products_does_not_wait_for_the_device():
    model = LinearSVM(4, 3, device="cuda")
    task = checked_task(
        model, Adagrad(model.parameters()), torch.randn(40, 4), torch.arange(40) % 3, 4, "mean", None, 1
    )
    engine = choose_engine(task, "eager")
    engine.train(cut(40, 4))
    order = torch.randperm(40, device="cuda")
    with no_synchronisation():
        losses = engine._steps(cut(40, 4, order=order))
    assert losses.shape == (10,)


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "options"), [(SGDM, {}), (Adagrad, {"lr_decay": 0.5})])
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
def test_many_blocks_advance_a_counter_once():
    p = torch.ones(20_000_001, device="cuda")
    p.grad, optimizer = torch.ones_like(p), Adagrad([p], lr_decay=1.0, fused=True)
    for _ in range(50):
        optimizer.step()
    assert optimizer.state[p]["step"] == 50 and p.min() == p.max()


@pytest.mark.cuda
def test_an_epoch_of_mnists_shape_and_its_gradients(monkeypatch):
    monkeypatch.setattr(selection, "TRITON_BY_DEFAULT", True)
    X, y = torch.rand(6001, 784, dtype=torch.float64), torch.randint(10, (6001,))
    models = [LinearSVM(784, 10, device=device, dtype=torch.float64) for device in ("cuda", "cpu")]
    for model in models:
        assert fit(model, SGDM(model.parameters(), weight_decay=1e-4), X, y, 2).engine == "fused"
    assert_close(*(model.state_dict() for model in models), check_device=False)
    assert gradcheck(models[0], X, y).ok
