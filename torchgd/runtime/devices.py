"""Choose between the CPU and CUDA. "auto" takes CUDA if it is expected to save more time than starting it takes.

The rates come from `scripts/bench/device_cuda.py`, and docs/cuda.md has the measurements.
"""

import logging
import sys
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

LOG = logging.getLogger("torchgd.devices")
IMPORT_SECONDS = 2.0  # to load torch
START_SECONDS = 0.5  # to start CUDA and its matrix library


class Method(NamedTuple):
    """What CUDA does for one way of training.

    Attributes:
        rate: the seconds that it saves for each multiply-add of one pass over the data.
        overhead: the seconds that it adds, whatever the size.
    """

    rate: float
    overhead: float

    def saving(self, multiply_adds: float) -> float:
        return self.rate * multiply_adds - self.overhead


EPOCHS = Method(3.5e-11, 1.0)  # of `fit`, counting them all; the overhead is loading Triton and its kernels
LOGISTIC_SOLVER = Method(1e-9, 0.01)
SVM_SOLVER = Method(9e-10, 0.3)
KERNEL_SOLVER = Method(4.7e-12, 0.01)  # a pass is the kernel's value for every pair of rows


def _quicker(saving: float) -> tuple[str, str]:
    """A device and the reason. Small work is settled without loading torch."""
    loaded = sys.modules.get("torch")
    start = IMPORT_SECONDS + START_SECONDS if loaded is None else 0 if loaded.cuda.is_initialized() else START_SECONDS
    if saving <= start:
        return "cpu", "a GPU would not finish this work sooner"
    import torch

    if not torch.cuda.is_available():
        return "cpu", "PyTorch finds no CUDA device"
    return "cuda", f"the {torch.cuda.get_device_name()} should finish this work sooner than the CPU"


def require_float64(device: "torch.device", user: str) -> None:
    if device.type == "mps":
        raise ValueError(f"{user} needs float64, which Apple's mps device does not have. Use the CPU.")


def choose_device(name: "str | torch.device", saving: float = 0.0) -> str:
    """The device of that name, checked; or for "auto" the quicker one, which is logged with the reason.

    Args:
        saving: the seconds that CUDA is expected to save once it has started: see `Method`.
    """
    if name == "auto":
        name, reason = _quicker(saving)
        LOG.info("Device: %s, because %s.", name, reason)
    if name == "cpu":
        return "cpu"
    import torch

    device = torch.device(name)
    require_float64(device, "The solver")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("CUDA was asked for, but PyTorch finds no CUDA device here. Use the device 'cpu' or 'auto'.")
    return str(device)
