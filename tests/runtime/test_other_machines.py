"""Numba's switches, containers, and the settings of the user's own process."""

import sys

import pytest

from torchgd.runtime import cgroups, parallel

TRAINING = """
import torch, torchgd
from torchgd.nn import LinearSVM
from torchgd.optim import SGDM

def train():
    torch.manual_seed(0)
    X, model = torch.randn(2000, 40), LinearSVM(40)  # large enough for torch's threads
    history = torchgd.fit(model, SGDM(model.parameters(), 0.1), X, X[:, 0].numpy() > 0, 3)
    assert history.loss[-1] < 0.2
    return history.engine

def step(dtype):
    p = torch.ones(9, dtype=dtype)
    p.grad = torch.ones_like(p)
    SGDM([p], 0.5).step()
    assert p.tolist() == [0.5] * 9
"""


def test_without_numbas_compiler_torch_takes_the_eager_back_end_and_the_solvers_still_run(new_python):
    code = """
assert train() == "eager"
step(torch.float32)
import numba, numpy as np
from torchgd.formulas.losses import HINGE
from torchgd.formulas.objective import Objective
from torchgd.formulas.penalties import Penalty
from torchgd.matrix.rows import MemoryRows
from torchgd.solvers.linear import solve
solution = solve(Objective(HINGE, Penalty(1.0)), MemoryRows(np.array([[0.0], [1], [3], [4]]), np.arange(4) // 2, 1))
assert solution.converged and abs(solution.weights.item() - 1) < 0.1
assert numba.njit(train) is train
"""
    new_python(TRAINING + code, NUMBA_DISABLE_JIT="1")


def test_half_precision_on_a_processor_that_cannot_convert_it(new_python):
    new_python(TRAINING + "step(torch.float16)", NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_importing_training_and_forking_leave_the_settings_alone(new_python):
    before = """
import gc, logging, os, signal, sys, warnings
import matplotlib, numba, numpy as np, pyarrow, scipy.sparse, sklearn.base, threadpoolctl, torch
torch.set_num_threads(2)

def settings():
    return {
        "threads": (torch.get_num_threads(), pyarrow.cpu_count()),
        "pools": {own["filepath"]: own["num_threads"] for own in POOLS.info()},
        "environment": dict(os.environ),
        "warnings": [rule for rule in warnings.filters if rule[2].__module__ == "builtins" and rule[1] is None],
        "python": (gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT)),
        "logging": (logging.root.level, logging.root.handlers[:]),
        "numbers": (np.geterr(), torch.get_default_dtype(), torch.is_grad_enabled(), sys.float_info.min / 2),
        "numba": numba.config.THREADING_LAYER_PRIORITY[:],
        "figures": dict(dict.items(matplotlib.rcParams)),
    }

def unchanged():
    changed = {name: (expected[name], now) for name, now in settings().items() if now != expected[name]}
    assert not changed, changed

POOLS = threadpoolctl.ThreadpoolController()
expected = settings()
import torchgd.cli, torchgd.estimators, torchgd.tables.train.training, torchgd.plot, torchgd.report.tensorboard
unchanged()
"""
    after = """
train()
torchgd.runtime.jit.threads.start_threads()
unchanged()
if not os.fork():
    signal.alarm(30)
    unchanged()
    train()
    unchanged()
    os._exit(0)
assert os.wait()[1] == 0
"""
    new_python(before + TRAINING + after)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"system.slice/job.service/cpu.max": "300000 100000\n"}, 3),
        ({"system.slice/job.service/cpu.max": "max 100000\n", "system.slice/cpu.max": "400000 100000\n"}, 4),
        ({"system.slice/other.service/cpu.max": "100000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/job/cpu.cfs_quota_us": "200000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({}, 8),
    ],
)
def test_the_quota_of_a_container_or_a_service_limits_the_threads(files, threads, tmp_path, monkeypatch):
    for name, text in (files | {"groups": "5:cpuset:/\n4:cpu,cpuacct:/job\n0::/system.slice/job.service\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(parallel, "cpu_quota", cgroups.cpu_quota.__wrapped__)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    assert parallel.thread_count() == threads


def test_on_macos_numba_starts_no_second_openmp_and_its_own_threads_give_the_same_steps(new_python):
    code = """
import numba
from torchgd.runtime.jit import threads
threads.threading_layers = lambda platform, layers=threads.threading_layers: layers("darwin")
torch.set_num_threads(2)
p = torch.ones(1 << 20)
p.grad = torch.ones_like(p)
SGDM([p], 0.5).step()
assert (p == 0.5).all() and numba.threading_layer() != "omp"
"""
    new_python(TRAINING + code, NUMBA_NUM_THREADS="2")
