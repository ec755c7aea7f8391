"""What `fit` does to networks that run on autograd: their modes, and their accuracy."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchgd import Callback, fit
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


@pytest.mark.parametrize("held", [False, True])
def test_a_normalisation_without_parameters_learns_unless_it_is_frozen_or_held(blobs, held):
    backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, affine=False)).requires_grad_(False)
    probe_norm = nn.BatchNorm1d(6, affine=False)
    model = nn.Sequential(backbone, probe_norm, nn.Linear(6, 3)).double().eval()
    if held:
        model.train()
        model[:2].eval()
    fit(model, SGD(model[2].parameters(), 0.1, fused=False), *blobs, 3, None, loss=F.cross_entropy)
    assert backbone[1].num_batches_tracked == 0
    assert probe_norm.num_batches_tracked == (0 if held else 3)


def flattened(scores, y):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten())


@pytest.mark.parametrize("length", [8, 16])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_language_model_gets_the_right_accuracy(tmp_path, length, sparse):
    model = nn.Embedding.from_pretrained(torch.eye(16), freeze=False, sparse=sparse)
    tokens = torch.randint(16, (256, length))
    options = {"loss": flattened, "validation": (tokens, tokens), "callbacks": [TensorBoard(tmp_path)]}
    history = fit(model, SGD(model.parameters(), fused=False), tokens, tokens, 1, **options)
    assert history.validation_accuracy == [1.0]


def shifted(scores, y):
    return flattened(scores[:, :-1], y[:, 1:])


def padded(scores, y):
    return nn.NLLLoss(ignore_index=0)(scores[:, :-1].log_softmax(2).transpose(1, 2), target=y[:, 1:])


def by_hand(scores, y):
    return -scores[:, :-1].log_softmax(2).gather(2, y[:, 1:, None]).mean()


@pytest.mark.parametrize(("loss", "accuracy"), [(shifted, [5 / 7]), (padded, [1.0]), (by_hand, [])])
def test_accuracy_is_of_the_tokens_that_the_loss_compares(loss, accuracy):
    model = nn.Embedding.from_pretrained(torch.eye(16).roll(1, 1), freeze=False)  # predicts the next number
    tokens = torch.randint(1, 9, (300, 1)) + torch.arange(8)
    tokens[:, 6:] = 0
    optimizer = SGD(model.parameters(), fused=False)
    history = fit(model, optimizer, tokens, tokens, 1, loss=loss, validation=(tokens, tokens))
    assert history.validation_accuracy == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("loss", "accuracy"),
    [
        (lambda scores, y: F.cross_entropy(scores - 5 * F.one_hot(y, 3), y), [2 / 3]),
        (lambda scores, y: F.cross_entropy(scores, y, ignore_index=0), [1.0]),
        (lambda embeddings, y: F.cross_entropy(embeddings @ torch.ones(3, 4), y), []),
    ],
    ids=["margin", "ignored", "embeddings"],
)
def test_accuracy_with_a_class_for_each_row(loss, accuracy):
    model = nn.Embedding.from_pretrained(torch.eye(3)[[1, 1, 2]], freeze=False)
    y = torch.arange(3)
    history = fit(model, SGD(model.parameters(), fused=False), y, y, 1, loss=loss, validation=(y, y))
    assert history.validation_accuracy == pytest.approx(accuracy)


class Squeezed(nn.Linear):
    def forward(self, X):
        return super().forward(X).squeeze()


@pytest.mark.parametrize(("outputs", "loss"), [(1, F.binary_cross_entropy_with_logits), (2, F.cross_entropy)])
def test_a_model_that_squeezes_takes_a_last_batch_of_one_row(outputs, loss):
    X = torch.randn(257, 4)
    y = (X[:, 0] > 0).long()
    model = Squeezed(4, outputs)
    history = fit(model, SGD(model.parameters(), 1.0, fused=False), X, y, 1, loss=loss, validation=(X, y))
    predicted = model(X) >= 0 if outputs == 1 else model(X).argmax(1)
    assert history.validation_accuracy == [pytest.approx((predicted == y).double().mean().item())]


class Adapted(nn.Linear):
    """Trains a change to frozen weights, and merges it into them for evaluation."""

    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.weight.requires_grad_(False)
        self.change = nn.Parameter(torch.zeros_like(self.weight))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.change.data if mode else self.change.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, X):
        return F.linear(X, self.weight if self.merged else self.weight + self.change, self.bias)


def test_validation_leaves_a_layer_that_overrides_train_training(blobs):
    expected = nn.Sequential(Adapted())
    model = deepcopy(expected)
    fit(expected, SGD(expected.parameters(), 0.1, fused=False), *blobs, 3, loss=F.cross_entropy)
    fit(model, SGD(model.parameters(), 0.1, fused=False), *blobs, 3, loss=F.cross_entropy, validation=blobs)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_callback_that_evaluates_does_not_end_training_mode(blobs, network):
    class Evaluates(Callback):
        def on_start(self, run):
            run.model.eval()

        def on_epoch(self, run):
            if run.history.epochs == 2:
                run.model[1].eval()  # this is meant to last
            else:
                run.model.eval()

    modes = []
    network.register_forward_hook(lambda *_: modes.append((network[1].training, network[3].training)))
    fit(network, SGD(network.parameters(), fused=False), *blobs, 4, None, callbacks=[Evaluates()])
    assert modes == [(True, True), (True, True), (False, True), (False, True)]


def test_whole_numbers_that_are_no_classes_have_no_accuracy(blobs):
    def gaussian(outputs, y):
        return F.gaussian_nll_loss(outputs[:, 0], y, outputs[:, 1].exp())

    model, counts = nn.Linear(6, 2), (blobs[0], 5 * blobs[1])
    history = fit(model, SGD(model.parameters(), 1e-5, fused=False), *counts, 1, loss=gaussian, validation=counts)
    assert not history.validation_accuracy
