"""MNIST, users' pictures, and the public address of `read_table`."""

import lazy_loader

# The names in __init__.pyi load on first use, so that a program pays only for the libraries that it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
