"""Cases that some mode of torch.optim gets wrong. p = 1 and g = 1 unless a test says otherwise."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from torchgd.optim import SGD, SGDM, Adagrad

each_kind = pytest.mark.parametrize("kind", [SGD, SGDM, partial(SGDM, nesterov=True), Adagrad])


@pytest.fixture
def ones(back_end):
    def make(*shape, dtype=torch.float32):
        p = torch.ones(shape or 1, dtype=dtype, device=back_end.device, requires_grad=True)
        p.grad = torch.ones_like(p)
        return p

    return make


@pytest.mark.parametrize(
    "view",
    [lambda m: m[..., ::2], lambda m: m.transpose(0, 3), lambda m: m.view(2, 5, 4, 3).permute(0, 3, 1, 2)],
    ids=["every second column", "transposed", "channels_last"],
)
@pytest.mark.parametrize("same_strides", [False, True])
@each_kind
def test_only_its_own_elements_change_by_the_right_gradient(back_end, kind, view, same_strides):
    memory, expected = torch.ones(2, 2, 3, 4, 5, device=back_end.device)
    p = view(memory)
    gradient = torch.randn(p.shape, device=p.device)
    p.grad = view(torch.empty_like(memory)).copy_(gradient) if same_strides else gradient
    plain = torch.ones_like(gradient)
    plain.grad = gradient
    optimizer = kind([p, plain], lr=0.1, fused=back_end.fused)
    optimizer.step()
    optimizer.step()
    view(expected).copy_(plain)
    assert_close(memory, expected)
    assert (plain != 1).all()


@each_kind
def test_backward_through_an_older_graph_is_refused(back_end, ones, kind):
    optimizer = kind([p := ones(3)], fused=back_end.fused)
    for _ in range(3):
        loss = p.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each_kind
def test_the_gradient_is_untouched(back_end, ones, kind):
    optimizer = kind([p := ones(3)], weight_decay=0.1, maximize=True, fused=back_end.fused)
    for _ in range(3):
        optimizer.step()
        assert p.grad.tolist() == [1, 1, 1] and p.grad._version == 0


def test_the_scaler_skips_the_first_step(back_end, ones):
    p, scaler, values = ones(), torch.amp.GradScaler(back_end.device), []
    optimizer = SGDM([p], lr=0.1, dampening=0.5, fused=back_end.fused)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        values.append(p.item())
    assert values == approx([1.0, 0.9])


@pytest.mark.parametrize("kind", [SGD, SGDM])
def test_weight_decay_reaches_rows_without_a_sparse_gradient(back_end, ones, kind):
    optimizer = kind([p := ones(3, 1)], lr=0.1, weight_decay=0.1, fused=back_end.fused)
    p.grad = p.new_tensor([[1], [0], [0]]).to_sparse(1)
    optimizer.step()
    assert p.flatten().tolist() == approx([0.89, 0.99, 0.99])
    for _ in range(10):
        optimizer.step()
    assert all(state.layout == torch.strided and state.shape == p.shape for state in optimizer.state[p].values())


@pytest.mark.parametrize("sparse_dims", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("kind", [partial(SGD, maximize=True), Adagrad])
def test_a_sparse_gradient_with_repeats_acts_as_the_dense_one(kind, dtype, sparse_dims):
    p, expected = torch.ones(2, 3, 2, dtype=dtype)
    expected.grad = torch.tensor([[2, 0], [0, 0], [4, 6]], dtype=dtype)
    half = (expected.grad / 2).to_sparse(sparse_dims)
    indices, values = half.indices().repeat(1, 2), torch.cat([half.values()] * 2)
    p.grad = torch.sparse_coo_tensor(indices, values, p.shape, check_invariants=True)
    kind([p, expected], lr=0.125, fused=False).step()
    assert_close(p, expected)
    assert p[2, 0] != 1


def test_float16_adagrad_neither_underflows_nor_overflows(back_end, ones):
    p = ones(3, dtype=torch.float16)
    p.grad = p.new_tensor([0, 1e-4, 300])
    Adagrad([p], lr=0.01, fused=back_end.fused).step()
    assert p.tolist() == approx([1, 0.99, 0.99], abs=5e-4)


def test_bfloat16_carries_small_updates(back_end, ones):
    optimizer = SGD([p := ones(dtype=torch.bfloat16)], lr=1e-3, fused=back_end.fused)
    for _ in range(100):
        optimizer.step()
    assert p.item() == approx(0.9, abs=2**-8)
    assert p.item() + optimizer.state[p]["carry"].item() == approx(0.9, abs=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_bfloat16_adagrad_keeps_its_sum_through_a_save(fused):
    p = torch.ones(1, dtype=torch.bfloat16)
    p.grad, optimizer, loaded = torch.ones_like(p), Adagrad([p], fused=fused), Adagrad([p])
    for expected in (1000, 1001):  # bfloat16 cannot hold the second
        while optimizer.state[p]["step"] < expected:
            optimizer.step()
        loaded.load_state_dict(optimizer.state_dict())
        assert (loaded.state[p]["sum"].item(), loaded.state[p]["sum"].dtype) == (expected, torch.float32)
        assert torch.equal(loaded.state[p]["carry"], optimizer.state[p]["carry"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_torchs_half_and_sparse_state_loads(dtype, sparse):
    p = torch.ones(2, dtype=dtype)
    gradient = torch.tensor([1, 0], dtype=dtype)
    p.grad, theirs, ours = gradient.to_sparse() if sparse else gradient, torch.optim.SGD([p], 0.25, 0.5), SGD([p])
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert p.tolist() == [0.375, 1]
    assert_close(ours.state[p]["momentum_buffer"], torch.tensor([1.5, 0]))
    theirs.load_state_dict(ours.state_dict())
    theirs.step()
    assert p.tolist() == [-0.0625, 1]


@pytest.mark.parametrize("kind", [SGDM, Adagrad])
def test_loaded_state_is_a_copy(back_end, ones, kind):
    source, copy = kind([ones()], fused=back_end.fused), kind([ones()])
    source.step()
    before = deepcopy(source.state_dict()["state"])
    copy.load_state_dict(source.state_dict())
    copy.step()
    assert_close(source.state_dict()["state"], before, rtol=0, atol=0)


def replace_data(p, optimizer):
    p.data = p.data.clone()


def replace_grad(p, optimizer):
    p.grad = p.grad.clone()


def restride_grad(p, optimizer):
    p.grad.data = p.grad.T.contiguous().T


def replace_state_tensors(p, optimizer):
    optimizer.state[p].update({name: tensor.clone() for name, tensor in optimizer.state[p].items()})


def replace_state_entry(p, optimizer):
    optimizer.state[p] = deepcopy(optimizer.state[p])


def cast(p, optimizer):
    p.data = p.data.double()
    p.grad.data = p.grad.double()


@pytest.mark.parametrize(
    "change", [replace_data, replace_grad, restride_grad, replace_state_tensors, replace_state_entry, cast]
)
@pytest.mark.parametrize("kind", [SGDM, Adagrad])
def test_the_step_follows_replaced_tensors(back_end, ones, kind, change):
    p, expected = ones(2, 3), ones(2, 3)
    p.grad, expected.grad = (torch.arange(6.0, device=p.device).view(2, 3) for _ in range(2))
    optimizer, undisturbed = kind([p], fused=back_end.fused), kind([expected], fused=False)
    for step in range(5):
        if step == 3:
            old = [p.data, p.grad.data, *optimizer.state[p].values()]
            change(p, optimizer)
            live = {tensor.data_ptr() for tensor in (p, p.grad, *optimizer.state[p].values())}
            old = [tensor.fill_(7) for tensor in old if tensor.data_ptr() not in live]
        optimizer.step()
        undisturbed.step()
    assert_close(p.float(), expected)
    assert old and all((tensor == 7).all() for tensor in old)


def test_cleared_state_starts_afresh(back_end, ones):
    optimizer = SGDM([p := ones()], lr=0.1, dampening=0.5, fused=back_end.fused)
    for _ in range(2):
        for _ in range(3):
            optimizer.step()
        optimizer.state.clear()
    assert p.item() == approx(1 - 2 * 0.416)


def test_state_or_a_gradient_of_another_size_is_refused(back_end, ones):
    optimizer = Adagrad([p := ones(100)], fused=back_end.fused)
    optimizer.step()
    p.grad.data = p.new_ones(3)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()
    p.data = p.new_ones(3)
    with pytest.raises(ValueError, match=r"sum has shape \(100,\)"):
        optimizer.step()


def test_a_later_group_has_its_own_initial_accumulator(back_end, ones):
    optimizer = Adagrad([ones()], lr=0.1, fused=back_end.fused)
    optimizer.add_param_group({"params": [p := ones()], "initial_accumulator_value": 3})
    optimizer.step()
    assert p.item() == approx(0.95)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gradient", [0.3, torch.nan])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overwritten_weight_loses_its_carry(ones, back_end, dtype, gradient, count):
    params = [ones(5, dtype=dtype) for _ in range(count)]
    optimizer, p, written = SGD(params, lr=0.1, fused=back_end.fused), params[0], [0, 2**-7, torch.inf, -torch.inf]
    p.data.fill_(1000)
    p.grad.fill_(gradient)
    for _ in range(3):
        optimizer.step()
    p.data[:4] = torch.tensor(written)
    kept = optimizer.state[p]["carry"][4].clone()
    p.grad.zero_()
    for _ in range(2):
        optimizer.step()
        assert p[:4].tolist() == written
    assert_close(optimizer.state[p]["carry"][4], kept, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "steps"), [("data", 0), ("data", 3), ("gradient", 0), ("gradient", 3), ("momentum_buffer", 3)]
)
@pytest.mark.parametrize("offset", [0, 100_000])
def test_a_tensor_whose_storage_was_freed_is_refused(back_end, ones, name, steps, offset):
    other, p, gradient = ones(), *(torch.ones(offset + 4, device=back_end.device)[offset:] for _ in range(2))
    p.grad, optimizer = gradient, SGDM([other, p], lr=0.1, dampening=0.5, fused=back_end.fused)
    for _ in range(steps):
        optimizer.step()
    tensor = {"data": p, "gradient": gradient, **optimizer.state[p]}[name]
    values, storage, size = tensor.clone(), tensor.untyped_storage(), tensor.untyped_storage().nbytes()
    storage.resize_(0)
    try:
        with pytest.raises(RuntimeError, match=f"The {name} of parameter 1 in its group has no memory"):
            optimizer.step()
    finally:  # or printing a failure would crash
        storage.resize_(size)
        tensor.copy_(values)
    optimizer.step()
    assert p.tolist() == other.tolist() * 4 == approx([0.3756 if steps else 0.9] * 4)
