"""The back end of plain torch operations. It takes any device, layout and tensor subclass, and autograd."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchgd.backends.operands import Operands
from torchgd.backends.precision import apply_with_carry, needs_carry, own_carry
from torchgd.backends.tensor_list import TensorList
from torchgd.formulas.operations import Number
from torchgd.formulas.rules import Update

CHUNK_ELEMENTS = 1 << 25  # updated together: a formula's intermediate results take several times their memory


class _Progress(NamedTuple):
    """A parameter's step number, and its product if the rule has one.

    What is kept on an accelerator stays there as a tensor. Reading it would wait for the device, and a CUDA graph
    would keep the value that it had at the capture.
    """

    t: float | Tensor
    product: float | Tensor | None


def _cast(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> TensorList:
    result = TensorList(torch._foreach_neg(list(like)))  # allocates a whole list in one operation
    _copy(result.tensors, tensors)
    return result


def _apply(
    update: Update, rows: Sequence[Sequence[Tensor]], progress: Sequence[_Progress], settings: Sequence[Number]
) -> None:
    """Update in place. Each row holds a parameter, its gradient and its state."""
    if rows[0][0].is_complex():
        rows = [[torch.view_as_real(tensor.resolve_conj()) for tensor in row] for row in rows]
    columns = list(zip(*rows, strict=True))
    params, grads, *state = columns
    if torch.is_grad_enabled():  # autograd must keep the old values, which are about to be overwritten
        columns = [tuple(tensor.clone() for tensor in column) for column in columns]
    p, g, *old = map(TensorList, columns)
    t = _together([own.t for own in progress])
    if update.rule.product:
        settings = [*settings[:-1], _together([own.product for own in progress])]

    def rounded(exact: TensorList) -> TensorList:
        return _cast(_cast(exact.tensors, params).tensors, exact.tensors)

    if needs_carry(params[0].dtype):
        widened = _cast([*params, *grads], [*state[-1], *state[-1]]).tensors
        p = TensorList(widened[: len(params)])
        g = TensorList(widened[len(params) :])
        if params[0].layout == torch.strided:
            one_at_a_time = len(params) == 1 or torch.is_grad_enabled()
            old[-1] = (own_carry if one_at_a_time else _own_carries)(p, old[-1], rounded)
        new = apply_with_carry(update, p, g, old, t, settings, rounded)
    else:
        new = update.apply(p, g, old, t, settings)
    _store([params, *state], [values.tensors for values in new])


def _together(scalars: Sequence[Number]) -> Number:
    """The parameters' own scalars as one operand. Python numbers are all equal."""
    return TensorList(scalars) if isinstance(scalars[0], Tensor) and len(scalars) > 1 else scalars[0]


def _store(targets: Sequence[Sequence[Tensor]], results: Sequence[Sequence[Tensor]]) -> None:
    """A result may be another of the targets as it was, such as the last gradient but one, so copy that first."""
    overwritten = {id(column[0]) for column in targets}
    results = [
        [tensor.clone() for tensor in result] if id(result[0]) in overwritten and result[0] is not own[0] else result
        for own, result in zip(targets, results, strict=True)
    ]
    for target, result in zip(targets, results, strict=True):
        _copy(target, result)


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


def _apply_to_entries(update: Update, row: Sequence[Tensor], progress: _Progress, settings: Sequence[Number]) -> None:
    """Update only where a sparse gradient has entries."""
    p, g, *state = row
    g = g.to_sparse()
    plain_numbers = not any(isinstance(scalar, Tensor) for scalar in (progress.t, *settings))
    if update.rule.proportional and plain_numbers and not state and p.is_contiguous():
        # The steps for an element's entries add up, so those need not be found and added first.
        p.add_(g, alpha=update.apply(0.0, 1.0, (), progress.t, settings)[0])
        return
    g = g.coalesce()
    where = tuple(g.indices())
    by_rows = len(where) == 1  # as an embedding's are, for which torch has quicker operations
    entries = [tensor.index_select(0, where[0]) if by_rows else tensor[where] for tensor in (p, *state)]
    _apply(update, [[entries[0], g.values(), *entries[1:]]], [progress], settings)
    for tensor, entry in zip((p, *state), entries, strict=True):
        if by_rows:
            tensor.index_copy_(0, where[0], entry)
        else:
            tensor[where] = entry


def _widened(scalars: Tensor) -> Tensor:
    """Every back end works on scalars in float64, which Apple's GPUs lack."""
    return scalars if scalars.is_mps else scalars.double()


def _read(scalars: list[Tensor]) -> Sequence[Number]:
    stacked = torch.stack(scalars)
    return stacked.tolist() if stacked.is_cpu else _widened(stacked).unbind()


def _advance(update: Update, operands: Operands, settings: Sequence[Number]) -> list[_Progress]:
    """Count the step in each parameter's state."""
    if operands.counters:
        with torch.no_grad():
            torch._foreach_add_(operands.counters, 1)
    if not update.rule.counts_steps:
        return [_Progress(operands.t, None)] * len(operands.params)
    numbers = _read(operands.counters)
    if not operands.products:
        return [_Progress(t, None) for t in numbers]
    with torch.no_grad():
        if isinstance(numbers[0], Tensor):
            factors = update.factor(TensorList(numbers), settings).tensors
        else:
            by_number = {t: float(update.factor(t, settings)) for t in set(numbers)}
            factors = [by_number[t] for t in numbers]
        torch._foreach_mul_(operands.products, factors)
    return list(map(_Progress, numbers, _read(operands.products)))


def step(update: Update, operands: Operands, settings: Sequence[Number]) -> None:
    """One optimizer step. The parameters must not overlap in memory."""
    settings = [_widened(setting.squeeze()) if isinstance(setting, Tensor) else setting for setting in settings]
    chunks = defaultdict(list)
    elements = 0
    progress = _advance(update, operands, settings)
    for own, p, g, *state in zip(progress, operands.params, operands.grads, *operands.state, strict=True):
        if p.layout != torch.strided:
            _apply(update, [(p, g, *state)], [own], settings)
        elif g.layout != torch.strided and update.rests:
            _apply_to_entries(update, (p, g, *state), own, settings)
        else:
            shared = None if isinstance(own.t, Tensor) else own
            row = p, g if g.layout == torch.strided else g.to_dense(), *state
            chunks[shared, elements // CHUNK_ELEMENTS].append((row, own))
            elements += p.numel()
    for chunk in chunks.values():
        _apply(update, [row for row, _ in chunk], [own for _, own in chunk], settings)
