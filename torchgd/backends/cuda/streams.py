"""Let several fits use one card at once."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def on_own_stream(job: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """The job, for another thread to call. It starts after the work queued so far, and returns once its own is done."""
    if device.type != "cuda":
        return job
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def run() -> Result:
        with torch.cuda.stream(stream):
            try:
                return job()
            finally:
                stream.synchronize()

    return run
