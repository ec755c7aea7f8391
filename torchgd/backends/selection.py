"""Which compiled back end serves a device."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

# The Triton kernels have run under Triton's interpreter and compile for sm_80 and sm_90, but have not run on a card.
# Until `scripts/check_cuda.py` passes on one, they are used only when asked for.
TRITON_BY_DEFAULT = False


def _package(device: torch.device, asked: bool) -> str | None:
    if device.type == "cpu":
        return "cpu"
    if device.type == "cuda" and (asked or TRITON_BY_DEFAULT) and find_spec("triton"):
        return "cuda"
    return None


def compiled_back_end(module: str, device: torch.device, fused: bool | None) -> Any:
    """The back end's "step" or "epoch" module; None where eager operations serve. It is imported only now.

    Args:
        fused: True or False if the user asked for compiled kernels or declined them.
    """
    package = None if fused is False else _package(device, bool(fused))
    return package and import_module(f"torchgd.backends.{package}.{module}")
