"""Map-style datasets, and what a third part of a batch means."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

from torchgd import fit, optim, suggest_lr
from torchgd.training.sources import indexed


class Pictures(Dataset):
    def __init__(self, X, y, transform=lambda picture: picture):
        self.pictures, self.labels, self.transform = X.view(-1, 1, 2, 3), y.tolist(), transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.pictures[index]), self.labels[index]


def with_noise(picture):
    return picture + random.random() * torch.randn_like(picture)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(indexed, "JOINED_ROWS", 40)
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 3)).double()


def trained(model, *data, **options):
    model = deepcopy(model)
    options = {"epochs": 3, "batch_size": 16, "loss": F.cross_entropy} | options
    history = fit(model, optim.SGD(model.parameters(), 0.1), *data, **options)
    return model.state_dict(), history


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"batch_size": None}, {"prefetch": True}])
def test_a_dataset_trains_as_its_rows_in_memory_do(model, blobs, options):
    state, history = trained(model, Pictures(*blobs), validation=Pictures(*blobs), **options)
    expected, in_memory = trained(model, *blobs, validation=blobs, engine="autograd", **options)
    assert_close(state, expected, rtol=0, atol=1e-12)
    assert (history.engine, history.steps) == ("fused", in_memory.steps)
    assert history.validation_accuracy == in_memory.validation_accuracy


def test_random_transforms_are_drawn_anew_in_each_epoch(model, blobs):
    loss = []
    optimizer = optim.SGD(model.parameters(), lr=0)
    for dataset in (Pictures(*blobs), Pictures(*blobs, with_noise)):
        loss.append(fit(model, optimizer, dataset, epochs=3, loss=F.cross_entropy, shuffle=False).loss)
    assert [len(set(epochs)) for epochs in loss] == [1, 3]


def test_a_fit_with_random_transforms_resumes_exactly_and_knows_its_data(model, blobs, tmp_path):
    dataset, results = Pictures(*blobs, with_noise), []
    for name, stages in (("whole", [3]), ("in parts", [1, 3])):
        torch.manual_seed(1)
        random.seed(1)
        for epochs in stages:
            state, _ = trained(model, dataset, epochs=epochs, checkpoint=tmp_path / name, resume=True)
        results.append(state)
    assert_close(*results, rtol=0, atol=0)
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        trained(model, Pictures(*blobs), checkpoint=tmp_path / "whole", resume=True)


def test_suggest_lr_takes_a_dataset(blobs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 3)).double()
    suggest = partial(suggest_lr, model, optim.SGD(model.parameters()), batch_size=None, loss=F.cross_entropy)
    assert suggest(Pictures(*blobs)) == suggest(*blobs)


def test_pictures_that_are_not_tensors_get_advice(model, blobs):
    with pytest.raises(ValueError, match="ToTensor"):
        trained(model, Pictures(*blobs, lambda picture: Image.new("L", (3, 2))))


@pytest.mark.parametrize(
    "container", [TensorDataset, lambda *parts: DataLoader(list(zip(*parts, strict=True)), 16), lambda *parts: [parts]]
)
def test_an_index_is_not_taken_for_a_weight(model, blobs, container):
    with pytest.raises(TypeError, match="weights or their indices"):
        trained(model, container(*blobs, torch.arange(150)))
    assert_close(
        trained(model, container(*blobs, torch.ones(150)), shuffle=False)[0], trained(model, *blobs, shuffle=False)[0]
    )


def test_a_tensor_dataset_that_overrides_its_length_trains_on_those_rows_alone(blobs):
    class FirstRows(TensorDataset):
        def __len__(self):
            return 20

    model = nn.Linear(6, 3, dtype=torch.float64)
    expected = deepcopy(model)
    X, y = blobs
    fit(model, optim.SGD(model.parameters(), 0.1, fused=False), FirstRows(X, y), loss=F.cross_entropy)
    fit(expected, optim.SGD(expected.parameters(), 0.1, fused=False), X[:20], y[:20], loss=F.cross_entropy)
    assert_close(model.state_dict(), expected.state_dict())
