"""Parameters that the compiled step must leave to torch's operators."""

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchgd.optim import SGD, SGDM, Adagrad


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "expected"), [(SGD, 0.7), (SGDM, 0.439), (Adagrad, 0.771554295)])
def test_a_sharded_parameter(mesh, kind, expected, dtype):
    p = torch.nn.Parameter(distribute_tensor(torch.ones(4, dtype=dtype), mesh, [Shard(0)]))
    p.grad, optimizer = torch.ones_like(p), kind([p], lr=0.1)
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(p.full_tensor(), torch.full((4,), expected, dtype=dtype))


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
