import gc
import os
import runpy
import signal
from pathlib import Path
from typing import NamedTuple

# Test processes share the cores, so idle threads must sleep and not spin. The libraries read these as they load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import pytest
import torch
from hypothesis import HealthCheck, settings

from torchgd.backends import selection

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
    torch.manual_seed(0)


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
