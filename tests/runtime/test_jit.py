import importlib
import subprocess
import sys

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import torchgd.runtime.jit
from torchgd.formulas import losses, operations
from torchgd.runtime.jit import cache
from torchgd.runtime.jit.compiler import traced_kernel
from torchgd.runtime.jit.loops import entry
from torchgd.runtime.jit.simd import loop


def _apply(dtype, job, count):
    values = job.pointer(np.int64)[0].pointer(dtype)
    for i in loop(0, count, 4):
        x = (values + i).load(4)
        for k, result in enumerate((x.exp(), x.log(), x.log1p(), x**1.5, x.tanh(), x.erf(), x.sign())):
            values[i + count * (k + 1)] = result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_vector_functions_agree_with_numpy_everywhere(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, 88.7, 709.7, -80, -700]
    sizes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max), 1000))
    x = np.concatenate(
        [edges, sizes, -sizes, rng.normal(0, 30, 1000), rng.normal(1, 0.1, 1000), rng.normal(0, 2, 4000)]
    ).astype(dtype)
    table = np.stack([x] * 8)
    traced_kernel(_apply, np.dtype(dtype)).run(np.int64(table.ctypes.data).tobytes(), len(x))
    expected = [np.exp(x), np.log(x), np.log1p(x), x**1.5, np.tanh(x), special.erf(x), np.sign(x)]
    assert_allclose(table[1:], expected, rtol=4 * info.eps, atol=3 * info.tiny)


def _on_scalars(x, y):
    return operations.tanh(x), operations.erf(x), operations.sign(x), operations.maximum(y, x), operations.minimum(y, x)


def test_compiled_loops_call_the_operations():
    compiled = entry(_on_scalars)
    for x in (-0.7, 0.0, 2.0, np.nan):
        assert_allclose(compiled(x, 0.5), _on_scalars(x, 0.5), rtol=1e-15)


def _logistic_and_huber(z, y):
    return losses.logistic(z, y), losses.huber_value(z, y, 0.5)


def test_compiled_loops_call_formulas_and_survive_a_damaged_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    expected = pytest.approx(_logistic_and_huber(2.0, -1.0))
    assert entry(_logistic_and_huber)(2.0, -1.0) == expected
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    for hits in (0, 1):
        assert (again := entry(_logistic_and_huber))(2.0, -1.0) == expected
        assert sum(again.stats.cache_hits.values()) == hits


def test_the_key_follows_what_a_function_reaches_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(torchgd.runtime.jit, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(called="return 1", constant=2, unused="return 3"):
        sources = {
            "far": f"def called(): {called}",
            "near": "from torchgd.runtime.jit import far\ndef near(): return far.called()",
            "other": f"N = {constant}\ndef unused(): {unused}",
            "top": "from .near import near\nfrom .other import N, unused\ndef top(): return near() + N",
        }
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        cache._source_digest.cache_clear()
        try:
            return cache.source_key(importlib.import_module("torchgd.runtime.jit.top").top)
        finally:
            for name in sources:
                del sys.modules[f"torchgd.runtime.jit.{name}"], vars(torchgd.runtime.jit)[name]

    assert key() == key(unused="return 4")
    assert len({key(), key(called="return 5"), key(constant=6)}) == 3


def test_compiling_loads_no_torch():
    code = "import sys, torchgd.runtime.jit.loops, torchgd.matrix.packing; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
