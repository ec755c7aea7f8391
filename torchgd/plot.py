"""Pictures of a descent. Each function returns a matplotlib figure or animation, and needs no display."""

from torchgd.report.figures.animations import line_animation, path_animation
from torchgd.report.figures.curves import loss_curves, rate_curve
from torchgd.report.figures.decisions import activation, boundaries, margin
from torchgd.report.figures.files import save
from torchgd.report.figures.landscape import loss_contours, loss_surface, weight_slice
from torchgd.report.figures.style import Names
from torchgd.report.figures.trace import Trace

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
