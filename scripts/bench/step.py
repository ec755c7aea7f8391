"""Time `step()` beside each mode of torch.optim: python scripts/bench/step.py [--device cuda] [--no-compile]"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torchvision
from timing import Contender, print_header, print_row, race

from torchgd import optim

RULES = {"SGD": ("SGD", {}), "SGDM": ("SGD", {"momentum": 0.9}), "Adagrad": ("Adagrad", {})}
PASSES = {"SGD": 3, "SGDM": 5, "Adagrad": 5}  # reads and writes of a parameter's size in one step
MODES = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}, "compiled": {"foreach": True}}
GPU_STEPS = 20  # timed together on a GPU, where one wait for the device would outlast a small step


def shapes_of(network: Callable[[], torch.nn.Module]) -> list[tuple[int, ...]]:
    with torch.device("meta"):
        return [tuple(p.shape) for p in network().parameters()]


def workloads(device: str) -> dict[str, list[tuple[int, ...]]]:
    small: dict[str, list[tuple[int, ...]]] = {"300 tensors of 1,000": [(1000,)] * 300}
    resnet = {"ResNet-18": shapes_of(torchvision.models.resnet18)}
    if device == "cuda":
        return {**small, **resnet, "256 million": [(8192, 8192)] * 4}
    return {
        "Linear 784×10": [(10, 784), (10,)],
        "MLP 784-256-128-10": [(256, 784), (256,), (128, 256), (128,), (10, 128), (10,)],
        **small,
        "MobileNetV3-small": shapes_of(torchvision.models.mobilenet_v3_small),
        **resnet,
        "4 × 4096²": [(4096, 4096)] * 4,
    }


def repeated(work: Callable[[], object], device: str) -> Callable[[], object]:
    def on_gpu() -> None:
        for _ in range(GPU_STEPS):
            work()
        torch.cuda.synchronize()

    return on_gpu if device == "cuda" else work


def contender(make: Callable[..., Any], grads: list[torch.Tensor], device: str, compiled: bool = False) -> Contender:
    """Each turn gets new gradient tensors, as a backward pass would make."""
    params = [torch.randn_like(grad).requires_grad_() for grad in grads]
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


def report(name: str, shapes: list[tuple[int, ...]], rule: str, options: argparse.Namespace) -> float:
    torch.compiler.reset()
    device, (kind, settings) = options.device, RULES[rule]
    grads = [torch.randn(shape, device=device) for shape in shapes]
    contenders = {"torchgd": contender(partial(getattr(optim, kind), fused=True, **settings), grads, device)}
    for mode, flags in MODES.items():
        make = partial(getattr(torch.optim, kind), **settings, **flags)
        if mode != "compiled" or options.compile:
            try:
                contenders[mode] = contender(make, grads, device, compiled=mode == "compiled")
            except RuntimeError as error:  # some versions have no fused Adagrad on CUDA
                print_row(name, rule, f"torch's {mode} mode failed: {str(error).splitlines()[0]}")
    elements = sum(grad.numel() for grad in grads)
    source, target = torch.ones(2, elements, device=device)
    contenders["copy"] = lambda: repeated(lambda: target.copy_(source), device)

    seconds = race(contenders, rounds=max(15, min(300, 10**8 // elements)), streak=1 if options.cold else 3)
    own, copy = seconds.pop("torchgd"), seconds.pop("copy")
    best = min(seconds, key=seconds.__getitem__)
    times = (f"{1e6 * time / (GPU_STEPS if device == 'cuda' else 1):,.0f}" for time in (own, seconds[best]))
    bandwidth = f"{PASSES[rule] / own / (2 / copy):.0%}" if elements > 10**7 else ""
    print_row(name, rule, *times, best, f"{seconds[best] / own:.2f}×", bandwidth)
    return seconds[best] / own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="torch.compile takes minutes")
    parser.add_argument("--cold", action="store_true", help="let the others' data push each one's out of cache")
    options = parser.parse_args()
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"One float32 step on {where}, torch {torch.__version__}, in microseconds\n")
    print_header("Parameters", "Rule", "torchgd", "torch", "Its best mode", "Ratio", "Of a copy's bandwidth")
    small = []
    for name, shapes in workloads(options.device).items():
        ratios = [report(name, shapes, rule, options) for rule in RULES]
        small += ratios if sum(torch.Size(shape).numel() for shape in shapes) < 10**7 else []
    print(f"\nGeometric mean under ten million elements: {geometric_mean(small):.2f}×")


if __name__ == "__main__":
    main()
