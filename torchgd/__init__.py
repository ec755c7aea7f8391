"""Gradient descent on PyTorch, written from the formulas and compiled."""

import lazy_loader

from torchgd.pickles import register_old_modules

register_old_modules()

# The names in __init__.pyi load on first use, so that a program pays only for the libraries that it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
