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
NO_CARD = "PyTorch finds no CUDA device"


class CudaGain(NamedTuple):
    """The time that CUDA saves on one way of training.

    Attributes:
        rate: the seconds that it saves for each multiply-add of one pass over the data.
        overhead: the seconds that it adds, whatever the size.
    """

    rate: float
    overhead: float

    def saving(self, multiply_adds: float) -> float:
        return self.rate * multiply_adds - self.overhead


EPOCHS = CudaGain(3.5e-11, 1.0)  # of `fit`, counting them all; the overhead is loading Triton and its kernels
LOGISTIC_SOLVER = CudaGain(1e-9, 0.01)
SVM_SOLVER = CudaGain(9e-10, 0.3)
KERNEL_SOLVER = CudaGain(4.7e-12, 0.01)  # a pass is the kernel's value for every pair of rows


def _start_seconds() -> float:
    torch = sys.modules.get("torch")
    if torch is None:
        return IMPORT_SECONDS + START_SECONDS
    return 0 if torch.cuda.is_initialized() else START_SECONDS


def _why_card_is_unusable(device: str = "cuda") -> str | None:
    """Why PyTorch cannot compute on the card, if it cannot. It also lists cards that its build has no code for."""
    import torch

    if not torch.cuda.is_available():
        return NO_CARD
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"this build of PyTorch cannot run on the card ({cause})"
    return None


def _quicker_device(saving: float) -> tuple[str, str]:
    """A device and the reason. Small work is settled without loading torch or starting CUDA."""
    if "torch" in sys.modules and not sys.modules["torch"].cuda.device_count():
        return "cpu", NO_CARD
    if saving <= _start_seconds():
        return "cpu", "the work is too small to repay starting a GPU"
    if reason := _why_card_is_unusable():
        return "cpu", reason
    import torch

    return "cuda", f"the {torch.cuda.get_device_name()} should finish this work sooner than the CPU"


def require_float64(device: "torch.device", user: str) -> None:
    if device.type == "mps":
        raise ValueError(f"{user} needs float64, which Apple's mps device does not have. Use the CPU.")


def choose_device(name: "str | torch.device", saving: float = 0.0) -> str:
    """The device of that name, checked; or for "auto" the quicker one, which is logged with the reason.

    Args:
        saving: the seconds that CUDA is expected to save once it has started: see `CudaGain`.
    """
    if name == "auto":
        name, reason = _quicker_device(saving)
        LOG.info("Device: %s, because %s.", name, reason)
    if name == "cpu":
        return "cpu"
    import torch

    device = torch.device(name)
    require_float64(device, "The solver")
    if device.type == "cuda" and (fault := _why_card_is_unusable(str(device))):
        raise ValueError(f"CUDA was asked for, but {fault}. Use the device 'cpu' or 'auto'.")
    return str(device)
