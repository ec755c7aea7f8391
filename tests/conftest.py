import gc
import multiprocessing
import os
import runpy
import signal
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

# Test processes share the cores, so idle threads must sleep and not spin. The libraries read these as they load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from torchgd.backends import selection
from torchgd.data import mnist

# Triton reads this when it is first imported. Without a card, its interpreter runs the GPU kernels on the CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--simulated-card", action="store_true", help="run the tests marked cuda on a simulated device")


def pytest_collection_finish(session):
    """No sooner, since torch's own test helpers ask the driver about the card as they are imported."""
    if session.config.getoption("--simulated-card"):
        runpy.run_path(str(Path(__file__).with_name("simulated_card.py")))["install"]()


def pytest_configure():
    # Imports and Numba's compiler make a mass of objects that the collector would look through again and again.
    gc.set_threshold(100_000)
    # A shell's background job ignores Ctrl-C, and a test that sends one would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_card") and item.config.getoption("--simulated-card"):
        pytest.skip("needs what the simulated card lacks")


@pytest.fixture(autouse=True)
def _seeded():
    if torch.cuda.is_available():
        torch.manual_seed(0)
    else:  # that would take a millisecond, to leave the seed for each kind of device
        torch.default_generator.manual_seed(0)


NEW_PROCESS = """
import gc, os, sys
gc.set_threshold(100_000)
os.environ.clear()
os.environ.update(environment)
for descriptor, path in enumerate(outputs, 1):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
sys.argv[1:] = arguments
exec(code, {"__name__": "__main__"})
"""


class Printed(NamedTuple):
    out: str
    err: str


@pytest.fixture(scope="session")
def new_python(tmp_path_factory):
    """Like `python -c`, and it must succeed. A variable that is None is unset.

    Importing torch takes seconds, so on Linux the process is forked from one that has done that, and nothing else.
    """
    processes = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    processes.set_forkserver_preload(["torch"])

    def run(code, *arguments, **variables):
        folder = tmp_path_factory.mktemp("printed")
        outputs = [folder / name for name in Printed._fields]
        environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
        given = {"code": code, "arguments": list(map(str, arguments)), "environment": environment, "outputs": outputs}
        process = processes.Process(target=exec, args=(NEW_PROCESS, given))
        process.start()
        try:
            process.join(600)
        finally:
            process.kill()
        printed = Printed(*(path.read_text() for path in outputs))
        assert process.exitcode == 0, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def run_script(new_python):
    """The same for a file."""
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return partial(new_python, code)


@pytest.fixture(scope="session")
def torchrun(new_python):
    """Takes torchrun's arguments. The ranks meet on the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return partial(new_python, "from torch.distributed.run import main; main()", GLOO_SOCKET_IFNAME=loopback)


@pytest.fixture
def few_digits(tmp_path_factory, monkeypatch):
    """A tenth of the MNIST sample stands in for it, where a test's point does not depend on the number of rows."""
    path = tmp_path_factory.getbasetemp() / "few-digits.npz"
    if not path.exists():
        with np.load(mnist.SAMPLE) as sample:
            np.savez(path, **{name: sample[name][: len(sample[name]) // 10] for name in sample.files})
    monkeypatch.setattr(mnist, "SAMPLE", path)


def round_as_a_card_does(monkeypatch):
    """Triton's interpreter truncates to bfloat16, where a card and torch round to the nearest."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def nearest(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", nearest)


def index_as_numpy_allows(monkeypatch):
    """Triton 3.6's interpreter calls int() on an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.squeeze()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


class BackEnd(NamedTuple):
    """Where to put tensors, and what to pass as `fused`, to be served by a back end."""

    name: str
    device: str
    fused: bool


@pytest.fixture(
    params=[
        BackEnd("eager", "cpu", False),
        BackEnd("numba", "cpu", True),
        BackEnd("interpreted triton", "cpu", True),
        pytest.param(BackEnd("eager on cuda", "cuda", False), marks=pytest.mark.cuda),
        pytest.param(BackEnd("triton", "cuda", True), marks=[pytest.mark.cuda, pytest.mark.real_card]),
    ],
    ids=lambda back_end: back_end.name,
)
def back_end(request, monkeypatch):
    if request.param.name == "interpreted triton":
        triton = pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the card instead")
        monkeypatch.setattr(selection, "_package", lambda device: "cuda")
        round_as_a_card_does(monkeypatch)
        if triton.__version__.startswith("3.6."):
            index_as_numpy_allows(monkeypatch)
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
