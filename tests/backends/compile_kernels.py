"""Compile the Triton kernels for some architectures with no GPU at hand: compile_kernels.py 80 90 [all]

The product's own launch code prepares each call, so what is compiled is what a card would be given. Each kernel
prints a line of JSON, with counts from its machine code. Every value of every option appears; "all" takes each
combination.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial, partialmethod
from itertools import chain, product

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchgd import optim
from torchgd.backends import selection
from torchgd.backends.cuda import epoch, launch
from torchgd.nn import Adaline, LinearSVM, SoftmaxRegression
from torchgd.training.criterion import Criterion
from torchgd.training.engine import Engine
from torchgd.training.rows import cut
from torchgd.training.snapshots import Average
from torchgd.training.task import sample_task

RULES = [optim.SGD, optim.SGDM, partial(optim.SGDM, nesterov=True), optim.Adagrad, optim.AdamW]
SVMS = [partial(LinearSVM, loss=loss) for loss in ("squared_hinge", "multiclass_hinge")]
MODELS = [SoftmaxRegression, SoftmaxRegression, Adaline, *SVMS, LinearSVM]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SHAPES = [(784, 64), (1, 1), (2048, 5), (20, 300)]
FLAGS = [False, True]


class Driver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps the target of each device that it has seen

    def get_current_stream(self, device):
        return 0


def machine_code(binary):
    """The bytes spilled, and the instructions and barriers of the longest loop."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name], text=True
        )
    code = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", text)}
    jumps = [(int(to[1], 16), at) for at, line in code.items() if (to := re.search(r"BRA.*0x([0-9a-f]+)", line))]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
    loop = [line for at, line in code.items() if first <= at <= last]
    spilled = int(re.search(r"STACK:(\d+)", text)[1])
    return {"spilled": spilled, "instructions": len(loop), "barriers": sum("BAR." in line for line in loop)}


def report(launcher, case, *arguments):
    compiled = launcher.compiled
    ptx = compiled.asm["ptx"]
    facts = {"kernel": compiled.name, "target": re.search(r"sm_\d+", ptx)[0], "shared": compiled.metadata.shared}
    facts |= {"wide_loads": bool(re.search(r"ld\.global\S*\.v[24]\.", ptx)), "rough_root": "sqrt.approx" in ptx}
    print(json.dumps(case | facts | (machine_code(compiled.asm["cubin"]) if "mnist" in case else {})), flush=True)


def combinations(leading, *options):
    """Each leading case with all combinations of the options, or with one: option i turns after every i + 1 cases."""
    for number, first in enumerate(leading):
        turning = [[values[number // (i + 1) % len(values)] for i, values in enumerate(options)]]
        for chosen in product(*options) if "all" in sys.argv else turning:
            yield first, *chosen


def steps():
    for rule, dtype, aligned, maximize, decay in combinations([*RULES, optim.NAdam], DTYPES, FLAGS[::-1], FLAGS, FLAGS):
        p = torch.ones(9, dtype=dtype)[0 if aligned else 1 :]
        p.grad = torch.ones_like(p)
        yield {"aligned": aligned}
        rule([p], lr=torch.tensor(0.1) if maximize else 0.1, maximize=maximize, weight_decay=0.1 * decay).step()


def train(model, optimizer, batch_size, weights=None, averaged=False):
    X, y = torch.ones(300, model.in_features), torch.arange(300) % 2
    engine = Engine(sample_task(Criterion(model), optimizer, X, y, batch_size, weights)._replace(engine="fused"))
    engine.average = Average([p for p in model.parameters() if p.requires_grad]) if averaged else None
    engine.train(cut(300, engine.task.batch_size))


def epochs():
    for kind in (LinearSVM, SoftmaxRegression):
        model = kind(784, 10)
        yield {"mnist": kind.__name__}
        train(model, optim.Adagrad(model.parameters(), weight_decay=1e-4), 64)
    for kind, rule, outputs, dtype, weighted, frozen in combinations(MODELS, RULES, [1, 10], DTYPES[:2], FLAGS, FLAGS):
        features, batch_size = SHAPES[(RULES.index(rule) + 1) % len(SHAPES)]
        model = kind(features, 10 if kind is SVMS[1] else outputs, dtype=dtype)
        model.bias.requires_grad = not frozen
        optimizer = rule(model.parameters(), weight_decay=0.1 * weighted, maximize=frozen)
        yield {}
        train(model, optimizer, batch_size, torch.ones(300) if weighted else None, averaged=weighted)


def compile_for(architecture):
    triton.runtime.driver.set_active(Driver(architecture))
    selection._package = lambda device: "cuda"
    epoch.processors = lambda device: 132
    for case in chain(steps(), epochs()):  # each yields its facts, and launches when it is resumed
        launch.Launcher.__call__ = partialmethod(report, case)


if __name__ == "__main__":
    for word in sys.argv[1:]:
        if word != "all":
            compile_for(int(word))
