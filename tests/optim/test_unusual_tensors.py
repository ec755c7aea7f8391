"""Parameters that the compiled step must leave to torch's operators."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchgd.optim import SGD, SGDM, Adagrad


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize(("kind", "expected"), [(SGD, 0.7), (SGDM, 0.439)])
def test_a_sparse_parameter(kind, expected, layout):
    p = torch.nn.Parameter(torch.eye(3).to_sparse(layout=layout))
    p.grad, optimizer = p.detach().clone(), kind([p], lr=0.1)
    for _ in range(3):
        optimizer.step()
    assert_close(p.to_dense(), expected * torch.eye(3))
    assert p._nnz() == 3
    with pytest.raises(ValueError, match="no sparse parameters"):
        Adagrad([p])


def test_a_traced_step_is_in_the_graph():
    def step(p, g):
        p.grad = g
        SGD([p], lr=0.5).step()
        return p

    graph = make_fx(step)(torch.ones(2), torch.ones(2))
    assert graph(torch.zeros(2), torch.ones(2)).tolist() == [-0.5, -0.5]
