from .progress import ProgressBar
from .tensorboard import TensorBoard

__all__ = ["ProgressBar", "TensorBoard"]
