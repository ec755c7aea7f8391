"""Showing a fit: TensorBoard and progress callbacks, and tables for the terminal."""

from torchgd.report.progress import ProgressBar
from torchgd.report.tensorboard import TensorBoard

__all__ = ["ProgressBar", "TensorBoard"]
