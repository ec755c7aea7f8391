import pytest
import torch

from torchgd.nn import Adaline


@pytest.fixture(params=["fused", "autograd"])
def engine(request):
    return request.param


@pytest.fixture
def example():
    """The worked example with one feature: a model at its starting weights, X and y."""
    model = Adaline(1, dtype=torch.float64)
    torch.nn.init.constant_(model.weight, -0.9)
    torch.nn.init.constant_(model.bias, -0.9)
    return model, torch.tensor([[1.0], [2], [6], [8], [10]]).double(), torch.tensor([-1, -1, 1, 1, 1])


@pytest.fixture
def blobs():
    """Three overlapping classes in float64."""
    y = torch.arange(150) % 3
    return torch.randn(150, 6, dtype=torch.float64) + torch.randn(3, 6, dtype=torch.float64)[y], y


class Network(torch.nn.Sequential):
    def __init__(self):
        nn = torch.nn
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
        self.double()

    def loss(self, X, y):
        return torch.nn.functional.cross_entropy(self(X), y)


@pytest.fixture
def network():
    return Network()
