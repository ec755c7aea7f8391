"""Compile the Triton kernels for one architecture with no GPU at hand: compile_kernels.py 80|90 [all]

The product's own launch code prepares each call, so what is compiled is what a card would be given. Each kernel
prints a line of JSON. Every value of every option appears, with every rule; "all" takes each combination.
"""

import json
import re
import sys
from functools import partial
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchgd import optim
from torchgd.backends import selection
from torchgd.backends.cuda import epoch, step
from torchgd.nn import Adaline, LinearSVM
from torchgd.training.engine_choice import choose_engine
from torchgd.training.rows import cut
from torchgd.training.snapshots import Average
from torchgd.training.task import checked_task

RULES = [optim.SGD, optim.SGDM, partial(optim.SGDM, nesterov=True), optim.Adagrad]
MODELS = [Adaline, LinearSVM, partial(LinearSVM, loss="squared_hinge")]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SHAPES = [(784, 64), (1, 1), (2048, 5), (20, 300)]
FLAGS = [False, True]


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, programs, warps, *arguments, **constants):
    compiled = kernel.warmup(*arguments, **constants, grid=(programs,), num_warps=warps)
    ptx = compiled.asm["ptx"]
    facts = {"kernel": compiled.name, "aligned": constants.get("aligned"), "binary": len(compiled.asm["cubin"])}
    facts |= {"wide_loads": bool(re.search(r"ld\.global\S*\.v[24]\.", ptx)), "rough_root": "sqrt.approx" in ptx}
    print(json.dumps(facts | {"shared": compiled.metadata.shared, "target": re.search(r"sm_\d+", ptx)[0]}), flush=True)


def combinations(leading, *options):
    """Each leading case with all combinations of the options, or with one: option i turns after every i + 1 cases."""
    for number, case in enumerate(leading):
        turning = [[values[number // (i + 1) % len(values)] for i, values in enumerate(options)]]
        for chosen in product(*options) if "all" in sys.argv else turning:
            yield *case, *chosen


def steps():
    for dtype, rule, aligned, maximize, decay in combinations(product(DTYPES, RULES), FLAGS[::-1], FLAGS, FLAGS):
        p = torch.ones(9, dtype=dtype)[0 if aligned else 1 :]
        p.grad = torch.ones_like(p)
        rule([p], lr=torch.tensor(0.1) if maximize else 0.1, maximize=maximize, weight_decay=0.1 * decay).step()


def epochs():
    cases = [(*pair, SHAPES[i % len(SHAPES)]) for i, pair in enumerate(product(RULES, MODELS))]
    for rule, kind, (features, batch_size), outputs, weighted, dtype, averaged, frozen in combinations(
        cases, [10, 1], FLAGS, DTYPES[:2], FLAGS, FLAGS
    ):
        model = kind(features, outputs, dtype=dtype)
        model.bias.requires_grad = not frozen
        optimizer = rule(model.parameters(), weight_decay=0.1 * weighted, maximize=averaged)
        X, y, weights = torch.ones(300, features), torch.arange(300) % 2, torch.ones(300) if weighted else None
        engine = choose_engine(checked_task(model, optimizer, X, y, batch_size, "mean", weights, 1), "fused")
        engine.average = Average([p for p in model.parameters() if p.requires_grad]) if averaged else None
        engine._pace = 300
        engine.train(cut(300, engine.task.batch_size))


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    selection._package = lambda device, asked: "cuda"
    step.launch = epoch.launch = compile_only
    steps()
    epochs()
