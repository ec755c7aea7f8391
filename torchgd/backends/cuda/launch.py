"""Launch kernels and send them small tables without waiting for the device, also while a graph is being captured.

Under Triton's interpreter the device is the CPU, whose number as a card is −1.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")
RESERVE_WORDS = 1 << 19

# A captured copy reads its source again at every replay, so that must be pinned, and never change or be freed.
# Pinning memory is not allowed during a capture; hence this reserve, from which each capture takes a piece for good.
_reserve: list[Tensor] = []
_taken: list[Tensor] = []
_compiling = threading.Lock()  # a sweep's threads would otherwise each compile the same kernel


@cache
def processors(device: torch.device) -> int:
    """How many programs are sure to run at once. The interpreter runs one after another."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def current_stream(card: int) -> int:
    return torch._C._cuda_getCurrentRawStream(card) if card >= 0 else 0


def _despite_cache(compile_kernel: Callable[[], T]) -> T:
    """If Triton's cache is damaged or cannot be written, compile without it."""
    try:
        return compile_kernel()
    except (OSError, ValueError):
        with triton.knobs.cache.scope(), TemporaryDirectory() as triton.knobs.cache.dir:
            return compile_kernel()


class Launcher:
    """A kernel, compiled for arguments like the examples. Calling it skips Triton's search for the right variant.

    Args:
        examples: the first is a tensor on the device to run on, which need not be the current one.
        constants: the arguments after those, which the kernel is compiled for.
        together: the programs wait for each other, so the driver must start them all at once.
        options: for Triton's compiler.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        programs: int,
        warps: int,
        examples: tuple,
        constants: tuple,
        together: bool = False,
        **options: int,
    ) -> None:
        self._card = examples[0].get_device()
        self._constants = constants
        self._grid = (programs, 1, 1)
        with _compiling, torch.cuda.device_of(examples[0]):
            options |= {"num_warps": warps, "launch_cooperative_grid": together}
            compile_kernel = partial(kernel.warmup, *examples, *constants, grid=self._grid, **options)
            self.compiled = _despite_cache(compile_kernel) or kernel  # the interpreter compiles nothing
        self._run: Callable[..., None] | None = None

    def __call__(self, *arguments: object) -> None:
        if self._card >= 0 and self._card != torch._C._cuda_getDevice():
            with torch.cuda.device(self._card):
                self(*arguments)
            return
        self._run = self._run or self.compiled[self._grid]
        self._run(*arguments, *self._constants, stream=current_stream(self._card))


def is_capturing(card: int) -> bool:
    return card >= 0 and torch.cuda.is_current_stream_capturing()


def upload(table: NDArray[np.int64], device: torch.device) -> Tensor:
    source = torch.from_numpy(table)
    if device.type != "cuda":
        return source.clone()
    if not is_capturing(device.index):
        if not _reserve or len(_reserve[0]) < RESERVE_WORDS // 2:
            _reserve[:] = [torch.empty(RESERVE_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)]
        return source.pin_memory().to(device, non_blocking=True)
    if not _reserve or len(_reserve[0]) < len(source):
        raise RuntimeError("Take one optimizer step before capturing a CUDA graph, as part of its warm-up.")
    piece = _reserve[0][: len(source)]
    _reserve[0] = _reserve[0][len(source) :]
    _taken.append(piece.copy_(source))
    return piece.to(device, non_blocking=True)
