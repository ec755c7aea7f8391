"""Fits are logged, and the events read back with TensorBoard's own reader."""

import errno
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix as sklearn_confusion_matrix
from sklearn.metrics import precision_score, recall_score
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray
from torch.optim.lr_scheduler import StepLR

import torchgd
from torchgd.formulas.losses import HINGE
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGD, SGDM, Adagrad
from torchgd.progress import Linear, watch
from torchgd.report import TensorBoard
from torchgd.report.events import new_run_folder
from torchgd.report.images import confusion_image, weights_image
from torchgd.report.tensorboard import SNAPSHOTS

generator = torch.Generator().manual_seed(0)
X, X_TEST = torch.randn(90, 6, generator=generator).split([60, 30])
Y, Y_TEST = X[:, :3].argmax(1), X_TEST[:, :3].argmax(1)


def read(board):
    return EventAccumulator(str(board.folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def curve(events, tag):
    return [event.value for event in events.Scalars(tag)]


def last_picture(events, tag):
    return np.asarray(Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)))


def hyperparameters(events):
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


def fit(board, model=None, optimizer=SGD, data=(X, Y), lr=0.1, more=(), **options):
    model = model or LinearSVM(6, 3)
    options = {"epochs": 3, "batch_size": 16, "callbacks": [board, *more]} | options
    return model, torchgd.fit(model, optimizer(model.parameters(), lr=lr), *data, **options)


class Network(torch.nn.Module):
    """Has no closed-form gradient, and behaves differently in training."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Dropout(), torch.nn.Linear(6, 3))

    def loss(self, X, y, reduction="mean"):
        return torch.nn.functional.cross_entropy(self.layers(X), y, reduction=reduction)


def autograd_norm(model):
    gradients = torch.autograd.grad(model.loss(X, Y), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()


@pytest.mark.parametrize("engine", ["fused", "autograd"])
def test_the_events_hold_what_the_fit_did(tmp_path, engine):
    names = ["<b>one</b>", "two", "three"]
    board = TensorBoard(tmp_path, test=(X_TEST, Y_TEST), image_shape=(2, 3), classes=names)
    model = LinearSVM(6, 3)
    optimizer = SGD(model.parameters(), lr=0.1)
    options = {"scheduler": StepLR(optimizer, 1, 0.5), "validation": (X[:20], Y[:20]), "engine": engine}
    history = torchgd.fit(model, optimizer, X, Y, epochs=3, batch_size=15, callbacks=[board], **options)
    events = read(board)

    for tag, expected in {
        "loss/train": history.loss,
        "loss/validation": history.validation_loss,
        "accuracy/validation": history.validation_accuracy,
        "optimizer/learning_rate": [0.1, 0.05, 0.025],
    }.items():
        assert curve(events, tag) == pytest.approx(expected)
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3]
    for tag, expected in {
        "loss/test": model.loss(X_TEST, Y_TEST).item(),
        "accuracy/test": (model(X_TEST).argmax(1) == Y_TEST).double().mean().item(),
        "accuracy/train_sample": (model(X).argmax(1) == Y).double().mean().item(),
        "optimizer/gradient_norm": autograd_norm(model),
    }.items():
        assert curve(events, tag)[-1] == pytest.approx(expected, rel=1e-5)
    assert [event.step for event in events.Scalars("loss/train_by_step")] == list(range(1, 13))
    assert np.reshape(curve(events, "loss/train_by_step"), (3, 4)).mean(1) == pytest.approx(history.loss)

    for name, parameter in model.named_parameters():
        histogram = events.Histograms(f"parameters/{name}")[-1].histogram_value
        assert (histogram.num, histogram.max) == (parameter.numel(), parameter.max().item())
    weights = model.weight.detach().double().numpy().reshape(3, 2, 3)
    np.testing.assert_array_equal(last_picture(events, "images/weights"), weights_image(weights, names))
    counts = sklearn_confusion_matrix(Y_TEST, model.predict(X_TEST))
    np.testing.assert_array_equal(last_picture(events, "images/confusion_test"), confusion_image(counts, names))


def test_every_run_holds_the_same_hyperparameters_beside_its_curves(tmp_path):
    boards = [TensorBoard(tmp_path, dataset="toy", seed=7), TensorBoard(tmp_path), TensorBoard(tmp_path)]
    for board, optimizer in zip(boards, (SGDM, Adagrad, torch.optim.Adam), strict=True):
        fit(board, optimizer=optimizer)
    first, *others = [hyperparameters(read(board)) for board in boards]
    assert first == {
        **{"dataset": "toy", "model": "LinearSVM", "optimizer": "SGDM", "engine": "fused", "device": "cpu"},
        **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0, "batch_size": 16, "epochs": 3, "train_rows": 60, "seed": "7"},
    }
    for other in others:
        assert {key: type(value) for key, value in other.items()} == {key: type(value) for key, value in first.items()}
    assert others[1]["optimizer"] == "torch.Adam"
    assert sorted(file.parent for file in tmp_path.rglob("events.*")) == sorted(board.folder for board in boards)


def test_a_callback_used_twice_makes_two_runs(tmp_path):
    board = TensorBoard(tmp_path)
    fit(board)
    fit(board, epochs=2)
    assert len(list(tmp_path.iterdir())) == 2
    assert len(curve(read(board), "loss/train")) == 2


def test_runs_that_start_together_get_their_own_folders_inside_logdir(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: new_run_folder(tmp_path, "../a/b"), range(20)))
    assert len(folders) == 20
    assert folders == set(tmp_path.iterdir())


def test_a_long_fit_keeps_few_snapshots_and_the_last(tmp_path):
    board = TensorBoard(tmp_path, image_shape=(2, 3))
    fit(board, epochs=47)
    steps = [event.step for event in read(board).Images("images/weights")]
    assert len(steps) <= SNAPSHOTS
    assert steps[-1] == 47


def test_logging_does_not_change_the_fit_of_any_module(tmp_path):
    board, models = TensorBoard(tmp_path, test=(X_TEST, Y_TEST)), []
    for callbacks in ([], [board]):
        torch.manual_seed(0)
        models.append(fit(board, Network(), callbacks=callbacks)[0])
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert curve(read(board), "optimizer/gradient_norm")[-1] == pytest.approx(autograd_norm(models[1].eval()))


def test_regression_has_no_accuracy_or_confusion_matrix(tmp_path):
    board = TensorBoard(tmp_path)
    fit(board, Adaline(6), data=(X, X.sum(1)))
    tags = read(board).Tags()
    assert "loss/train" in tags["scalars"]
    assert [tag for tag in tags["scalars"] if "accuracy" in tag] == tags["images"] == []


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_rows_and_arrays_give_the_curves_of_dense_tensors(tmp_path):
    dense = TensorBoard(tmp_path, test=(X_TEST, Y_TEST))
    sparse = TensorBoard(tmp_path, test=(X_TEST.numpy(), Y_TEST.numpy()))
    fit(dense)
    fit(sparse, data=(X.to_sparse_csr(), Y))
    for tag in ("optimizer/gradient_norm", "accuracy/train_sample", "loss/test"):
        assert curve(read(sparse), tag) == pytest.approx(curve(read(dense), tag), rel=1e-4)


@pytest.mark.parametrize("negative", [0, -1])
def test_one_output_has_two_classes(tmp_path, negative):
    board, y = TensorBoard(tmp_path, image_shape=(2, 3)), torch.where(Y == 0, 1, negative)
    model, _ = fit(board, LinearSVM(6), data=(X, y))
    expected = sklearn_confusion_matrix(y > 0, model(X).flatten() >= 0)
    drawn = last_picture(read(board), "images/confusion_train_sample")
    np.testing.assert_array_equal(drawn, confusion_image(expected, ["-1", "+1"]))
    assert sorted(read(board).Tags()["images"]) == ["images/confusion_train_sample", "images/weights"]


def test_an_interrupted_fit_keeps_its_finished_epochs(tmp_path):
    def interrupt(run):
        if run.history.epochs == 2:
            raise KeyboardInterrupt

    board = TensorBoard(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(board, more=[interrupt])
    assert len(curve(read(board), "loss/train")) == 2


@pytest.mark.parametrize("batch_size", [16, None])
@pytest.mark.parametrize("lr", [10.0, 1e30, 3e38])
def test_logging_does_not_hide_divergence(tmp_path, lr, batch_size):
    with pytest.raises(torchgd.DivergenceError):
        fit(TensorBoard(tmp_path, image_shape=(2, 3)), Adaline(6, 3), lr=lr, epochs=50, batch_size=batch_size)


@pytest.mark.parametrize(("lr", "epochs"), [(4, 1), (1e4, 0)], ids=["kept", "undone"])
def test_a_fit_that_diverges_in_its_first_epoch_has_a_curve(tmp_path, lr, epochs):
    board = TensorBoard(tmp_path)
    with pytest.raises(torchgd.DivergenceError) as raised:
        fit(board, Adaline(6, 3), lr=lr, batch_size=4)
    points = read(board).Scalars("loss/train_by_step")
    assert raised.value.history.epochs == epochs
    assert [point.step for point in points] == list(range(1, len(points) + 1))
    assert points[0].value == 1.5 and 1e15 < points[-1].value < np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_shape": (2, 2)}, "one input for each pixel"),
        ({"classes": ["a", "b"]}, "2 names, but the model has 3"),
        ({"test": (X_TEST[:, :5], Y_TEST)}, "5"),
    ],
)
def test_settings_that_do_not_fit_the_model_fail_before_training(tmp_path, options, message):
    model = LinearSVM(6, 3)
    with pytest.raises(ValueError, match=message):
        fit(TensorBoard(tmp_path, **options), model)
    assert not model.weight.any()
    assert list(tmp_path.iterdir()) == []


def test_the_hyperparameters_hold_the_seed_of_the_fit_and_the_users_own(tmp_path):
    board = TensorBoard(tmp_path, hparams={"width": 32, "features": Path("pixels")})
    fit(board, seed=1)
    logged = hyperparameters(read(board))
    assert (logged["seed"], logged["width"], logged["features"]) == ("1", 32, "pixels")


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_solver_measured_in_numpy_logs_what_its_torch_model_would(tmp_path, outputs):
    torch.manual_seed(0)
    model, board, seen = LinearSVM(6, outputs, "random"), TensorBoard(tmp_path), []
    y, weights = Y if outputs > 1 else (Y > 0).long(), [p.detach().double().numpy() for p in model.parameters()]
    data, held_out = (X.numpy(), y.numpy()), (X[:20].numpy(), y[:20].numpy())
    with watch("newton", board, Linear(HINGE, outputs), data, 9, validation=held_out) as watcher:
        watcher.record([1.0], lambda: weights)
    with watch("newton", lambda run: seen.append(run.model(run.X)), Linear(HINGE, outputs), data, 9) as watcher:
        watcher.record([1.0], lambda: weights)
    torch.testing.assert_close(seen, [model(X)])
    for tag, expected in {
        "loss/validation": model.loss(X[:20], y[:20]).item(),
        "accuracy/train_sample": model.accuracy(X, y),
        "optimizer/gradient_norm": torch.nn.utils.get_total_norm(model.gradient(X, y)).item(),
    }.items():
        assert curve(read(board), tag) == pytest.approx([expected], rel=1e-5)


def test_logging_a_solver_loads_no_heavy_library(tmp_path):
    program = f"""
import sys, numpy as np
from torchgd.formulas.losses import HINGE
from torchgd.progress import Linear, watch
from torchgd.report import ProgressBar, TensorBoard
data = np.eye(2), np.arange(2)
with watch("newton", [TensorBoard({str(tmp_path)!r}), ProgressBar()], Linear(HINGE, 1), data, 9, validation=data) as w:
    w.record([1.0], lambda: (np.ones((1, 2)), np.zeros(1)))
assert not {{"torch", "numba", "sklearn", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(tmp_path.glob("*/events.*"))


def test_a_full_disk_costs_one_note_and_not_the_fit(tmp_path, monkeypatch, capsys):
    def fill_disk(run):
        def refuse(*arguments):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "open", refuse)

    board = TensorBoard(tmp_path)
    assert fit(board, more=[fill_disk])[1].epochs == 3
    board.log_summary({"accuracy": 1.0}, [])
    monkeypatch.undo()
    assert capsys.readouterr().err.count("No space left on device") == 1
    assert len(curve(read(board), "loss/train")) == 1


def test_a_folder_that_cannot_be_made_costs_a_note_and_not_the_fit(tmp_path, capsys):
    (tmp_path / "file").touch()
    board = TensorBoard(tmp_path / "file" / "runs")
    assert fit(board)[1].epochs == 3 and board.folder is None
    assert "Going on without it" in capsys.readouterr().err


def test_the_precision_recall_curve(tmp_path):
    board, positive, probability = TensorBoard(tmp_path), (Y == 0).numpy(), X[:, 0].sigmoid().numpy()
    board.log_summary({}, [], (positive, probability))
    table = make_ndarray(read(board).Tensors("precision_recall/held_out")[0].tensor_proto)
    expected = [score(positive, probability >= 0.5) for score in (precision_score, recall_score)]
    assert table[4:, table.shape[1] // 2] == pytest.approx(expected)
    assert (table[:4].sum(0) == len(Y)).all()


def test_a_network_is_logged_where_gradients_are_switched_off(tmp_path):
    board = TensorBoard(tmp_path)
    with torch.no_grad():
        fit(board, Network())
    assert min(curve(read(board), "optimizer/gradient_norm")) > 0
