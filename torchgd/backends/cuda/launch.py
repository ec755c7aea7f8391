"""Launch kernels and send them small tables without waiting for the device, also while a graph is being captured.

Under Triton's interpreter the device is the CPU.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RESERVE_WORDS = 1 << 19

# A captured copy reads its source again at every replay, so that must be pinned, and never change or be freed.
# Pinning memory is not allowed during a capture; hence this reserve, from which each capture takes a piece for good.
_reserve: list[Tensor] = []
_taken: list[Tensor] = []


def launch(kernel: Any, programs: int, warps: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **constants, num_warps=warps)


def current_stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(table: NDArray[np.int64], device: torch.device) -> Tensor:
    source = torch.from_numpy(table)
    if device.type != "cuda":
        return source.clone()
    if not is_capturing(device):
        if not _reserve or len(_reserve[0]) < RESERVE_WORDS // 2:
            _reserve[:] = [torch.empty(RESERVE_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)]
        return source.pin_memory().to(device, non_blocking=True)
    if not _reserve or len(_reserve[0]) < len(source):
        raise RuntimeError("Take one optimizer step before capturing a CUDA graph, as part of its warm-up.")
    piece, _reserve[0] = _reserve[0][: len(source)], _reserve[0][len(source) :]
    _taken.append(piece.copy_(source))
    return piece.to(device, non_blocking=True)
