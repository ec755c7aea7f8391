"""The back end of plain torch operations. It takes any device, layout and tensor subclass, and autograd."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torchgd.backends.operands import Operands
from torchgd.backends.precision import apply_with_carry, needs_carry, own_carry
from torchgd.backends.tensor_list import TensorList
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update

CHUNK_ELEMENTS = 1 << 25  # updated together: a formula's intermediate results take several times their memory


def _apply(update: Update, columns: Sequence[Sequence[Tensor]], t: int, settings: Sequence[Number]) -> None:
    """Update in place. The columns are the parameters, the gradients and then each kind of state."""
    if columns[0][0].is_complex():
        columns = [[torch.view_as_real(tensor.resolve_conj()) for tensor in column] for column in columns]
    params, grads, *state = columns
    # Autograd must keep the old values, which the last line overwrites.
    p, g, *old = (TensorList([x.clone() for x in column] if torch.is_grad_enabled() else column) for column in columns)

    def cast(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> TensorList:
        result = TensorList(torch._foreach_neg(list(like)))  # allocates a whole list in one operation
        _copy(result.tensors, tensors)
        return result

    def rounded(exact: TensorList) -> TensorList:
        return cast(cast(exact.tensors, params).tensors, exact.tensors)

    if needs_carry(params[0].dtype):
        widened = cast([*params, *grads], [*state[-1], *state[-1]]).tensors
        p, g = TensorList(widened[: len(params)]), TensorList(widened[len(params) :])
        if params[0].layout == torch.strided:
            old[-1] = (own_carry if len(params) == 1 or torch.is_grad_enabled() else _own_carries)(p, old[-1], rounded)
        new = apply_with_carry(update, p, g, old, t, settings, rounded)
    else:
        new = update.apply(p, g, old, t, settings)
    for column, values in reversed(list(zip((params, *state), new, strict=True))):
        _copy(column, values.tensors)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets[0].layout != torch.strided:
        for target, source in zip(targets, sources, strict=True):
            merged = source.coalesce() if source.is_sparse else source  # or each step would add entries
            target.resize_as_sparse_(merged).copy_(merged)
    # The list form has no derivative, and subclasses such as DTensor lack it.
    elif torch.is_grad_enabled() or type(targets[0]) not in (Tensor, nn.Parameter):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        torch._foreach_copy_(list(targets), list(sources))


def _own_carries(p: Number, carry: Number, rounded: Callable[[Number], Number]) -> Number:
    """`own_carry` without a launch for each tensor, though torch has no list form of comparing or selecting.

    0ˣ is 1 only at x = 0, and the sign of NaN is 0. A zeroth power is the one operation that rids a carry of NaN.
    """
    kept = torch._foreach_pow(0.0, torch._foreach_abs((rounded(p + carry) - p).tensors))
    torch._foreach_sign_(kept)
    return TensorList(torch._foreach_pow(carry.tensors, kept)) * TensorList(kept)


def _apply_to_entries(update: Update, tensors: Sequence[Tensor], t: int, settings: Sequence[Number]) -> None:
    """Update only where a sparse gradient has entries."""
    p, g, *state = tensors
    g, numbers = g.to_sparse(), not any(isinstance(setting, Tensor) for setting in settings)
    if update.rule.proportional and numbers and not state and p.is_contiguous():
        # The steps for an element's entries add up, so those need not be found and added first.
        p.add_(g, alpha=update.apply(0.0, 1.0, (), t, settings)[0])
        return
    g = g.coalesce()
    where = tuple(g.indices())
    by_rows = len(where) == 1  # as an embedding's are, for which torch has quicker operations
    entries = [tensor.index_select(0, where[0]) if by_rows else tensor[where] for tensor in (p, *state)]
    _apply(update, [[entries[0]], [g.values()], *([entry] for entry in entries[1:])], t, settings)
    for tensor, entry in zip((p, *state), entries, strict=True):
        if by_rows:
            tensor.index_copy_(0, where[0], entry)
        else:
            tensor[where] = entry


def step(update: Update, operands: Operands, settings: Sequence[Number]) -> None:
    """One optimizer step. The parameters must not overlap in memory."""
    numbers = [operands.t] * len(operands.params)
    if operands.counters:
        with torch.no_grad():
            torch._foreach_add_(operands.counters, 1)
            numbers = torch.stack(operands.counters).tolist()
    settings = [setting.squeeze() if isinstance(setting, Tensor) else setting for setting in settings]

    chunks, elements = defaultdict(list), 0
    for t, p, g, *state in zip(numbers, operands.params, operands.grads, *operands.state, strict=True):
        if p.layout != torch.strided:
            _apply(update, [[tensor] for tensor in (p, g, *state)], t, settings)
        elif g.layout != torch.strided and update.rests:
            _apply_to_entries(update, (p, g, *state), t, settings)
        else:
            chunks[t, elements // CHUNK_ELEMENTS].append((p, g if g.layout == torch.strided else g.to_dense(), *state))
            elements += p.numel()
    for (t, _), rows in chunks.items():
        _apply(update, list(zip(*rows, strict=True)), t, settings)
