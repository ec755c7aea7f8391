"""Time the Triton kernels alone at several tile sizes and numbers of warps: python scripts/bench/tune_cuda.py"""

from collections.abc import Callable
from itertools import product
from statistics import median
from unittest.mock import patch

import torch
from fit_cuda import mnist_like
from fit_peers import ours
from optimizers import MODELS
from timing import print_header, print_row

from torchgd import optim
from torchgd.backends.cuda import epoch, step
from torchgd.backends.cuda.launch import Launcher


def kernel_ms(work: Callable[[], object]) -> float:
    """The time that the card spends in our kernels during the work, which leaves out the host's."""
    launch, marks = Launcher.__call__, []

    def marked(launcher: Launcher, *arguments: object) -> None:
        marks.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        torch.cuda._sleep(200_000)  # cycles, so that the launch is queued before the card reaches the first mark
        marks[-1][0].record()
        launch(launcher, *arguments)
        marks[-1][1].record()

    with patch.object(Launcher, "__call__", marked):
        work()
    torch.cuda.synchronize()
    return sum(start.elapsed_time(end) for start, end in marks)


def epochs() -> None:
    cases = [mnist_like(loss, epochs=1) for loss in ("hinge", "softmax")]
    print(f"\nIn use: slices of {epoch.SLICE_BYTES} bytes, tiles of {epoch.TILE_BYTES}, {epoch.WARPS} warps\n")
    print_header("Slice", "Tile", "Warps", "Hinge epoch (ms)", "Softmax epoch (ms)")
    for (width, tile), warps in product([(256, 8192), (256, 16384), (512, 32768)], (2, 4, 8)):
        with patch.multiple(epoch, SLICE_BYTES=width, TILE_BYTES=tile, WARPS=warps):
            times = [median(kernel_ms(ours(case)) for _ in range(3)) for case in cases]
        print_row(width, tile, warps, *(f"{time:.2f}" for time in times))


def steps() -> None:
    params = [grad.cuda() for grad in MODELS["ResNet-18"]()]
    for p in params:
        p.grad = torch.randn_like(p)
    kinds = optim.SGD, optim.SGDM, optim.Adam
    print(f"\nResNet-18. In use: blocks of {step.BLOCK}, {step.WARPS} warps\n")
    print_header("Block", "Warps", *(f"{kind.__name__} (µs)" for kind in kinds))
    for block, warps in [(1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8)]:
        with patch.multiple(step, BLOCK=block, WARPS=warps):
            optimizers = [kind(params) for kind in kinds]
            times = [median(kernel_ms(optimizer.step) for _ in range(9)) for optimizer in optimizers]
        print_row(block, warps, *(f"{1e3 * time:.0f}" for time in times))


if __name__ == "__main__":
    epochs()
    steps()
