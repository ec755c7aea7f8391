"""The compiled CPU back end, on Numba."""
