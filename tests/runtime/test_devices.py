"""The choice of a device, and the whole product on CUDA. Those marked `cuda` run on the simulated card too."""

import json
import logging
import pickle
import pickletools
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import is_classifier
from torch.testing import assert_close

from torchgd import DivergenceError, estimators, fit, nn, optim
from torchgd.cli import main
from torchgd.experiments import sweep
from torchgd.experiments.mnist import MnistRecipe
from torchgd.nn.inputs import targets_of
from torchgd.runtime import devices, parallel
from torchgd.runtime.ranks import Ranks
from torchgd.training.sources import ahead
from torchgd.training.sources.memory import FEWEST_ROWS

ESTIMATORS = [getattr(estimators, name) for name in estimators.__all__ if hasattr(getattr(estimators, name), "fit")]


@pytest.fixture
def choices(monkeypatch, caplog):
    """Pretends that there is a card which has not started. Gives what `auto` has said."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *size, device=None, ones=torch.ones, **more: ones(*size, **more))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(devices, "LOG", logging.getLogger("choices"))
    caplog.set_level(logging.INFO, "choices")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "choices"]


def test_auto_takes_cuda_where_it_repays_its_start_and_says_why(choices, monkeypatch):
    assert [devices.choose_device("auto", saving) for saving in (0.3, 5)] == ["cpu", "cuda"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert devices.choose_device("auto", 0.3) == "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device("auto", 5) == "cpu"
    assert choices()[:2] + choices()[3:] == [
        "Device: cpu, because the work is too small to repay starting a GPU.",
        "Device: cuda, because the H100 should finish this work sooner than the CPU.",
        "Device: cpu, because PyTorch finds no CUDA device.",
    ]


def test_without_a_card_that_is_the_reason_however_small_the_work(choices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert devices.choose_device("auto", 0) == "cpu"
    assert choices() == ["Device: cpu, because PyTorch finds no CUDA device."]


def test_a_card_that_torch_has_no_code_for_is_passed_over_or_refused(choices, monkeypatch):
    failure = RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for ...")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=failure))
    assert devices.choose_device("auto", 5) == "cpu"
    assert choices()[0].endswith(
        "cannot run on the card (CUDA error: no kernel image is available for execution on the device)."
    )
    with pytest.raises(ValueError, match=r"cannot run on the card .*no kernel image.*'cpu'"):
        devices.choose_device("cuda")


def test_mnist_takes_the_cpu_for_the_default_runs_and_cuda_for_long_ones_and_the_kernel_svm(choices):
    def device(recipes):
        return devices.choose_device("auto", sweep.saving_on_cuda(recipes, (60_000, 784)))

    def runs(count, epochs):
        return [MnistRecipe("svm", epochs=epochs, batch_size=64)] * count

    assert [device(own) for own in (runs(6, 10), runs(1, 10), runs(1, 300))] == ["cpu", "cpu", "cuda"]
    assert device([MnistRecipe("kernel-svm", C=10)]) == "cuda"


def test_small_work_is_settled_without_loading_torch():
    code = "from torchgd.runtime.devices import *; assert choose_device('auto', 1) == 'cpu'"
    code += "; import sys; sys.modules['torch']"
    assert "KeyError: 'torch'" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize("kind", [estimators.LogisticRegression, estimators.KernelSVMClassifier])
def test_a_small_fit_stays_on_the_cpu_and_mps_is_refused(kind, choices):
    X, y = np.arange(8.0)[:, None], np.arange(8) > 3
    assert kind(device="auto").fit(X, y).score(X, y) == 1
    assert set(choices()) == {"Device: cpu, because the work is too small to repay starting a GPU."}
    with pytest.raises(ValueError, match="needs float64, which Apple's mps device does not have"):
        kind(device="mps").fit(X, y)


def test_the_kernel_module_refuses_mps():
    model = nn.KernelSVM(torch.eye(3))
    model._buffers["centres"] = Mock(device=torch.device("mps"))
    with pytest.raises(ValueError, match="KernelSVM needs float64"):
        model(torch.eye(3))


@pytest.mark.parametrize(("platform", "limits"), [("linux", 1), ("win32", 0)])
def test_the_reader_limits_openmp_only_where_the_limit_is_its_own(platform, limits, monkeypatch):
    monkeypatch.setattr(ahead, "sys", Mock(platform=platform))
    monkeypatch.setattr(ahead, "_openmp", Mock())
    assert list(ahead.read_ahead((item for item in "ab"), torch.device("cpu"))) == ["a", "b"]
    assert ahead._openmp().limit.call_count == limits


@pytest.mark.cuda
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).add_(x.sum()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: np.asarray(x),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.long()[None] @ x.long()[:, None],
    ],
)
def test_the_card_refuses_what_cuda_refuses(mistake):
    mistake(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.cuda
def test_a_planted_mix_of_devices_fails_a_fit(monkeypatch):
    def train():
        model = nn.LinearSVM(2, 3, device="cuda")
        fit(model, optim.SGD(model.parameters()), torch.randn(6, 2), torch.arange(6) % 3, 1, engine="eager")

    train()
    monkeypatch.setattr("torchgd.training.eager.targets_of", lambda *given: targets_of(*given).cpu())
    with pytest.raises(RuntimeError, match="same device"):
        train()


@pytest.mark.cuda
def test_a_fit_that_fails_stops_drawing_orders():
    X = torch.randn(FEWEST_ROWS, 2)
    model, readers = nn.LinearSVM(2, 3, device="cuda"), set(parallel._readers)

    def fail(run):
        raise KeyError(len(parallel._readers - readers))

    with pytest.raises(KeyError) as error:  # whose traceback keeps the fit's objects alive
        fit(model, optim.SGD(model.parameters()), X, torch.arange(len(X)) % 3, 2, len(X) // 2, callbacks=[fail])
    assert error.value.args == (1,) and parallel._readers <= readers


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, request.param
    yield
    products.fp32_precision = before


def problem(estimator, form=np.asarray):
    generator = np.random.default_rng(0)
    X = generator.standard_normal((300, 24), np.float32) * (generator.random((300, 24)) < 0.5)
    scores = X @ generator.standard_normal((24, 3)) + generator.standard_normal((300, 3))
    return form(X), scores.argmax(1) if is_classifier(estimator) else scores[:, 0]


def outputs(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


@pytest.mark.cuda
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_every_estimator_finds_the_same_model(kind, form, precision):
    X, y = problem(kind(), form)
    few = {"cv": 2, "Cs": 2, "alphas": 2}
    options = {"tol": 1e-6} | {name: value for name, value in few.items() if name in kind().get_params()}
    models = [kind(device=device, **options).fit(X, y) for device in ("cuda", "cpu")]
    np.testing.assert_allclose(*(outputs(model, X) for model in models), atol=0.03)
    assert models[0].duality_gap_ <= 1e-6


@pytest.mark.cuda
@pytest.mark.parametrize("solver", ["sgdm", "adagrad"])
def test_a_model_is_pickled_without_cuda_tensors_and_goes_on_training(solver):
    model, on_cpu = (estimators.LinearSVMClassifier(solver=solver, device=device) for device in ("cuda", "cpu"))
    X, y = problem(model)
    data = pickle.dumps(model.partial_fit(X, y, classes=[0, 1, 2]))
    assert not any(b"cuda" in value for _, value, _ in pickletools.genops(data) if isinstance(value, bytes))
    on_cpu.partial_fit(X, y, classes=[0, 1, 2]).partial_fit(X, y)
    for own in (model, pickle.loads(data)):
        np.testing.assert_allclose(own.partial_fit(X, y).coef_, on_cpu.coef_, atol=1e-4)
        assert own._descent_._model.weight.is_cuda


@pytest.mark.cuda
def test_ranks_exchange_cpu_copies_for_a_checkpoint_and_it_resumes(tmp_path, monkeypatch):
    gathered = []
    monkeypatch.setattr(Ranks, "gather", lambda self, value: gathered.append(value) or [value])
    X, y, weights = torch.randn(20, 3), torch.arange(20) % 2, []
    for epochs, file in [(2, "a"), (4, "a"), (4, "b")]:
        model = nn.LinearSVM(3, device="cuda")
        fit(model, optim.Adam(model.parameters()), X, y, epochs, 8, checkpoint=tmp_path / file, resume=True)
        weights.append(model.weight)
    states = [own["optimizer"]["state"] for own in gathered if isinstance(own, dict) and "optimizer" in own]
    assert {tensor.device.type for state in states for own in state.values() for tensor in own.values()} == {"cpu"}
    assert torch.equal(weights[1], weights[2])


@pytest.mark.cuda
def test_orders_drawn_in_advance_are_the_cpus():
    X, y = torch.randn(10_000, 3), torch.randn(10_000)
    models = [nn.Adaline(3, device=device) for device in ("cuda", "cpu")]
    for model in models:
        fit(model, optim.SGD(model.parameters(), 0.5), X, y, 4, 2000)
    assert_close(models[0].weight.cpu(), models[1].weight)


@pytest.mark.cuda
def test_divergence_is_reported_with_a_rate_that_works():
    X, y, model = torch.rand(256, 300), torch.randn(256, 2), nn.Adaline(300, 2, device="cuda")
    with pytest.raises(DivergenceError) as raised:
        fit(model, optim.SGD(model.parameters(), 1e6), X, y, 5)
    assert model.weight.isfinite().all() and raised.value.suggested_lr < 0.03


@pytest.mark.cuda
def test_chunks_are_copied_on_the_stream_that_trains():
    streams, model = [], nn.Adaline(3, device="cuda")

    def chunks():
        for _ in range(4):
            streams.append(torch.cuda.current_stream())
            yield torch.ones(8, 3), torch.ones(8)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        fit(model, optim.SGD(model.parameters()), chunks, epochs=2, batch_size=8, prefetch=True)
    assert len(streams) >= 8 and all(own == stream for own in streams)


@pytest.mark.cuda
def test_the_kernel_module_on_rows_that_are_mostly_zeros():
    X, y = torch.rand(300, 1000) * (torch.rand(300, 1000) < 0.02), torch.arange(300) % 2
    models = [nn.KernelSVM(X, device=device) for device in ("cuda", "cpu")]
    for model in models:
        fit(model, optim.Adagrad(model.parameters()), X, y, 1)
    assert_close(*(model(X[:9]).cpu() for model in models), rtol=1e-3, atol=1e-3)


def command(capsys, *words):
    with pytest.raises(SystemExit) as raised:
        main([str(word) for word in words])
    out, err = capsys.readouterr()
    assert raised.value.code == 0, err
    return out, err


@pytest.mark.cuda
def test_the_mnist_command_reaches_what_it_does_on_the_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TORCHGD_DATA", raising=False)
    monkeypatch.setattr("torchgd.data.mnist.user_cache_path", lambda name: tmp_path)
    words = "mnist --model svm --model logistic --optimizer adam --lr 0.01 --epochs 1 --batch-size 250 --json"
    run = partial(command, capsys, *words.split(), "--logdir", tmp_path, "--out", tmp_path / "digits.safetensors")
    (on_card, _), (on_cpu, said) = run("--device", "cuda"), run()
    assert "Device: cpu, because the work is too small to repay starting a GPU." in said
    for own, expected in zip(json.loads(on_card), json.loads(on_cpu), strict=True):
        assert (own["device"], expected["device"]) == ("cuda", "cpu")
        assert own["test_accuracy"] == pytest.approx(expected["test_accuracy"], abs=0.005)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", ["--model logistic", "--model kernel-svm", "--model svm --stream", "--model svm --solver adagrad"]
)
def test_the_train_command(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = problem(estimators.LogisticRegression())
    header = ",".join([*(f"x{i}" for i in range(X.shape[1])), "y"])
    np.savetxt("table.csv", np.column_stack([X, y]), "%g", ",", header=header, comments="")
    words = [
        "train",
        "table.csv",
        "--target",
        "y",
        "--json",
        *options.split(),
        *(["--cache", "cache"] * ("stream" in options)),
    ]
    results = [json.loads(command(capsys, *words, "--device", device)[0]) for device in ("cuda", "auto")]
    assert results[0]["accuracy"] == pytest.approx(results[1]["accuracy"], abs=0.04)
