"""One `step()` beside each mode of torch.optim."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import torch
import torchvision
from timing import OURS, SMOKE, Contender, Result, Row, plain_results, race

from torchgd import optim

Gradients: TypeAlias = Callable[[], list[torch.Tensor]]

RULES = {"SGD": ("SGD", {}), "SGDM": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {}), "AdamW": ("AdamW", {})}
NOT_FUSED_IN_TORCH = ("RMSprop", "Adadelta", "NAdam", "RAdam", "Adamax")
# Reads and writes of a parameter's size in one step.
PASSES = {
    "SGD": 3,
    "SGDM": 5,
    "Adagrad": 5,
    "RMSprop": 5,
    "AdamW": 7,
    "Adadelta": 7,
    "NAdam": 7,
    "RAdam": 7,
    "Adamax": 7,
}
MODES = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}, "compiled": {"foreach": True}}
UNCOMPILED = ("default", "foreach", "fused")
GPU_STEPS = 20  # timed together on a GPU, where one wait for the device would outlast a small step
BOUND_BY_MEMORY = 10**7  # elements


def of_shapes(*shapes: tuple[int, ...]) -> Gradients:
    return lambda: [torch.randn(shape) for shape in shapes]


def of_network(network: Callable[[], torch.nn.Module], **conversion: Any) -> Gradients:
    return lambda: [torch.randn_like(p) for p in network().to(**conversion).parameters()]


def sparse_gradient() -> list[torch.Tensor]:
    table = torch.nn.Embedding(200_000, 48, sparse=True)
    return list(torch.autograd.grad(table(torch.randint(200_000, (1024,))).square().sum(), table.weight))


LARGEST = "4 × 4096²"
MODELS = {
    "Linear 784×10": of_shapes((10, 784), (10,)),
    "MLP 784-256-128-10": of_shapes((256, 784), (256,), (128, 256), (128,), (10, 128), (10,)),
    "300 tensors of 1,000": of_shapes(*[(1000,)] * 300),
    "MobileNetV3-small": of_network(torchvision.models.mobilenet_v3_small),
    "ResNet-18": of_network(torchvision.models.resnet18),
    LARGEST: of_shapes(*[(4096, 4096)] * 4),
}
_encoder = partial(torch.nn.TransformerEncoderLayer, 200, 4, 700)
UNUSUAL = [
    ("one tensor of 7", of_shapes((7,)), "SGDM"),
    ("2,000 tensors of 33", of_shapes(*[(33,)] * 2000), "SGDM"),
    ("a transformer layer, float64", of_network(_encoder, dtype=torch.float64), "Adagrad"),
    ("a transformer layer, bfloat16", of_network(_encoder, dtype=torch.bfloat16), "SGDM"),
    ("a transformer layer, float16", of_network(_encoder, dtype=torch.float16), "SGD"),
    (
        "SqueezeNet, channels last",
        of_network(torchvision.models.squeezenet1_1, memory_format=torch.channels_last),
        "SGDM",
    ),
]


def repeated(work: Callable[[], object], device: str) -> Callable[[], object]:
    def on_gpu() -> None:
        for _ in range(GPU_STEPS):
            work()
        torch.cuda.synchronize()

    return on_gpu if device == "cuda" else work


def contender(make: Callable[..., Any], grads: list[torch.Tensor], device: str, compiled: bool = False) -> Contender:
    """Each turn gets new gradient tensors, as a backward pass would make."""
    params = [grad.to_dense().clone().requires_grad_() for grad in grads]
    optimizer = make(params)
    step = torch.compile(lambda: optimizer.step()) if compiled else optimizer.step

    def turn() -> Callable[[], object]:
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.clone()
        if device == "cuda":
            torch.cuda.synchronize()
        return repeated(step, device)

    for _ in range(2):  # the first step makes the state, and so runs other code
        turn()()
    return turn


def step(
    gradients: Gradients, rule: str, modes: Sequence[str] = UNCOMPILED, device: str = "cpu", streak: int = 3
) -> dict[str, Result]:
    """With a streak of 1, the others' turns push each one's data out of the cache."""
    torch.compiler.reset()
    kind, settings = RULES.get(rule, (rule, {}))
    grads = [grad.to(device) for grad in gradients()]
    contenders = {OURS: contender(partial(getattr(optim, kind), fused=True, **settings), grads, device)}
    for mode in modes:
        make = partial(getattr(torch.optim, kind), **settings, **MODES[mode])
        contenders[f"torch.optim, {mode}"] = contender(make, grads, device, compiled=mode == "compiled")
    elements = sum(grad.numel() for grad in grads)
    if elements > BOUND_BY_MEMORY:
        source, target = torch.ones(2, elements, device=device)
        contenders["copy"] = lambda: repeated(lambda: target.copy_(source), device)

    rounds = max(7, min(300, 10**8 // elements, 10**4 // len(grads)))
    if device == "cuda":
        rounds, streak = 7, 1  # each turn takes many steps
    seconds = race(contenders, rounds, streak=1 if SMOKE or elements > BOUND_BY_MEMORY else streak)
    seconds = {name: time / (GPU_STEPS if device == "cuda" else 1) for name, time in seconds.items()}
    if copy := seconds.pop("copy", None):
        note = f"{PASSES[rule] / seconds[OURS] / (2 / copy):.0%} of a copy's bandwidth"
        return plain_results(seconds) | {OURS: Result(seconds[OURS], note)}
    return plain_results(seconds)


def rows() -> Iterator[Row]:
    for (name, gradients), rule in product(MODELS.items(), RULES):
        yield Row("optimizer", f"{rule} step: {name}", partial(step, gradients, rule))
        compiled = partial(step, gradients, rule, ["compiled"])
        yield Row("optimizer", f"{rule} step: {name}, against torch.compile", compiled, slow=True)
    for (name, gradients), rule in product(MODELS.items(), NOT_FUSED_IN_TORCH):
        if name != LARGEST:
            yield Row("optimizer", f"{rule} step: {name}", partial(step, gradients, rule, ["default", "foreach"]))
    for name, gradients, rule in UNUSUAL:
        yield Row("optimizer", f"{rule} step: {name}", partial(step, gradients, rule))
    for rule in ("SGD", "Adagrad"):
        work = f"{rule} step: 1,024 rows of a 200,000 × 48 sparse embedding"
        yield Row("optimizer", work, partial(step, sparse_gradient, rule, ["default"]))
    for name in ("MLP 784-256-128-10", "300 tensors of 1,000"):
        work = f"SGDM step: {name}, other work between steps"
        yield Row("optimizer", work, partial(step, MODELS[name], "SGDM", streak=1))
