"""A step by torch's operations inside a CUDA graph, as on a card that has no Triton."""

import pytest
import torch
from torch.testing import assert_close

from torchgd import optim

NAMES = ["Adam", "RMSprop", "Adadelta", "NAdam", "RAdam", "Adamax"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_capturable_step_reads_nothing_on_the_host(name, dtype):
    """Reading a value from the meta device raises."""
    params = [torch.ones(size, dtype=dtype, device="meta") for size in (3, 4)]
    optimizer = getattr(optim, name)(params, capturable=True)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(3):
        optimizer.step()
    assert optimizer.state[p]["step"].is_meta


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_counts_on_the_device_give_torchs_steps(name, count):
    twins = [torch.randn(size, dtype=torch.float64) for size in [(3,), (), (2, 2)][:count]]
    params = [twin.cuda() for twin in twins]
    ours = getattr(optim, name)(params, lr=0.1, capturable=True, fused=False)
    theirs = getattr(torch.optim, name)(twins, lr=0.1)
    for step in range(8):
        for p, twin in list(zip(params, twins, strict=True))[: step + 1]:  # so that their counts differ
            twin.grad = torch.randn_like(twin)
            p.grad = twin.grad.cuda()
        ours.step()
        theirs.step()
    assert ours.state[params[0]]["step"].is_cuda
    assert_close([p.cpu() for p in params], twins)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*NAMES, "Adagrad"])
def test_capturing_a_count_on_the_host_is_refused(name, monkeypatch):
    p = torch.ones(3, device="cuda")
    p.grad = torch.ones_like(p)
    optimizer = getattr(optim, name)([p], fused=False)
    optimizer.step()
    optimizer.step()
    with monkeypatch.context() as capturing, pytest.raises(RuntimeError, match="capturable=True"):
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        optimizer.step()
    assert optimizer.state[p]["step"] == 2


@pytest.mark.cuda
@pytest.mark.real_card
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_replays_take_torchs_steps(name, fused):
    p, twin = torch.ones(5000, device="cuda"), torch.ones(5000)
    p.grad, twin.grad = torch.ones_like(p), torch.ones_like(twin)
    ours = getattr(optim, name)([p], capturable=True, fused=fused)
    theirs = getattr(torch.optim, name)([twin])
    ours.step()
    theirs.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(7):
        graph.replay()
        theirs.step()
    assert_close(p.cpu(), twin)
