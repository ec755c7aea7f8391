"""The optimizers on two gloo ranks. The test's process is rank 0, and this file, run as a program, is rank 1."""

import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from torchgd.optim import SGD, SGDM, Adagrad, NAdam

KINDS = [SGD, partial(SGDM, dampening=0.3, weight_decay=0.1), partial(Adagrad, lr_decay=0.1), NAdam]


def data_parallel(kind, bucket_view, rank):
    alone = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    shared = DistributedDataParallel(deepcopy(alone), gradient_as_bucket_view=bucket_view)
    batches = torch.randn(4, 6, 4, dtype=torch.float64)
    for model, own in ((alone, batches), (shared, batches[:, rank::2])):
        optimizer = kind(model.parameters(), lr=0.1)
        for step, X in enumerate(own):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            model(X).square().mean().backward()
            optimizer.step()
    assert_close(shared.module.state_dict(), alone.state_dict(), rtol=1e-12, atol=1e-12)


def distributed_tensors(kind, dtype, mesh):
    """Five rows split unevenly. The last parameter's gradient is a sum that the ranks have yet to make."""
    placements = Shard(0), Replicate(), Replicate()
    whole = [torch.randn(5, 3, dtype=dtype) for _ in placements]
    spread = [nn.Parameter(distribute_tensor(p.clone(), mesh, [at])) for p, at in zip(whole, placements, strict=True)]
    expected, optimizer = kind(whole, lr=0.1, fused=False), kind(spread, lr=0.1)
    for step in range(4):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), kind(spread)
            optimizer.load_state_dict(saved)
        for p, own in zip(whole, spread, strict=True):
            p.grad = torch.randn_like(p)
            own.grad = distribute_tensor(p.grad, mesh, own.placements)
        spread[-1].grad = DTensor.from_local(whole[-1].grad / 2, mesh, [Partial()])
        expected.step()
        optimizer.step()
    for p, own, placement in zip(whole, spread, placements, strict=True):
        for name, tensor in {"data": own, **optimizer.state[own]}.items():
            if name not in ("step", "mu_product"):
                assert tensor.placements == (placement,)
                tensor = tensor.full_tensor()
            assert_close(tensor, {"data": p, **expected.state[p]}[name])


def run_rank(rank, path):
    store = distributed.FileStore(path, 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    try:
        torch.manual_seed(0)
        for kind, bucket_view in product(KINDS, (False, True)):
            data_parallel(kind, bucket_view, rank)
        mesh = init_device_mesh("cpu", (2,))
        for kind, dtype in product(KINDS, (torch.float32, torch.bfloat16)):
            distributed_tensors(kind, dtype, mesh)
        distributed.barrier()
    finally:
        distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_take_the_steps_of_one_process(tmp_path, monkeypatch, run_script):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path = str(tmp_path / "store")
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_script, __file__, path)
        run_rank(0, path)
        other.result()


if __name__ == "__main__":
    run_rank(1, sys.argv[1])
