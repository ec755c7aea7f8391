"""Compile the epoch kernel for drawn problems on several cards, and check its exchanges: compile_exchanges.py N [SEED]

It takes N problems for each card, and then the faulty kernels, and prints a line of JSON for each.
"""

import json
import sys
from functools import partial

import compile_kernels
import exchange_check
import numpy as np
import torch
import triton
import triton.language as tl

from torchgd import optim
from torchgd.backends import selection
from torchgd.backends.cuda import epoch, epoch_kernel, launch
from torchgd.nn import LinearSVM, SoftmaxRegression

CARDS = {28: 86, 58: 89, 68: 86, 108: 80, 132: 90}  # the architecture of a card with so many processors
SQUARED_HINGE = partial(LinearSVM, loss="squared_hinge")
MAILBOXES = 6  # among the kernel's arguments


@triton.jit
def racy_exchange(own, mailboxes, first, turn, member, members: tl.constexpr, padded: tl.constexpr):
    """That of release 0.2.0. Its store is a weak one, and one warp's copy of the flags ends the wait for all."""
    mailboxes = mailboxes.to(tl.pointer_type(tl.int32)) + first * 2 * own.shape[0]
    rows, senders = tl.arange(0, own.shape[0])[None, :], tl.arange(0, padded)[:, None]
    flag = (1 - turn // 2 % 2).to(tl.int32)
    mailboxes += turn % 2 * padded * own.shape[0] + rows
    word = own[None, :].to(tl.int32, bitcast=True) & -2 | flag
    tl.store(mailboxes + member * own.shape[0], word, cache_modifier=".cg")
    words = tl.load(mailboxes + senders * own.shape[0], senders < members, other=flag, volatile=True)
    while tl.max(tl.max((words ^ flag) & 1, 1), 0) != 0:
        words = tl.load(mailboxes + senders * own.shape[0], senders < members, other=flag, volatile=True)
    return (words & -2).to(own.dtype, bitcast=True)


def compiled(processors, model, batch_size):
    """The kernel's PTX, the number of its argument `mailboxes`, and facts of its launch. None for matrix products."""
    launches = []
    triton.runtime.driver.set_active(compile_kernels.Driver(CARDS[processors]))
    epoch.processors = lambda device: processors
    launch.Launcher.__call__ = lambda launcher, *arguments: launches.append((launcher, arguments))
    compile_kernels.train(model, optim.SGD(model.parameters()), batch_size)
    launcher, arguments = launches[0]
    if launcher.compiled.name != "epoch_kernel":
        return None
    facts = {"processors": processors, "shape": [*model.weight.shape, batch_size], "programs": launcher._grid[0]}
    facts["cooperative"] = launcher.compiled.metadata.launch_cooperative_grid
    return launcher.compiled.asm["ptx"], sum(own is not None for own in arguments[:MAILBOXES]), facts


def report(case, ptx, mailboxes, facts):
    faults, loads = exchange_check.faults(ptx, mailboxes)
    print(json.dumps({"case": case, "faults": faults, "mailbox_loads": loads} | facts), flush=True)


def drawn_kernels(count, random):
    def between(low, high):
        return int(low * (high / low) ** random.random())

    for processors in CARDS:
        found = 0
        while found < count:
            kind = [SoftmaxRegression, SQUARED_HINGE][random.integers(2)]
            dtype = [torch.float32, torch.float64][random.integers(2)]
            features = between(2 if kind is SoftmaxRegression else 500, 5000)  # a narrow hinge exchanges nothing
            if kernel := compiled(processors, kind(features, between(2, 40), dtype=dtype), between(1, 300)):
                report("drawn", *kernel)
                found += 1


def faulty_kernels():
    """MNIST on 58 processors: as it is, with one thing wrong at a time, and with the exchange that raced."""
    ptx, *rest = compiled(58, SQUARED_HINGE(784, 10), 64)
    report("mnist", ptx, *rest)
    report("weak load", ptx.replace("ld.relaxed.gpu", "ld"), *rest)
    report("narrow scope", ptx.replace("atom.global.gpu", "atom.global.cta"), *rest)
    report("one word unchecked", ptx.replace("or.b32 %late, %late, %tag;", "", 1), *rest)
    report("halves swapped", ptx.replace("{%number, %tag}", "{%tag, %number}"), *rest)
    report("no barriers", ptx.replace("bar.sync", "bar.warp.sync"), *rest)
    epoch_kernel.exchange = racy_exchange
    epoch.epoch_kernel = triton.jit(epoch_kernel.epoch_kernel.fn, do_not_specialize=["steps", "tiles"])
    report("racy", *compiled(58, SQUARED_HINGE(784, 10), 64))


if __name__ == "__main__":
    selection._package = lambda device: "cuda"
    drawn_kernels(int(sys.argv[1]), np.random.default_rng([int(word) for word in sys.argv[2:]] or 0))
    faulty_kernels()
