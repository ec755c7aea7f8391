"""What `fit` does to networks that run on autograd: their modes, and their accuracy."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchgd import fit
from torchgd.optim import SGD
from torchgd.report import TensorBoard


@pytest.mark.parametrize("frozen_by", ["requires_grad", "the optimizer"])
def test_a_frozen_backbone_keeps_its_mode(blobs, frozen_by):
    backbone = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)).requires_grad_(frozen_by != "requires_grad")
    model = nn.Sequential(backbone, nn.BatchNorm1d(6), nn.Linear(6, 3)).double().eval()
    expected = deepcopy(model)
    expected[1:].train()
    optimizer = torch.optim.SGD(expected[1:].parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(expected(blobs[0]), blobs[1]).backward()
        optimizer.step()

    fit(model, SGD(model[1:].parameters(), 0.1, fused=False), *blobs, 3, None, loss=F.cross_entropy, validation=blobs)
    assert_close(model.state_dict(), expected.state_dict())
    assert not any(part.training for part in model.modules())


def flattened(scores, y):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten())


@pytest.mark.parametrize(("length", "accuracy"), [(8, [1.0]), (16, [])], ids=["certain", "ambiguous"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_language_model_gets_the_right_accuracy_or_none(tmp_path, length, accuracy, sparse):
    model = nn.Embedding.from_pretrained(torch.eye(16), freeze=False, sparse=sparse)
    tokens = torch.randint(16, (256, length))
    options = {"loss": flattened, "validation": (tokens, tokens), "callbacks": [TensorBoard(tmp_path)]}
    history = fit(model, SGD(model.parameters(), fused=False), tokens, tokens, 1, **options)
    assert history.validation_accuracy == accuracy


def test_whole_numbers_that_are_no_classes_have_no_accuracy(blobs):
    def gaussian(outputs, y):
        return F.gaussian_nll_loss(outputs[:, 0], y, outputs[:, 1].exp())

    model, counts = nn.Linear(6, 2), (blobs[0], 5 * blobs[1])
    history = fit(model, SGD(model.parameters(), 1e-5, fused=False), *counts, 1, loss=gaussian, validation=counts)
    assert not history.validation_accuracy
