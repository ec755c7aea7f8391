"""Showing a fit: TensorBoard and progress callbacks, and tables for the terminal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchgd.report.progress import ProgressBar
    from torchgd.report.tensorboard import TensorBoard

__all__ = ["ProgressBar", "TensorBoard"]


def __getattr__(name: str) -> Any:
    # On first use, since the callbacks need torch and a message on the terminal does not.
    if home := {"ProgressBar": "progress", "TensorBoard": "tensorboard"}.get(name):
        return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
