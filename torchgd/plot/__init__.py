"""Pictures of a descent. Each function returns a matplotlib figure or animation, and needs no display."""

from torchgd.plot.curves import loss_curves, rate_curve
from torchgd.plot.decisions import activation, boundaries, line_animation, margin
from torchgd.plot.files import save
from torchgd.plot.landscape import loss_contours, loss_surface, path_animation, weight_slice
from torchgd.plot.style import Names
from torchgd.plot.trace import Trace

__all__ = [
    "Names",
    "Trace",
    "activation",
    "boundaries",
    "line_animation",
    "loss_contours",
    "loss_curves",
    "loss_surface",
    "margin",
    "path_animation",
    "rate_curve",
    "save",
    "weight_slice",
]
