import sqlite3
import threading

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from torchgd import DivergenceError, Shards, fit, suggest_lr
from torchgd.backends.cpu import layouts
from torchgd.nn import MLP, Adaline, LinearSVM
from torchgd.optim import SGD, SGDM
from torchgd.training import trainer
from torchgd.training.sources import iterated, mapped


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    """A window of 4 blocks of 4 rows, and chunks that are joined up to 40 rows."""
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 256)
    monkeypatch.setattr(mapped, "BLOCKS", 4)
    monkeypatch.setattr(iterated, "JOINED_ROWS", 40)


def trained(*data, **options):
    model = Adaline(6, 3, dtype=torch.float64)
    options = {"epochs": 3, "batch_size": 16} | options
    return model, fit(model, SGDM(model.parameters(), lr=0.01), *data, **options)


def assert_same(one, other):
    assert_close(one[0].state_dict(), other[0].state_dict(), rtol=1e-10, atol=1e-12)
    assert one[1].loss == pytest.approx(other[1].loss, rel=1e-10)
    assert (one[1].steps, one[1].engine) == (other[1].steps, other[1].engine)


def on_disk(tmp_path, X, mode="r"):
    np.save(tmp_path / "X.npy", X)
    return np.load(tmp_path / "X.npy", mmap_mode=mode)


@pytest.fixture
def readers_end():
    """Whether the readers that this test started come to an end."""
    earlier = set(threading.enumerate())

    def end():
        readers = [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("torchgd")]
        for reader in readers:
            reader.join(60)
        return not any(reader.is_alive() for reader in readers)

    return end


class Listed(Shards):
    def __init__(self, shards):
        self.shards, self.reads = shards, []

    def __len__(self):
        return len(self.shards)

    def read(self, index):
        self.reads.append(index)
        return self.shards[index]


class Recorder(torch.nn.Linear):
    """Notes each batch's y."""

    def __init__(self):
        super().__init__(6, 1, dtype=torch.float64)
        self.batches = []

    def loss(self, X, y):
        self.batches.append(y.tolist())
        return self(X).square().mean()


def batches_of(*data, **options):
    model = Recorder()
    fit(model, SGD(model.parameters(), lr=1e-3), *data, **options)
    return model.batches


@given(cuts=st.lists(st.integers(0, 150), max_size=8), sparse=st.booleans(), prefetch=st.booleans())
def test_however_the_rows_are_cut_they_train_as_one_array(blobs, cuts, sparse, prefetch):
    X, y = blobs
    weights = torch.linspace(0.5, 1.5, 150, dtype=torch.float64)
    form = scipy.sparse.csr_array if sparse else np.array
    pieces = zip(*(part.tensor_split(sorted(cuts)) for part in (X, y, weights)), strict=True)
    chunks = [(form(X.numpy()), *rest) for X, *rest in pieces]
    assert_same(trained(chunks, prefetch=prefetch), trained(X, y, sample_weight=weights, shuffle=False))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_schedule_and_the_average_run_on_across_chunks(blobs, engine, reduction):
    def run(*data):
        model = Adaline(6, 3, dtype=torch.float64)
        optimizer = SGDM(model.parameters(), lr=0.001)
        scheduler = OneCycleLR(optimizer, 0.003, total_steps=30)
        options = {"reduction": reduction, "engine": engine, "scheduler": scheduler, "average": 2, "shuffle": False}
        return model, fit(model, optimizer, *data, epochs=3, batch_size=16, **options)

    assert_same(run(DataLoader(TensorDataset(*blobs), batch_size=7)), run(*blobs))


def test_a_network_on_a_shuffling_loader_takes_the_steps_of_a_plain_loop(blobs, network):
    loader, twin = DataLoader(TensorDataset(*blobs), batch_size=32, shuffle=True), type(network)()
    twin.load_state_dict(network.state_dict())
    torch.manual_seed(1)
    fit(network, SGD(network.parameters(), lr=0.1), loader, epochs=2, batch_size=None)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for batch in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        twin.loss(*batch).backward()
        optimizer.step()
    assert_close(network.state_dict(), twin.state_dict())


def test_a_reader_may_reuse_its_buffer_and_keep_to_one_thread(blobs):
    X, y = blobs

    def chunks():
        buffer, connection = np.empty((10, 6)), sqlite3.connect(":memory:")  # which refuses any other thread
        for start in range(0, 150, 10):
            connection.execute("select 1")
            buffer[:] = X[start : start + 10].numpy()
            yield buffer, y[start : start + 10]
        connection.close()

    assert_same(trained(chunks), trained(X, y, shuffle=False))


def test_the_next_chunk_is_read_while_this_one_trains():
    reached = [threading.Event() for _ in range(4)]

    def chunks():
        for number, event in enumerate(reached):
            event.set()
            yield torch.ones(2, 6), torch.tensor([number] * 2)

    class Waiting(Recorder):
        def loss(self, X, y):
            assert reached[min(int(y[0]) + 1, 3)].wait(60)
            return super().loss(X, y)

    model, threads = Waiting(), torch.get_num_threads()
    fit(model, SGD(model.parameters()), chunks(), epochs=1, batch_size=None, prefetch=True)
    assert model.batches == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert torch.get_num_threads() == threads


def test_an_interrupt_does_not_wait_for_a_stalled_reader(readers_end):
    stalled, released, gave_up = threading.Event(), threading.Event(), []

    def chunks():
        yield torch.ones(2, 6), torch.zeros(2)
        stalled.set()
        gave_up.append(not released.wait(60))

    class Interrupted(Recorder):
        def loss(self, X, y):
            stalled.wait(60)
            raise KeyboardInterrupt

    model = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        fit(model, SGD(model.parameters()), chunks, batch_size=None, prefetch=True)
    assert not gave_up
    released.set()
    assert readers_end()


def test_a_sampler_is_told_the_epoch(blobs):
    dataset = TensorDataset(blobs[0], torch.arange(150))
    sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0)
    first, second = batches_of(DataLoader(dataset, 150, sampler=sampler), epochs=2, batch_size=None)
    assert first != second and sorted(first) == sorted(second)


def test_chunks_of_another_shape_are_not_joined():
    chunks = [(torch.ones(3, length, 6), torch.tensor([length] * 3)) for length in (1, 1, 2)]
    assert batches_of(chunks, epochs=1, batch_size=4) == [[1] * 4, [1] * 2, [2] * 3]


GOOD = np.ones((50, 6)), np.zeros(50, int)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: iter([GOOD]), "can be read only once"),
        (lambda: GOOD[0], "y is missing"),
        (lambda: [], "no rows in epoch 1"),
        (lambda: lambda chunks=iter([GOOD]): chunks, "no rows in epoch 2"),  # noqa: B008
        (lambda: [GOOD, {"X": 1}], r"\(X, y\) or .* chunk 1 is \{'X'"),
        (lambda: [GOOD, GOOD, (GOOD[0] * np.nan, GOOD[1])], "In chunk 2: X holds NaN"),
        (lambda: [GOOD, (GOOD[0], GOOD[1] + 3)], "In chunk 1: Classes must be 0 to 2"),
        (lambda: Listed([GOOD, (GOOD[0][:, :5], GOOD[1])]), r"In shard 1: X must have shape \(rows, 6\)"),
        (lambda: [GOOD, ([], []), (GOOD[0], np.ones((50, 3)))], "y is floating in chunk 2, and was integer before"),
        (lambda: Listed([]), "no rows"),
    ],
)
def test_bad_chunks_are_named_and_leave_no_reader_behind(data, message, readers_end):
    with pytest.raises((ValueError, TypeError), match=message):
        trained(data())
    assert readers_end()


def test_an_iterator_is_not_spent_on_trials(blobs):
    model, chunks = Adaline(6, 3), iter([blobs])
    with pytest.raises(TypeError, match="only once"):
        suggest_lr(model, SGD(model.parameters()), chunks)
    assert next(chunks) is blobs


def test_divergence_on_chunks_names_a_rate(blobs):
    model = Adaline(6, 3, dtype=torch.float64)
    with pytest.raises(DivergenceError) as caught:
        fit(model, SGDM(model.parameters(), lr=1e3), [blobs, blobs], batch_size=16)
    assert 0 < caught.value.suggested_lr < 1 and model.weight.isfinite().all()


@pytest.mark.parametrize("loss", [None, lambda scores, y: (scores - y).square().mean()], ids=["model's", "user's"])
def test_a_first_chunk_of_tiny_targets_is_no_measure_of_divergence(loss):
    X, model = torch.ones(100, 6), Adaline(6, 3, dtype=torch.float64)
    chunks = [(X, torch.full((100, 3), target)) for target in (1e-9, 1.0)]
    assert fit(model, SGDM(model.parameters(), lr=0.01), chunks, batch_size=10, loss=loss).stop_reason == "epochs"


def test_a_long_epoch_keeps_only_its_last_step_losses():
    def kept(*data):
        runs = []
        model = Adaline(1, dtype=torch.float64)
        fit(model, SGD(model.parameters()), *data, epochs=1, batch_size=1, shuffle=False, callbacks=[runs.append])
        return runs[0].step_losses

    chunk = trainer.KEPT_STEPS // 4
    X, y = torch.randn(2, 6 * chunk, 1, dtype=torch.float64)
    streamed = kept(list(zip(X.split(chunk), y.split(chunk), strict=True)))
    assert len(streamed) == trainer.KEPT_STEPS
    assert_close(streamed, kept(X, y)[-len(streamed) :])


def test_shards_are_shuffled_and_cut_into_even_batches(blobs):
    X, rows = blobs[0], torch.arange(150)
    pieces = [(X[:0], rows[:0]), *zip(X.split(33), rows.split(33), strict=True)]
    batches = batches_of(Listed(pieces), epochs=2, batch_size=16)
    assert sorted(map(len, batches)) == [9] * 4 + [11] * 24
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:14], batches[14:]))
    assert sorted(first) == sorted(second) == rows.tolist()
    assert [row // 33 for row in first] != [row // 33 for row in second] and batches[0] != sorted(batches[0])
    assert batches_of(Listed(pieces), epochs=2, batch_size=16, prefetch=False) == batches


FORMS = {
    "in place": lambda X: X,
    "float32": lambda X: X.astype("f4"),
    "big-endian": lambda X: X.astype(">f8"),
    "fortran": np.asfortranarray,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_map_in_its_own_order_trains_as_the_array(blobs, tmp_path, form):
    X, y = FORMS[form](blobs[0].numpy()), blobs[1]
    options = {"shuffle": False, "sample_weight": np.arange(3, 150.0), "batch_size": 20}
    runs = []
    streamed = trained(on_disk(tmp_path, X)[3:], y[3:], callbacks=[runs.append], **options)
    assert_same(streamed, trained(X[3:], y[3:], **options))
    assert len(runs[0].y) < runs[0].rows == 147


@pytest.mark.parametrize("form", ["in place", "fortran"])
def test_a_shuffled_map_gives_every_row_once_and_mixes_a_sorted_file(blobs, tmp_path, form):
    X = on_disk(tmp_path, FORMS[form](blobs[0].numpy()))
    batches = batches_of(X, np.arange(150), epochs=2, batch_size=16)
    assert list(map(len, batches)) == ([16] * 9 + [6]) * 2 and batches[:10] != batches[10:]
    assert sorted(row for batch in batches[:10] for row in batch) == list(range(150))
    assert all(min(batch) < 50 and max(batch) > 75 for batch in batches[:9])


def test_a_sorted_map_reaches_the_accuracy_of_the_array(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "BLOCKS", 32)
    y = torch.arange(3000) // 1000
    X = torch.randn(3000, 6, dtype=torch.float64) + 1.5 * torch.eye(6, dtype=torch.float64)[y]
    accuracies = []
    for data in (X, on_disk(tmp_path, X.numpy())):
        model = LinearSVM(6, 3, dtype=torch.float64)
        fit(model, SGD(model.parameters(), lr=0.03), data, y, epochs=10, batch_size=32)
        accuracies.append(model.accuracy(X, y))
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.003) and accuracies[0] > 0.7


@pytest.mark.parametrize("form", ["in place", "float32"])
def test_a_bad_number_in_a_map_is_found_by_its_row(blobs, tmp_path, form):
    blobs[0][131, 2] = torch.inf
    with pytest.raises(ValueError, match=r"X holds NaN or infinity.* in row 131"):
        trained(on_disk(tmp_path, FORMS[form](blobs[0].numpy())), blobs[1])


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_unsaved_edits_to_a_map_survive(blobs, tmp_path, mode):
    X = on_disk(tmp_path, blobs[0].numpy(), mode)
    X *= 2
    trained(X, blobs[1])
    assert (2 * blobs[0].numpy() == X).all()


def test_a_mapped_file_is_never_packed_into_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 1 << 18)
    X = np.memmap(tmp_path / "X", np.float64, "w+", shape=(2000, 600))
    X[:, :10] = np.random.default_rng(0).random((2000, 10))
    y = X[:, :3].argmax(1)
    packed = []
    pack_rows = layouts.pack_rows
    monkeypatch.setattr(layouts, "pack_rows", lambda X, *rest: packed.append(len(X)) or pack_rows(X, *rest))
    model = MLP(600, [64], 3, dtype=torch.float64)

    assert fit(model, SGD(model.parameters()), X, y, 2).engine == "fused"
    assert len(X) not in packed
    fit(model, SGD(model.parameters()), np.array(X), y, 1)
    assert len(X) in packed
