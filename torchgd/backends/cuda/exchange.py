"""How the programs of one launch give each other numbers, at every turn of their loop.

A sender has a mailbox for each number. It puts there a 64-bit *word*: 32 bits of the number, and above them the turn,
as a *tag*. A reader loads the word until it has the tag of its own turn. Odd and even turns use separate mailboxes.

This is right for any number of programs, any layout of the tensors and any order of the warps:

1. **A word that is taken is the right one.** Sends and loads are relaxed operations of the GPU's scope, on one aligned
   word, so the PTX memory model makes each of them atomic. Tags start at 1, in zeroed memory, and never repeat. So a
   word with this turn's tag holds this turn's number. Nothing else is handed over, and so no fence is needed.
2. **Every thread waits for its own words.** Triton may give several warps a copy of a tensor, and takes the copies to
   be equal. A test of the tags that was written in Triton could therefore look at one copy and end the wait for all.
   The wait is written in PTX instead, and each warp leaves it only when all of its own lanes have their words.
3. **Every wait ends.** A program sends for turn t + 1 only after a barrier, which all its threads reach with their
   words of turn t. Its partners overwrite those words at turn t + 2, for which they need its words of turn t + 1. So a
   word stays in its mailbox until everyone has it. A cooperative launch keeps all the programs running at once.

`tests/backends/exchange_check.py` checks the compiled code for what these steps rely on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def new_mailboxes(numbers: int, like: Tensor) -> Tensor:
    """Empty mailboxes for so many numbers at each turn, of this tensor's dtype and on its device."""
    words_per_number = like.itemsize // 4
    return like.new_zeros(numbers * 2 * words_per_number, dtype=torch.int64)


@triton.constexpr_function
def _wait_in_ptx(words: int) -> str:
    """One thread's wait. Its operands are so many results, as many addresses, and as many copies of the tag.

    The loads come first, so that all of them are on their way at once.
    """
    lines = ["{", ".reg .b32 %number, %tag, %late;", ".reg .pred %again;", "wait_${:uid}:"]
    lines += [f"ld.relaxed.gpu.global.b64 ${i}, [${words + i}];" for i in range(words)]
    lines.append("mov.b32 %late, 0;")
    for i in range(words):
        lines.append(f"mov.b64 {{%number, %tag}}, ${i};")
        lines.append(f"xor.b32 %tag, %tag, ${2 * words + i};")
        lines.append("or.b32 %late, %late, %tag;")
    lines.append("redux.sync.max.u32 %late, %late, -1;")  # the lanes of a warp stay together
    lines += ["setp.ne.u32 %again, %late, 0;", "@%again bra.uni wait_${:uid};", "}"]
    return "\n".join(lines)


@triton.constexpr_function
def _operand_kinds(words: int) -> str:
    return ",".join(["=&l"] * words + ["l"] * words + ["r"] * words)


@triton.constexpr_function
def _words_per_thread(words: int, threads: int) -> int:
    """The fewest that a layout can give each thread. All are powers of two, so one that gives more gives a multiple."""
    return max(1, words // threads)


@triton.jit
def _await_words(mailboxes: tl.tensor, tag: tl.tensor) -> tl.tensor:
    words: tl.constexpr = _words_per_thread(mailboxes.numel, tl.extra.cuda.num_threads())
    return tl.inline_asm_elementwise(
        _wait_in_ptx(words), _operand_kinds(words), [mailboxes, tag], tl.int64, is_pure=False, pack=words
    )


@triton.jit
def _send(mailboxes: tl.tensor, bits: tl.tensor, tag: tl.tensor) -> None:
    """An exchange whose result goes unused is Triton's only atomic store."""
    word = (tag.to(tl.int64) << 32) | bits.to(tl.uint32).to(tl.int64)
    tl.atomic_xchg(mailboxes, word, sem="relaxed", scope="gpu")


@triton.jit
def exchange(
    own: tl.tensor,
    mailboxes: tl.tensor,
    first: tl.tensor,
    turn: tl.tensor,
    member: tl.tensor,
    members: tl.constexpr,
    padded: tl.constexpr,
) -> tl.tensor:
    """Give a vector to a group of programs, and wait for all of theirs: a row for each, padded with zeros.

    Args:
        first: the place of the group's first vector among all those that `mailboxes` was made for.
        turn: counts the group's exchanges, from 0.
        padded: the number of members, rounded up to a power of two.
    """
    length: tl.constexpr = own.shape[0]
    halves: tl.constexpr = own.dtype.primitive_bitwidth // 32  # a float64 travels as two words
    room: tl.constexpr = 2 * halves * length  # of one member
    tag = turn + 1
    places = mailboxes + first * room + turn % 2 * halves * length + tl.arange(0, length)[None, :]
    senders = tl.arange(0, padded)[:, None]
    outbox = places + member * room
    inbox = places + tl.minimum(senders, members - 1) * room

    if halves == 1:
        _send(outbox, own[None, :].to(tl.uint32, bitcast=True), tag)
        bits = _await_words(inbox, tag).to(tl.uint32)
    else:
        whole = own[None, :].to(tl.uint64, bitcast=True)
        _send(outbox, whole, tag)
        _send(outbox + length, whole >> 32, tag)
        low = _await_words(inbox, tag).to(tl.uint32).to(tl.uint64)
        high = _await_words(inbox + length, tag).to(tl.uint64)
        bits = (high << 32) | low
    tl.debug_barrier()
    return tl.where(senders < members, bits.to(own.dtype, bitcast=True), 0.0)
