"""What is particular to the compiled CPU back end: formats, threads, memory and the cache."""

import ctypes
import mmap
import multiprocessing
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from torchgd import fit
from torchgd.backends.cpu import epoch, layouts, plans
from torchgd.backends.operands import Batches, TrainedParameter, TrainingProblem, WorkspaceCache
from torchgd.formulas import rules
from torchgd.formulas.losses import SQUARED
from torchgd.formulas.rules import Update
from torchgd.nn import Adaline, LinearSVM
from torchgd.nn.inputs import as_tensor, csr_matrix
from torchgd.optim import SGD, SGDM, Adagrad
from torchgd.runtime.jit import threads as cpu_threads


@pytest.fixture
def chosen(monkeypatch):
    """The formats that fits have chosen."""
    made = []

    def choose(*arguments):
        plan, rows = plans.choose_plan(*arguments)
        made.append(plan.layouts[0])
        return plan, rows

    monkeypatch.setattr(epoch, "choose_plan", choose)
    return made


def trained(X, y, outputs, batch_size, engine="fused", epochs=4):
    model = LinearSVM(X.shape[1], outputs, loss="squared_hinge", dtype=torch.float64)
    history = fit(model, SGDM(model.parameters(), lr=1e-3), X, y, epochs, batch_size, engine=engine)
    return model.state_dict(), history.loss


@pytest.mark.parametrize(
    ("loss", "outputs", "batch_size", "density"),
    [
        ("squared_hinge", 1, 100, 0.1),
        ("squared_hinge", 3, 1, 0.1),
        ("squared_hinge", 70, 100, 0.1),
        ("multiclass_hinge", 70, 100, 0.1),
        ("multiclass_hinge", 70, 2, 0.01),
    ],
)
def test_every_layout_and_split_takes_the_same_steps(threads, monkeypatch, loss, outputs, batch_size, density):
    """Three threads' parts are run on two threads, which have to take over each other's, and on one."""
    X = torch.randn(230, 203, dtype=torch.float64) * (torch.rand(230, 203) < density)
    y, seen = torch.randint(max(outputs, 2), (230,)), set()

    def result(engine):
        model = LinearSVM(203, outputs, loss=loss, dtype=torch.float64)
        torch.nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(0))
        optimizer = Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
        history = fit(model, optimizer, X, y, 2, batch_size, engine=engine)
        return model.state_dict(), optimizer.state_dict()["state"], history.loss

    monkeypatch.setattr(plans, "PARALLEL_WORK", 0)
    monkeypatch.setattr(plans, "available_threads", lambda: 3)
    expected, candidates = result("autograd"), plans.candidates
    monkeypatch.setattr(plans, "candidates", lambda *a: waiting.extend(candidates(*a)) or waiting)
    waiting = []
    result("fused")
    for number, plan in enumerate(waiting):
        monkeypatch.setattr(plans, "candidates", lambda *a, number=number: [candidates(*a)[number]])
        seen.add((type(plan.layouts[0]), plan.split.shards > 1, plan.split.slices > 1))
        for count in (1, 2):
            threads(count)
            assert_close(result("fused"), expected, rtol=1e-10, atol=1e-10)
    assert len(seen) == (3 if outputs > 1 else 2) * (3 if batch_size > 1 else 2)


def test_a_huge_batch_keeps_its_digits_in_float32():
    model = Adaline(1)
    fit(model, SGD(model.parameters(), lr=1), torch.ones(1_000_003, 1), torch.ones(1_000_003), 1, None)
    assert [p.item() for p in model.parameters()] == pytest.approx([1, 1], rel=1e-4)


def test_rows_denser_than_their_sample_are_not_packed(chosen):
    X, y = torch.randn(6400, 200, dtype=torch.float64), torch.randint(5, (6400,))
    X[::100] = 0
    assert_close(trained(X, y, 5, 500), trained(X, y, 5, 500, "autograd"), rtol=1e-10, atol=1e-10)
    assert type(chosen[0]) is not layouts.PackedLayout


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_a_million_sparse_features(index_type):
    X = scipy.sparse.random_array((300, 10**6), density=2e-5, format="csr", rng=0)
    X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
    used, y = np.unique(X.indices), np.arange(300) % 2
    wide, narrow = LinearSVM(10**6), LinearSVM(len(used))
    for model, rows in ((wide, X), (narrow, X[:, used].toarray())):
        fit(model, Adagrad(model.parameters(), lr=0.1), rows, y, 3, 8)
    assert_close(wide.weight[:, used], narrow.weight)
    assert wide.weight.count_nonzero() == narrow.weight.count_nonzero() > 0


@pytest.mark.parametrize(("lr", "decay"), [(0.1, 0.01), (0.5, 1.5), (0.5, 2.0), (0.5, 3.0)])
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.filterwarnings("ignore:The weights collapsed")
def test_sgds_decay_on_sparse_rows_is_exact(chosen, lr, decay, per_step):
    X, y, results = scipy.sparse.random_array((60, 900), density=0.005, format="csr", rng=0), np.arange(60) % 3, []
    for library, engine in ((SGD, "fused"), (torch.optim.SGD, "autograd")):
        torch.manual_seed(0)
        model = LinearSVM(900, 3, "random", dtype=torch.float64)
        optimizer = library([{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}], lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97) if per_step else None
        history = fit(model, optimizer, X, y, 3, 4, scheduler=scheduler, scheduler_interval="step", engine=engine)
        results.append((model.state_dict(), history.loss))
    assert chosen[0].few_touched
    assert_close(*results, rtol=1e-10, atol=1e-12)


def test_lazy_decay_does_not_depend_on_how_the_steps_are_cut_into_calls(monkeypatch):
    X = scipy.sparse.random_array((200, 900), density=0.005, format="csr", dtype=np.float32, rng=0)
    weights = []
    for work in (1, 1 << 26):
        monkeypatch.setattr("torchgd.training.fused.FIRST_CALL_WORK", work)
        monkeypatch.setattr("torchgd.training.fused.CALL_SECONDS", 0)
        model = Adaline(900)
        fit(model, SGD(model.parameters(), 0.3, weight_decay=0.5), X, np.arange(200) % 2, 2, 1)
        weights.append(model.weight)
    assert weights[0].any() and torch.equal(*weights)


@pytest.mark.parametrize(
    ("update", "settings"),
    [(Update(rules.SGD, decay=True), [0.5, 0.5]), (Update(rules.ADAGRAD), [0, 0.1, 0, 1e-10])],
    ids=["sgd", "adagrad"],
)
@pytest.mark.parametrize("outputs", [1, 17])
def test_the_workspaces_carry_the_weights_from_chunk_to_chunk(update, settings, outputs):
    """The chunks are read-only, change format, and are visited in any order, in part, and with repeats."""
    rng, results = np.random.default_rng(0), []
    wide = scipy.sparse.random_array((60, 9000), density=0.002, format="csr", rng=rng).toarray()
    wide.flags.writeable = False
    dense = as_tensor(wide, "X")
    chunks, y = [dense.to_sparse_csr(), dense.flip(0).to_sparse_csr(), dense], torch.randn(60, outputs).double()
    visits = [(chunk, torch.from_numpy(rng.integers(60, size=size))) for chunk in (0, 1, 0, 2, 1) for size in (1, 119)]
    for cached in (False, True):
        workspaces = WorkspaceCache()
        params = torch.zeros(outputs, 9000).double(), torch.zeros(outputs).double()
        state = [[torch.zeros_like(p) for _ in update.rule.state] for p in params]
        parameters = [
            TrainedParameter(p, update, own, 1, np.array([settings]), None, 0)
            for p, own in zip(params, state, strict=True)
        ]
        epochs, losses = (
            [epoch.Epoch(TrainingProblem(SQUARED, X, y, None, outputs, True), 2, 1, workspaces) for X in chunks],
            [],
        )
        for chunk, rows in visits:
            starts = np.arange(0, len(rows), 2)
            losses.append(epochs[chunk].run(parameters, Batches(rows, starts, np.minimum(2, len(rows) - starts))))
            if not cached:
                workspaces.write_back()
        workspaces.write_back()
        results.append((params, state, losses))
    assert_close(*results, rtol=1e-10, atol=1e-12)
    assert results[0][0][0].any()


def test_a_column_that_a_row_lists_twice_counts_as_their_sum():
    X = csr_matrix(torch.tensor([0, 3, 5]), torch.tensor([7, 7, 2, 2, 7]), torch.arange(1.0, 6).double(), (2, 400))
    models = [LinearSVM(400, dtype=torch.float64) for _ in range(2)]
    for model, rows in zip(models, (X, X.to_dense()), strict=True):
        fit(model, Adagrad(model.parameters()), rows, [0, 1], 2, 1)
    assert_close(*(model.state_dict() for model in models))


def fenced(tensor, at_end):
    """A copy that touches a page which may not be read or written."""
    pages = -(-tensor.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
    start = (pages + 1) * mmap.PAGESIZE - tensor.nbytes if at_end else mmap.PAGESIZE
    return torch.from_numpy(memory[start : start + tensor.nbytes]).view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("features", "outputs", "batch_size"), [(1, 1, 1), (37, 1, 1), (37, 1, 5), (37, 3, 5), (5, 9, 5), (67, 9, 13)]
)
def test_no_loop_reads_past_its_data(features, outputs, batch_size, at_end):
    X, y, weights = torch.randn(13, features), torch.randn(13, outputs), torch.rand(13)
    results = []
    for place in (torch.clone, lambda tensor: fenced(tensor, at_end)):
        model = Adaline(features, outputs)
        fit(
            model,
            SGD(model.parameters()),
            place(X),
            place(y),
            2,
            batch_size,
            sample_weight=place(weights),
            reduction="sum",
        )
        p = place(model.weight.detach())
        p.grad = place(p)
        SGD([p]).step()
        results.append(p)
    assert torch.equal(*results)


def big_step(_=None):
    p = torch.from_numpy(np.ones(300_001, np.float32))
    p.grad = torch.from_numpy(np.arange(300_001, dtype=np.float32))
    optimizer = SGD([p], lr=0.1)
    for _ in range(20):
        optimizer.step()
    return p.numpy()


def test_the_step_obeys_torchs_thread_count(threads, monkeypatch):
    threads(2)
    expected = big_step()
    assert torch.get_num_threads() == 2
    threads(1)
    monkeypatch.delattr(cpu_threads, "_compiled_spread")
    assert np.array_equal(big_step(), expected)


def test_two_threads_at_once():
    with ThreadPoolExecutor(2) as pool:
        assert all(np.array_equal(result, big_step()) for result in pool.map(big_step, range(8)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child(threads):
    threads(2)
    expected = big_step()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(big_step).get(timeout=60), expected)


def test_a_compiled_step_allocates_nothing_after_the_first():
    p = torch.ones(100_000)
    p.grad, optimizer = torch.ones_like(p), SGDM([p], weight_decay=0.1)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
        p.clone()
    assert [event.name for event in profile.events() if event.self_cpu_memory_usage >= p.nbytes] == [
        "aten::empty_strided"
    ]


def test_an_edited_formula_is_never_served_stale(tmp_path, monkeypatch, capsys, run_script):
    (program := tmp_path / "program.py").write_text(
        "import sys, torch\n"
        "from torchgd.runtime.jit.compiler import traced_kernel\n"
        "from torchgd.backends.cpu.step import _step\n"
        "from torchgd.formulas.rules import Rule, Update\n"
        "from torchgd.optim import SGD\n"
        "scaled = eval(sys.argv[1])\n"
        "rule, p = Rule(lambda p, g, lr: (p - scaled(lr * g),)), torch.ones(1)\n"
        "p.grad, optimizer = torch.ones(1), SGD([p], lr=0.25)\n"
        "optimizer.rule = lambda group: rule\n"
        "optimizer.step()\n"
        "update = Update(rule, fingerprint=rule.fingerprint())\n"
        "print(p.item(), traced_kernel(_step, update, p.numpy().dtype)._code.cache_hits)\n"
    )
    monkeypatch.setattr(numba.config, "CACHE_DIR", cache := str(tmp_path / "cache"))
    for helper in ("lambda x: 3 * x", "lambda x: 2 * x"):
        monkeypatch.setattr(sys, "argv", [program, helper])
        runpy.run_path(program)
    assert capsys.readouterr().out == "0.25 0\n0.5 0\n"
    assert run_script(program, "lambda x: 3 * x", NUMBA_CACHE_DIR=cache).out == "0.25 1\n"


def test_the_optimizers_import_no_heavy_library(new_python):
    heavy = {"sklearn", "matplotlib", "torchvision", "tensorboard", "numba", "scipy", "torch._dynamo"}
    uses = "o = torchgd.optim.Adagrad([torch.ones(1)]); o.zero_grad(); o.load_state_dict(o.state_dict())"
    code = f"import sys, torch, torchgd.optim; {uses}; print({heavy} & sys.modules.keys())"
    assert new_python(code).out.strip() == "set()"
