"""Which compiled back end serves a device."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

OLDEST_CARD = (8, 0)  # the compute capability that Triton supports


@cache
def _triton_runs_on(device: torch.device) -> bool:
    if not find_spec("triton") or torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return False
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver with the system's C compiler, which fails in many ways
        warnings.warn(f"Triton cannot start, so CUDA will use slower torch operations: {error}", stacklevel=1)
        return False
    return True


def _package(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if import_module("numba").config.DISABLE_JIT else "cpu"
    return "cuda" if device.type == "cuda" and _triton_runs_on(device) else None


def compiled_back_end(module: str, device: torch.device, fused: bool | None) -> ModuleType | None:
    """The back end's "step" or "epoch" module; None where eager operations serve. It is imported only now.

    Args:
        fused: False if the user declined compiled kernels.
    """
    package = None if fused is False else _package(device)
    return import_module(f"torchgd.backends.{package}.{module}") if package else None
