import errno
import os
import random
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from torch.optim import lr_scheduler as schedulers
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchgd import Callback, EarlyStopping, LossPlateau, WeightsSettled, fit
from torchgd.nn import Adaline, LinearSVM
from torchgd.optim import SGD, SGDM, Adagrad, RandomSearch
from torchgd.report import TensorBoard
from torchgd.runtime import storage
from torchgd.training import fused


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder" / "fit.safetensors"


def interrupt_at(epoch):
    """Ends the fit after that epoch's training and before its checkpoint."""

    def callback(run):
        if run.history.epochs == epoch:
            raise KeyboardInterrupt

    return callback


def linear(rule=SGDM, lr=0.01, **settings):
    model = Adaline(6, 3, dtype=torch.float64)
    return model, rule(model.parameters(), lr=lr, **settings)


def steps_then_ramp(optimizer):
    parts = [schedulers.LinearLR(optimizer, total_iters=4), schedulers.MultiStepLR(optimizer, [1, 2])]
    return schedulers.SequentialLR(optimizer, parts, [4])


CASES = {
    "plain": (SGDM, lambda optimizer: {}),
    "average": (Adagrad, lambda optimizer: {"average": 2, "seed": None}),
    "by step": (SGDM, lambda optimizer: {"scheduler": schedulers.OneCycleLR(optimizer, 0.02, total_steps=80)}),
    "nested schedulers": (SGDM, lambda optimizer: {"scheduler": steps_then_ramp(optimizer)}),
    "plateau": (
        SGDM,
        lambda optimizer: {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)},
    ),
    "early stopping": (SGDM, lambda optimizer: {"stop": EarlyStopping(tol=0.05, patience=4)}),
    "other rules": (SGDM, lambda optimizer: {"stop": [LossPlateau(10, 5, 0.1), WeightsSettled(10, 7)]}),
    "adam": (torch.optim.Adam, lambda optimizer: {}),
    "lbfgs": (lambda params, lr: torch.optim.LBFGS(params, lr, max_iter=1), lambda optimizer: {}),
    "random search": (lambda params, lr: RandomSearch(params), lambda optimizer: {}),
}


def assert_identical(one, other):
    assert_close(one[0].state_dict(), other[0].state_dict(), rtol=0, atol=0)
    assert asdict(replace(one[1], seconds=[])) == asdict(replace(other[1], seconds=[]))
    assert one[1].seconds == sorted(one[1].seconds) and len(one[1].seconds) == one[1].epochs


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_fit_is_the_unbroken_one(blobs, file, case):
    def run(seed, **more):
        torch.manual_seed(seed)
        rule, options = CASES[case]
        model, optimizer = linear(rule)
        return model, fit(model, optimizer, *blobs, 8, 16, validation=blobs, **options(optimizer), **more)

    unbroken = run(0)
    for seed, epoch in enumerate([1, 4]):
        with pytest.raises(KeyboardInterrupt):
            run(seed, checkpoint=file, resume=True, callbacks=[interrupt_at(epoch)])
    trained = []
    assert_identical(run(2, checkpoint=file, resume=True, callbacks=[trained.append]), unbroken)
    assert len(trained) == unbroken[1].epochs - 3
    assert_identical(run(3, checkpoint=file, resume=True, callbacks=[pytest.fail]), unbroken)


class Thawing(Callback):
    def on_start(self, run):
        torch.randn(3)

    def on_epoch(self, run):
        if run.history.epochs == 1:
            run.model.requires_grad_(True)


@pytest.mark.parametrize("own_generator", [False, True])
def test_every_random_generator_and_a_callback_s_edit_go_on(blobs, network, file, own_generator):
    def run(seed, *more, checkpoint):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        model = type(network)()
        model.register_forward_hook(lambda _, X, scores: scores * (1 + random.random() + np.random.randn() / 10))
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        loader = DataLoader(TensorDataset(*blobs), 40, shuffle=True, drop_last=True, generator=generator)
        callbacks = [Thawing(), *more]
        model[0].requires_grad_(False)
        options = {"epochs": 3, "checkpoint": checkpoint, "resume": True, "callbacks": callbacks}
        return model, fit(model, SGDM(model.parameters(), 0.01), loader, **options)

    with pytest.raises(KeyboardInterrupt):
        run(0, interrupt_at(2), checkpoint=file)
    assert_identical(run(1, checkpoint=file), run(0, checkpoint=file.with_name("unbroken")))


def test_decay_on_sparse_rows_does_not_depend_on_the_clock(monkeypatch):
    X, y = scipy.sparse.random_array((200, 3000), density=0.002, format="csr", rng=0), np.arange(200) % 2
    monkeypatch.setattr(fused, "FIRST_CALL_WORK", 1000)

    def run(seconds):
        monkeypatch.setattr(fused, "CALL_SECONDS", seconds)
        model = LinearSVM(3000)
        return model, fit(model, SGD(model.parameters(), lr=0.1, weight_decay=0.01), X, y, 4, 4)

    assert_identical(run(1e-9), run(1e3))


def test_the_same_objects_resume_and_the_limit_may_be_raised(blobs, file):
    def run(model, optimizer, scheduler, epochs, **more):
        return model, fit(model, optimizer, *blobs, epochs, scheduler=scheduler, **more)

    own, fresh, later = (
        (*pair, schedulers.ReduceLROnPlateau(pair[1], patience=0, threshold=0.5))
        for pair in (linear(), linear(), linear())
    )
    run(*own, 3, checkpoint=file)
    resumed = run(*own, 5, checkpoint=file, resume=True)
    assert_identical(resumed, run(*fresh, 5))
    assert_identical(resumed, run(*later, 5, checkpoint=file, resume=True))


def test_a_rule_of_the_user_s_own_is_asked_again(blobs, file):
    def epochs(limit):
        options = {"checkpoint": file, "resume": True}
        return fit(*linear(), *blobs, stop=lambda run: run.history.epochs >= limit, **options).epochs

    assert [epochs(2), epochs(2), epochs(4)] == [2, 2, 4]


def test_a_fingerprint_stands_for_the_data(blobs, file):
    class Named(list):
        fingerprint = "v2.0.1"

    fit(*linear(), Named([blobs]), epochs=1, checkpoint=file)
    assert fit(*linear(), Named([blobs, blobs]), epochs=2, checkpoint=file, resume=True).steps == 3 + 5
    for Named.fingerprint, message in [("v2.1", "v2.1 here and v2.0.1 there"), (lambda self: "", "must be a string")]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit(*linear(), Named([blobs]), epochs=3, checkpoint=file, resume=True)


def test_an_old_copy_of_a_checkpoint_branches_the_curves(blobs, file, tmp_path):
    def run(epochs):
        board = TensorBoard(tmp_path / "runs")
        fit(*linear(), *blobs, epochs, checkpoint=file, resume=True, callbacks=[board])
        return board.folder

    first, copy = run(2), file.read_bytes()
    assert run(4) == first
    file.write_bytes(copy)
    for folder, steps in [(run(3), [1, 2, 3]), (first, [1, 2, 3, 4])]:
        events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        assert [event.step for event in events.Scalars("loss/train")] == steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: {"X": X.flip(0)}, "data's checksum of X is"),
        (lambda X, y: {"y": y.roll(1)}, "data's checksum of y is"),
        (lambda X, y: {"X": X[1:], "y": y[1:]}, "data's number of rows is 149 here and 150 there"),
        (lambda X, y: {"sample_weight": 1.0 + y}, "sample_weight"),
        (lambda X, y: {"validation": (X, y)}, "validation data"),
        (lambda X, y: {"batch_size": 8}, "batch_size is 8 here and 64 there"),
        (lambda X, y: {"seed": 1}, "seed is 1 here and 0 there"),
        (lambda X, y: {"stop": LossPlateau()}, "stopping rule"),
        (lambda X, y: {"pair": linear(lr=0.02)}, "group 0 lr is 0.02 here and 0.01 there"),
        (lambda X, y: {"pair": linear(momentum=0.5)}, "momentum is 0.5 here and 0.9 there"),
        (lambda X, y: {"pair": linear(Adagrad)}, "optimizer is Adagrad here and SGDM there"),
        (lambda X, y: {"pair": (m := LinearSVM(6, 3).double(), SGDM(m.parameters(), 0.01))}, "model is LinearSVM"),
        (lambda X, y: {"pair": (p := linear()), "scheduler": schedulers.StepLR(p[1], 2)}, "scheduler is StepLR here"),
        (lambda X, y: {"epochs": 1}, "2 epochs behind it, more than the 1"),
        (lambda X, y: {"resume": False}, "exists. Resume from it"),
    ],
)
def test_another_fit_is_refused_by_name_and_nothing_changes(blobs, file, change, message):
    options = {"X": blobs[0], "y": blobs[1], "epochs": 2, "checkpoint": file, "resume": True}
    fit(*linear(), **options)
    before, options = file.read_bytes(), options | change(*blobs)
    model, optimizer = options.pop("pair", None) or linear()
    with pytest.raises((ValueError, FileExistsError), match=message):
        fit(model, optimizer, **options)
    assert file.read_bytes() == before and not model.weight.any()


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_chunks_are_known_in_any_order_but_not_with_other_labels(blobs, file, form):
    def run(rows, labels):
        chunks = [(form(blobs[0][part].numpy()), labels[part]) for part in rows.split(40)]
        return fit(*linear(), chunks, epochs=1, checkpoint=file, resume=True)

    first = run(torch.arange(150), blobs[1])
    assert run(torch.randperm(150), blobs[1]) == first
    with pytest.raises(ValueError, match="checksum of the chunks"):
        run(torch.arange(150), blobs[1].roll(1))


def test_a_damaged_file_is_refused_and_kept(blobs, file):
    fit(*linear(), *blobs, 1, checkpoint=file)
    file.write_bytes(damaged := file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        fit(*linear(), *blobs, 2, checkpoint=file, resume=True)
    assert file.read_bytes() == damaged


def test_a_full_disk_leaves_the_last_checkpoint_whole(blobs, file, monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(run):
        if run.history.epochs == 3:
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match=r"No space left on device.*fit\.safetensors"):
        fit(*linear(), *blobs, 5, checkpoint=file, callbacks=[fill])
    monkeypatch.undo()
    assert list(file.parent.iterdir()) == [file]
    assert len(storage.read(file, "checkpoint")["ranks"][0]["history"]["loss"]) == 2
    assert fit(*linear(), *blobs, 5, checkpoint=file, resume=True).loss == fit(*linear(), *blobs, 5).loss


def test_the_curves_go_on_without_a_break_or_a_double(blobs, file, tmp_path):
    def run(name, *more):
        board = TensorBoard(tmp_path / name)
        fit(*linear(), *blobs, 6, checkpoint=file.with_name(name), resume=True, callbacks=[board, *more])
        assert list(board.logdir.iterdir()) == [board.folder]
        events = EventAccumulator(str(board.folder), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False).Reload()
        tags = events.Tags()
        curves = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags["scalars"] if "time" not in tag}
        pictures = {tag: [event.step for event in events.Images(tag)] for tag in tags["images"]}
        return curves, pictures, [event.step for event in events.Histograms("parameters/weight")]

    for epoch in (1, 3, 3, 5):
        with pytest.raises(KeyboardInterrupt):
            run("broken", interrupt_at(epoch))
    resumed = run("broken")
    assert [step for step, _ in resumed[0]["loss/train"]] == [1, 2, 3, 4, 5, 6]
    assert resumed == run("unbroken") == run("broken")


def stored_fit(**options):
    X, y = torch.arange(60.0).reshape(10, 6).remainder(7).div(8), torch.arange(10) % 3
    model, optimizer = linear()
    options |= {"scheduler": schedulers.StepLR(optimizer, 2), "stop": EarlyStopping(), "validation": (X, y)}
    return model, fit(model, optimizer, X, y, 5, 4, average=2, **options)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_checkpoint_resumes(tmp_path, version):
    file = tmp_path / "copy"
    file.write_bytes((Path(__file__).parent / f"version-{version}/checkpoint.safetensors").read_bytes())
    trained = []
    resumed, unbroken = stored_fit(checkpoint=file, resume=True, callbacks=[trained.append]), stored_fit()
    assert_close(resumed[0].state_dict(), unbroken[0].state_dict())
    assert len(trained) == 2 and resumed[1].loss == pytest.approx(unbroken[1].loss)


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks")
def test_killed_at_twenty_random_moments_it_ends_the_same(tmp_path, run_script):
    printed = run_script(Path(__file__).with_name("killed_fits.py"), tmp_path)
    assert printed.out.splitlines() == ["array: 20 kills, identical", "map: 20 kills, identical"]
    assert not list(tmp_path.glob(".*"))
